"""Cuts consecutive layers out of a model, as a GGUF that llama.cpp loads like any other."""

import os
import re
import struct
from bisect import bisect_right
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from caravan.cluster.stages.division import LayerTable
from caravan.llama.architectures import Architecture
from caravan.llama.errors import LoadError
from caravan.llama.gguf_file import (
    DEFAULT_ALIGNMENT,
    GgufFile,
    Tensor,
    encode_text,
    encode_value,
    read_gguf,
    shard_paths,
    slice_array,
)
from caravan.llama.options import EXPERT_TENSORS, ModelOptions
from caravan.llama.outline import Outline
from caravan.llama.slice_info import SliceInfo, slice_info

_LAYER = re.compile(r"blk\.(\d+)\.(.*)")
_EMBEDDINGS, _OUTPUT = "token_embd.weight", "output.weight"
_GGUF_VERSION = 3
_F32 = 0
# llama.cpp loads no model without a vocabulary, so a slice that needs none has this one.
# Its kind is the one that needs no merges and no special tokens.
_DUMMY_TOKENS = ["\\n", "a", "b", "c"]
_DUMMY_VOCABULARY = {"tokenizer.ggml.model": "rwkv", "tokenizer.ggml.tokens": _DUMMY_TOKENS}
_NO_POOLING = 0
# Every token of a reply passes through the output matrix, and hardly any of a prompt. One division
# has to serve both.
_OUTPUT_SHARE = 0.5
# Keys that no slice keeps, and those that only the last does. By a model's name, llama.cpp expects
# certain tokens of its vocabulary.
_OF_WHOLE_MODEL = re.compile(r"split\.|general\.alignment|.*\.nextn_predict_layers")
_OF_OUTPUT = re.compile(
    r"tokenizer\.|general\.name$"
    r"|.*\.(vocab_size|embedding_length_out|pooling_type|classifier\.|decision\.)"
)


class _Extent(NamedTuple):
    path: Path
    offset: int
    size: int


class _Stored(NamedTuple):
    tensor: Tensor
    data: _Extent | bytes

    @property
    def size(self) -> int:
        return _size_of(self.data)


class _Source:
    """A whole model's headers."""

    def __init__(self, path: Path) -> None:
        self.path, self.header = path, read_gguf(path)
        self.architecture = _architecture_of(path, self.header)
        self.outline = Outline(path, ModelOptions(), [])  # so llama.cpp has checked the headers
        sizes = self.outline._header.tensor_bytes
        self.others: dict[str, _Stored] = {}
        self.layers: list[dict[str, _Stored]] = [{} for _ in range(self.architecture.layers)]
        for shard in shard_paths(path):
            header = self.header if shard == path else read_gguf(shard)
            for name, tensor in header.tensors.items():
                stored = _Stored(tensor, _Extent(shard, tensor.offset, sizes[name]))
                if not (match := _LAYER.fullmatch(name)):
                    self.others[name] = stored
                elif int(match[1]) < len(self.layers):
                    self.layers[int(match[1])][match[2]] = stored
        if not all(self.layers):
            raise LoadError(f"{path.name} lacks some of its layers, so it cannot be cut")


def layer_table(path: Path) -> LayerTable:
    source = _Source(path)
    architecture, others = source.architecture, source.others
    experts = max(1, architecture.setting("expert_count"))

    def work_bytes(layer: int) -> int:
        used = architecture.of_layer("expert_used_count", layer)
        return sum(
            stored.size * used // experts if re.match(EXPERT_TENSORS, name) else stored.size
            for name, stored in source.layers[layer].items()
        )

    return LayerTable(
        weight_bytes=[sum(stored.size for stored in layer.values()) for layer in source.layers],
        work_bytes=list(map(work_bytes, range(architecture.layers))),
        cell_bytes=architecture.cell_bytes(),
        vocabulary_bytes=sum(stored.size for stored in others.values()),
        output_work_bytes=_output_work_bytes(source),
        cuts=architecture.cuts,
        width=source.outline.n_embd,
    )


def _output_work_bytes(source: _Source) -> int:
    """In the layers' bytes for each weight, since a batch's time goes by multiplications."""
    tensors = [stored for layer in source.layers for stored in layer.values()]
    weight_bytes = sum(one.size for one in tensors) / sum(one.tensor.values for one in tensors)
    matrix = source.others.get(_OUTPUT, source.others[_EMBEDDINGS])
    return round(_OUTPUT_SHARE * matrix.tensor.values * weight_bytes)


class ModelSlice:
    """A slice's file, which is read from the model's own and stored nowhere.

    The same model and layers always give the same bytes.
    """

    def __init__(self, path: Path, layers: range) -> None:
        source = _Source(path)
        total, cuts = source.architecture.layers, source.architecture.cuts
        if not layers or layers.step != 1 or {layers.start, layers.stop} - {0, *cuts, total}:
            raise LoadError(
                f"layers {layers.start} to {layers.stop - 1} are no slice of {path.name}, "
                f"whose {total} layers can be cut before {', '.join(map(str, cuts)) or 'none'}"
            )
        self.info = info = SliceInfo(source.outline.fingerprint, layers, total)
        self.name = f"{info.model[:16]}-{info.label.replace(' ', '-')}.gguf"
        tensors = _tensors_of(source, info)
        self._parts: list[_Extent | bytes] = []
        for part in (_header_of(source, info, tensors), *(one.data for one in tensors.values())):
            self._parts += [part, bytes(-_size_of(part) % DEFAULT_ALIGNMENT)]
        *self._starts, self.size_bytes = accumulate(map(_size_of, self._parts), initial=0)

    def read(self, offset: int, size: int) -> bytes:
        """Fewer bytes only at the end."""
        if offset < 0:
            raise ValueError(f"a slice has no offset {offset}")
        found, end = [], min(offset + size, self.size_bytes)
        while offset < end:
            index = bisect_right(self._starts, offset) - 1
            found.append(_read(self._parts[index], offset - self._starts[index], end - offset))
            offset += len(found[-1])
        return b"".join(found)


def _architecture_of(path: Path, header: GgufFile) -> Architecture:
    if slice_info(header.metadata):
        raise LoadError(f"{path.name} is a slice already, and not a whole model")
    return Architecture(header)


def _tensors_of(source: _Source, info: SliceInfo) -> dict[str, _Stored]:
    found = dict(source.others)
    if not info.is_last:
        found = {name: stored for name, stored in found.items() if name.startswith("rope_")}
        width = source.outline.n_embd
        # The norm's weights are ones, since the slice's output passes through them.
        matrix = len(_DUMMY_TOKENS), width
        dummies = {"output_norm.weight": (width,), _EMBEDDINGS: matrix, _OUTPUT: matrix}
        for name, shape in dummies.items():
            ones = np.ones(shape, "<f4")
            found[name] = _Stored(Tensor(_F32, ones.size, 0, shape[::-1]), ones.tobytes())
    for number, layer in enumerate(info.layers):
        found |= {f"blk.{number}.{name}": one for name, one in source.layers[layer].items()}
    return found


def _metadata_of(source: _Source, info: SliceInfo) -> dict[str, bytes]:
    """Each value with its type, as GGUF stores them."""
    architecture, header, layers = source.architecture, source.header, info.layers
    found, blocks = {}, architecture.setting("block_count")
    for key, span in header.value_spans.items():
        if _OF_WHOLE_MODEL.match(key) or (_OF_OUTPUT.match(key) and not info.is_last):
            continue
        found[key] = _read(_Extent(source.path, span.start, len(span)), 0, len(span))
        is_setting = key.startswith(architecture.name) and not key.endswith("dimension_sections")
        if is_setting and isinstance(value := header.metadata[key], tuple) and len(value) == blocks:
            found[key] = slice_array(found[key], layers)
    own: dict[str, Any] = {f"{architecture.name}.block_count": len(layers), **info.as_metadata()}
    if architecture.pattern:
        key, marks = architecture.pattern
        own[f"{architecture.name}.{key}"] = marks[layers.start : layers.stop]
    if not info.is_last:
        own |= _DUMMY_VOCABULARY | {f"{architecture.name}.pooling_type": _NO_POOLING}
    return found | {key: encode_value(value) for key, value in own.items()}


def _header_of(source: _Source, info: SliceInfo, tensors: dict[str, _Stored]) -> bytes:
    metadata = _metadata_of(source, info)
    parts = [b"GGUF", struct.pack("<IQQ", _GGUF_VERSION, len(tensors), len(metadata))]
    parts += [encode_text(key) + value for key, value in metadata.items()]
    offset = 0
    for name, stored in tensors.items():
        kind, _, _, shape = stored.tensor
        layout = f"<I{len(shape)}QIQ"
        parts.append(encode_text(name) + struct.pack(layout, len(shape), *shape, kind, offset))
        offset += stored.size + -stored.size % DEFAULT_ALIGNMENT
    return b"".join(parts)


def _size_of(part: _Extent | bytes) -> int:
    return len(part) if isinstance(part, bytes) else part.size


def _read(part: _Extent | bytes, offset: int, most: int) -> bytes:
    if isinstance(part, bytes):
        return part[offset : offset + most]
    try:
        with part.path.open("rb", buffering=0) as file:
            data = os.pread(file.fileno(), min(most, part.size - offset), part.offset + offset)
    except OSError as error:
        raise LoadError(f"cannot read {part.path}: {error.strerror}") from None
    if not data:
        raise LoadError(f"{part.path} is truncated; download it again")
    return data
