"""Where a prompt's images and sounds stand while it is still text.

A file's mark is its index between two lone surrogates. Valid text never holds those, so no client
can write one, and a template passes it through as it does any text.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from caravan.chat.request import ChatError
from caravan.cluster.media import Attachment, Modality

FILE_EDGE = "\udb75"
MEDIA_MARKER = "<__media__>"  # stands for a file in llama-server's raw prompts

_MARK = re.compile(rf"{FILE_EDGE}([0-9]{{1,9}}){FILE_EDGE}")


def file_mark(index: int) -> str:
    return f"{FILE_EDGE}{index}{FILE_EDGE}"


def split_at_files(text: str) -> tuple[list[str], list[int]]:
    """The texts around the marks, and the index in each mark."""
    parts = _MARK.split(text)
    return parts[::2], list(map(int, parts[1::2]))


def files_in(text: str) -> list[int]:
    return list(map(int, _MARK.findall(text)))


def without_files(text: str, marker: str = "") -> str:
    return _MARK.sub(marker, text)


def unprocessed(kind: Modality, field: str, cause: str) -> str:
    """Claude Code drops an image and goes on only when it reads the first four words."""
    return f"Could not process {kind} at {field}: {cause}"


def check_shown(given: Iterable[int], shown: Iterable[int], files: Sequence[Attachment]) -> None:
    """Raises unless a template has written each file that it was given, once."""
    counts = Counter(shown)
    for index in given:
        if (count := counts.pop(index, 0)) != 1:
            file, _, field = files[index]
            cause = f"the model's chat template {'repeats it' if count else 'leaves it out'}"
            raise ChatError(unprocessed(file.kind, field, cause), field)
    if counts:
        raise ChatError("the model's chat template shows a file that no message has", "messages")


def spliced(texts: list[list[int]], files: Sequence[Attachment]) -> list[int]:
    """The tokens of texts, with a file's between each and the next."""
    tokens = list(texts[0])
    for file, text in zip(files, texts[1:], strict=True):
        tokens += file.layout.tokens()
        tokens += text
    return tokens
