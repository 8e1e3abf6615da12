"""A message's content as one text, in which each image or sound has left a mark."""

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct

from caravan.chat.files import FILE_EDGE, file_mark
from caravan.cluster.media import Modality
from caravan.media.limits import MAX_FILES
from caravan.server.errors import ApiError, unsupported
from caravan.server.files.sources import FileSource, file_error
from caravan.server.models import ServedModel

Detail = Literal["auto", "low", "high", "original"]

_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text")
_THINKING_PARTS = ("thinking", "reasoning", "redacted_thinking")
_FILE_PARTS: dict[str, Modality] = {
    "image": "image",
    "image_url": "image",
    "input_image": "image",
    "input_audio": "audio",
}
_UNSUPPORTED = "unsupported_parameter"


class ImageUrl(Struct, omit_defaults=True):
    url: str | None = None
    detail: Detail | None = None


class FileData(Struct, omit_defaults=True):
    """Anthropic's `source` and OpenAI's `input_audio`."""

    data: str | None = None
    url: str | None = None
    file_id: str | None = None


class Part(Struct, omit_defaults=True):
    type: str
    text: str | None = None
    refusal: str | None = None
    name: str | None = None  # of a tool that a result refers to
    tool_name: str | None = None
    # An assistant's thinking, as Anthropic, Mistral, LangChain and Responses write it.
    thinking: "str | list[Part] | None" = None
    reasoning: str | None = None
    summary: "list[Part] | None" = None
    image_url: str | ImageUrl | None = None
    detail: Detail | None = None
    file_id: str | None = None
    source: str | FileData | None = None  # a search result's is a string
    input_audio: FileData | None = None

    @property
    def is_thinking(self) -> bool:
        return self.type in _THINKING_PARTS

    def thought(self, field: str) -> str:
        return flatten(self.thinking or self.reasoning or self.text or self.summary, field)

    def file_text(self) -> str | None:
        """The base64 or the URL of an image or a sound."""
        match self.input_audio or self.image_url or self.source:
            case _ if self.type not in _FILE_PARTS:
                return None
            case FileData(data, url):
                return data or url
            case ImageUrl(url):
                return url
            case text:
                return text


class FileFinder:
    """Notes the files of one request, in the order in which its content is read."""

    def __init__(self, model: ServedModel) -> None:
        self.sources: list[FileSource] = []
        self.takes_files = bool(model.modalities)
        self._modalities, self._image_note = model.modalities, model.image_note

    def of_part(self, part: Part, field: str) -> str:
        """Its mark, or the note that a model which cannot see reads in its place."""
        kind = _FILE_PARTS[part.type]
        if kind not in self._modalities:
            return self._note(kind, field)
        if not (text := part.file_text()):
            for owner, place in ((part, field), (part.source, f"{field}.source")):
                if getattr(owner, "file_id", None):
                    cause = "this server stores no files. Send the file itself, as base64"
                    raise file_error(kind, f"{place}.file_id", cause, _UNSUPPORTED)
        return self._mark(FileSource.read(kind, field, text))

    def of_list(self, files: list[Any], field: str) -> list[str]:
        """The marks of files that lie beside a text, and may be of either kind."""
        if not self.takes_files:
            raise _not_taken("image", field)
        sources = (FileSource.read("image", f"{field}[{i}]", one) for i, one in enumerate(files))
        return [self._mark(source.sniffed()) for source in sources]

    def with_images(self, text: str, images: list[Any] | None, field: str) -> str:
        """As in Ollama, a message's images go before its text."""
        if not images:
            return text
        if not self.takes_files:
            return f"{text}\n{self._note('image', field)}"
        return "".join(self.of_list(images, field)) + text

    def _mark(self, source: FileSource) -> str:
        if source.kind not in self._modalities:
            return self._note(source.kind, source.field)
        if len(self.sources) == MAX_FILES:
            raise source.error(f"the request is over the limit of {MAX_FILES} images and sounds")
        source.check_size()
        self.sources.append(source)
        return file_mark(len(self.sources) - 1)

    def _note(self, kind: Modality, field: str) -> str:
        if kind == "image" and self._image_note:
            return self._image_note
        hint = ". With its setting image_note, the server puts a note in the image's place."
        raise _not_taken(kind, field, hint if kind == "image" else "")


def _not_taken(kind: Modality, field: str, hint: str = "") -> ApiError:
    cause = f"{kind} input is not supported by this model{hint}"
    return file_error(kind, field, cause, _UNSUPPORTED)


def text_only(kind: Modality, field: str) -> ApiError:
    return file_error(kind, field, f"{kind} input is not supported here, only text", _UNSUPPORTED)


def flatten(content: str | list[Part] | None, field: str, files: FileFinder | None = None) -> str:
    """Without `files`, it may hold only text."""
    if content is None or isinstance(content, str):
        return content or ""
    return joined(text_of_part(part, f"{field}[{i}]", files) for i, part in enumerate(content))


def joined(texts: Iterable[str]) -> str:
    """A line for each part. As in llama-server, no line break goes beside a file."""
    texts = list(texts)
    if not any(text.startswith(FILE_EDGE) for text in texts):
        return "\n".join(texts)
    pieces: list[str] = []
    for text in texts:
        if pieces and not (text.startswith(FILE_EDGE) or pieces[-1].startswith(FILE_EDGE)):
            pieces.append("\n")
        if pieces or text:
            pieces.append(text)
    return "".join(pieces)


def thought_and_text(
    content: str | list[Part] | None, field: str, files: FileFinder
) -> tuple[str, str]:
    """Splits an assistant's message into its thinking and its text."""
    if not isinstance(content, list):
        return "", content or ""
    parts = [(part, f"{field}[{i}]") for i, part in enumerate(content)]
    thoughts = [part.thought(place) for part, place in parts if part.is_thinking]
    texts = [text_of_part(part, place, files) for part, place in parts if not part.is_thinking]
    return "\n".join(filter(None, thoughts)), joined(texts)


def text_of_part(part: Part, field: str, files: FileFinder | None = None) -> str:
    if part.type in _FILE_PARTS:
        if files is None:
            raise text_only(_FILE_PARTS[part.type], field)
        return files.of_part(part, field)
    if part.type == "refusal":
        return part.refusal or ""
    if part.type == "tool_reference":
        return required(part.tool_name or part.name, f"{field}.tool_name")
    if part.type not in _TEXT_PARTS:
        raise unsupported(field, f"content of type {part.type!r}")
    if part.text is None:
        raise ApiError("this field is required", f"{field}.text")
    return part.text


def required(value: str | None, field: str) -> str:
    if not value:
        raise ApiError("this field is required", field)
    return value
