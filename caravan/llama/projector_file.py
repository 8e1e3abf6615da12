"""An mmproj file, by its header: what it accepts and takes, and whether a model can have it."""

from dataclasses import dataclass
from pathlib import Path

from caravan.cluster.media import Modality
from caravan.llama.errors import LoadError, OptionError
from caravan.llama.gguf_file import GgufFile, read_gguf
from caravan.media.limits import MAX_FILE_TOKENS

_SECTIONS: dict[Modality, str] = {"image": "vision", "audio": "audio"}

# A target decodes a file's rows at given positions, the same wherever the file stands in a prompt.
_NUMBERED = "it numbers each image by its place in the prompt"
_STREAMED = "its audio shares positions with the text, as a live stream"
_UNSUPPORTED = {
    "deepseek4v": "it pads each image by its place in the prompt",
    "hunyuanvl": _NUMBERED,
    "minicpmv4_6": _NUMBERED,
    "minicpmv4_7": _NUMBERED,
    "minicpm_ocr_1_0": _NUMBERED,
    "inkling2v": "it needs each image in a message of its own",
    "moshi": _STREAMED,
    "voxtral_rt": _STREAMED,
    "gemma3na": "llama.cpp does not run its audio encoder",
}
_SPEAKER_ENCODER = "_spkenc"

# In these older types `projection_dim` is not the text model's width, but this tensor's rows are.
_LAST_TENSORS = {
    "mlp": ("mm.3.bias", "mm.2.bias"),
    "ldp": ("mm.model.mb_block.1.block.2.1.bias",),
    "ldpv2": ("mm.model.peg.0.bias",),
    "resampler": ("resampler.proj.weight",),
    "adapter": ("adapter.linear.dense_4h_to_h.weight",),
}

# Types that take an image of any size: the patches along a cell's side, and libmtmd's most cells.
_ANY_SIZE = {
    **dict.fromkeys(("qwen2vl_merger", "qwen2.5vl_merger", "qwen3vl_merger"), (2, 4096)),
    **dict.fromkeys(("qwen2.5o", "ling3vl", "glm4v", "kimik25", "kimik31"), (2, 4096)),
    **dict.fromkeys(("lfm3vl", "muse-glimmer", "sensenova_u1", "youtuvl"), (2, 4096)),
    **dict.fromkeys(("gemma4v", "gemma4uv"), (3, 1120)),
    "pixtral": (1, 1024),
    "kimivl": (2, 1024),
    "minimax_m3": (2, 576),
    "lfm2": (2, 256),
}
_GEMMA3_MERGE = 4
_CAUSAL_GEMMA4_WIDTHS = (1536, 2560)
_AUDIO_POSITIONS = 1500  # Whisper's, for 30 s
_FLOAT_BYTES = 4
_DECODING_BYTES = 256 * 2**20  # for a phone's photo and its tiles, before they are encoded


@dataclass(frozen=True)
class _Encoder:
    """The part of a file that sees, or the part that hears."""

    file: GgufFile
    section: str

    @property
    def kind(self) -> str:
        metadata = self.file.metadata
        own = metadata.get(f"clip.{self.section}.projector_type", "")
        return str(metadata.get("clip.projector_type") or own)

    @property
    def refusal(self) -> str | None:
        if self.kind.endswith(_SPEAKER_ENCODER):
            return "it reads a voice for a model that speaks"
        return _UNSUPPORTED.get(self.kind)

    @property
    def text_width(self) -> int:
        """0 where the header does not tell, and only libmtmd will."""
        if self.kind not in _LAST_TENSORS:
            return self.number("projection_dim")
        found = filter(None, map(self.file.tensors.get, _LAST_TENSORS[self.kind]))
        return next((tensor.shape[-1] for tensor in found if tensor.shape), 0)

    def number(self, key: str) -> int:
        return _number(self.file, f"clip.{self.section}.{key}")

    def largest_chunk(self, image_max_tokens: int | None) -> tuple[int, int]:
        """About how many patches it has, and cells."""
        if self.section == "audio":
            return _AUDIO_POSITIONS, _AUDIO_POSITIONS
        usual_merge, cells = _ANY_SIZE.get(self.kind, (0, 0))
        stated_merge = self.number("spatial_merge_size") or self.number("projector.scale_factor")
        merge = stated_merge or usual_merge or (_GEMMA3_MERGE if self.kind == "gemma3" else 1)
        patch = self.number("patch_size") or 1
        if cells := self.number("image_max_pixels") // (patch * merge) ** 2 or cells:
            cells = image_max_tokens or cells
            return cells * merge**2, cells
        patches = (self.number("image_size") // patch) ** 2
        return patches, patches // merge**2

    def buffer_bytes(self, image_max_tokens: int | None) -> int:
        patches, cells = self.largest_chunk(image_max_tokens)
        layer = 4 * self.number("embedding_length") + 2 * self.number("feed_forward_length")
        window_mask = patches if self.number("n_wa_pattern") else 0
        return _FLOAT_BYTES * (patches * (layer + window_mask) + 2 * cells * self.text_width)


class ProjectorFile:
    """`modalities` leaves out what Caravan cannot decode, and may be empty."""

    def __init__(self, file: GgufFile, encoders: dict[Modality, _Encoder]) -> None:
        self._file = file
        self._encoders = {name: one for name, one in encoders.items() if not one.refusal}
        self._first = next(iter((self._encoders or encoders).values()))
        self.modalities = frozenset(self._encoders)
        self.kind = self._first.kind
        self.size_bytes = file.size_bytes

    def memory_bytes(self, image_max_tokens: int | None) -> int:
        """The weights, and an estimate of what encoding the largest chunk takes."""
        buffers = (one.buffer_bytes(image_max_tokens) for one in self._encoders.values())
        return self.size_bytes + max(buffers, default=0) + _DECODING_BYTES

    def non_causal_cells(self, image_max_tokens: int | None) -> int:
        """The most cells that attend to each other, and so need one micro-batch. Most have 0."""
        is_large_gemma4 = self._first.text_width not in _CAUSAL_GEMMA4_WIDTHS
        kinds = ("gemma3", "gemma4uv", "sensenova_u1", *["gemma4v"] * is_large_gemma4)
        return self._first.largest_chunk(image_max_tokens)[1] if self.kind in kinds else 0

    def token_limits(self, least: int | None, most: int | None, room: int) -> tuple[int, int]:
        """An image's least and most tokens, where -1 keeps the projector's own.

        `room` is what the targets can decode in one micro-batch. Raises OptionError.
        """
        for name, tokens in (("image_min_tokens", least), ("image_max_tokens", most)):
            if tokens and tokens > MAX_FILE_TOKENS:  # libmtmd's count of pixels would overflow
                raise OptionError(f"{name} should be at most {MAX_FILE_TOKENS}, not {tokens}")
        why = f"a {self.kind} projector's image must fit in n_ubatch ({room})"
        if self.non_causal_cells(most) > room:
            if (cells := self.non_causal_cells(room)) > room:
                raise OptionError(f"{why}, and has {cells} tokens: raise n_ubatch")
            if most:
                raise OptionError(f"{why}: raise that, or lower image_max_tokens ({most})")
            if least and least > room:
                raise OptionError(f"{why}: raise that, or lower image_min_tokens ({least})")
            most = room
        if least and most and least > most:
            raise OptionError(f"image_min_tokens ({least}) is more than image_max_tokens ({most})")
        return least or -1, most or -1

    def _misfit(self, model: GgufFile, name: str) -> str | None:
        """Why that text model cannot have it, if so."""
        if refusal := self._first.refusal:
            return f"Caravan cannot run a projector of type {self.kind}: {refusal}"
        architecture = model.metadata.get("general.architecture")
        ours, theirs = self._first.text_width, _number(model, f"{architecture}.embedding_length")
        if ours and ours != theirs:
            return f"its embeddings are {ours} wide, and those of {name} are {theirs}"
        if self.kind == "qwen3vl_merger":
            tensors = self._file.tensors
            ours = len({key.split(".")[2] for key in tensors if key.startswith("v.deepstack.")})
            if ours != (theirs := _number(model, f"{architecture}.n_deepstack_layers")):
                return f"it has {ours} deepstack layers, and {name} takes {theirs}"
        if model.metadata.get(f"{architecture}.attention.causal") is False:
            return f"{name} is not causal, so it needs its whole prompt in one decode"
        sections = model.metadata.get(f"{architecture}.rope.dimension_sections")
        has_mrope = isinstance(sections, tuple) and all(sections[:2])
        if has_mrope and _number(model, f"{architecture}.attention.sliding_window"):
            return f"{name} has both M-RoPE and a sliding window, which Caravan cannot combine"
        return None


def read_projector(path: Path) -> ProjectorFile:
    file = read_gguf(path)
    encoders = {
        modality: _Encoder(file, section)
        for modality, section in _SECTIONS.items()
        if file.metadata.get(f"clip.has_{section}_encoder")
    }
    if "image" in encoders and encoders["image"].kind == "gemma3nv":
        encoders.pop("audio", None)  # libmtmd skips it
    if not encoders:
        raise LoadError(f"{path} is not an mmproj file: it has no encoder for images or audio")
    if not all(encoder.kind for encoder in encoders.values()):
        raise LoadError(f"{path} names no projector type; convert it again")
    if any(tensor.offset >= file.size_bytes for tensor in file.tensors.values()):
        raise LoadError(f"{path} is truncated; download it again")
    return ProjectorFile(file, encoders)


def check_pair(projector_path: Path, model_path: Path) -> None:
    """Raises LoadError if the headers show that the two cannot work together."""
    if reason := read_projector(projector_path)._misfit(read_gguf(model_path), model_path.name):
        raise LoadError(f"cannot use {projector_path.name} with {model_path.name}: {reason}")


def _number(file: GgufFile, key: str) -> int:
    value = file.metadata.get(key)
    return value if isinstance(value, int) else 0
