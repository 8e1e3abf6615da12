"""Writes a checkpoint as a GGUF file, a block at a time, and has llama.cpp quantise it."""

import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter, LlamaFileType, quants
from numpy.typing import NDArray

from caravan.errors import UserError
from caravan.llama.quantize import BITS_PER_WEIGHT, quantize
from caravan.store.cache import require_space
from caravan.store.convert.bert import Bert
from caravan.store.convert.checkpoint import (
    DTYPES,
    ConversionError,
    UnsupportedError,
    malformed_input_errors,
    read_json,
    read_tensors,
    to_float32,
)
from caravan.store.convert.decoder import Decoder
from caravan.store.convert.idefics import IDEFICS_ARCHITECTURES, IdeficsProjector, IdeficsText
from caravan.store.convert.peft import PEFT_CONFIG
from caravan.store.convert.plan import CheckpointTensors, Family, PlannedTensor
from caravan.store.gguf_names import canonical_quant
from caravan.store.inspect import inspect_model
from caravan.store.progress import byte_bar

_FAMILIES: dict[str, Callable[[Path, dict[str, Any]], Family]] = {
    f"{name}{head}": partial(Decoder, architecture)
    for name, architecture in (
        ("Llama", "llama"),
        ("Mistral", "llama"),
        ("Qwen2", "qwen2"),
        ("Qwen3", "qwen3"),
    )
    for head in ("ForCausalLM", "Model")
}
_FAMILIES |= {
    "BertModel": Bert,
    "BertForMaskedLM": Bert,
    "BertForSequenceClassification": partial(Bert, ranks=True),
}
_FAMILIES |= dict.fromkeys(IDEFICS_ARCHITECTURES, IdeficsText)
_PROJECTORS = dict.fromkeys(IDEFICS_ARCHITECTURES, IdeficsProjector)
_FILE_TYPES = {
    "F32": LlamaFileType.ALL_F32,
    "F16": LlamaFileType.MOSTLY_F16,
    "BF16": LlamaFileType.MOSTLY_BF16,
}


class Converter:
    """Checks all but the weights when created, so those need not be in `folder` until `write`."""

    def __init__(self, folder: Path, source: str, quant: str | None) -> None:
        self._folder, self._source = folder, source
        self._name = Path(source).name
        with _explained_errors(source):
            self._family, self._projector = _families_of(folder)
        self.has_projector = self._projector is not None
        self.quant = canonical_quant(quant or self._family.default_quant)
        if self.quant not in (known := [*BITS_PER_WEIGHT, *_FILE_TYPES]):
            raise UserError(f"cannot convert to {quant}; choose one of {', '.join(known)}")

    def write(self, scratch: Path) -> Path:
        result = scratch / f"{self._name}-{self.quant}.gguf"
        with _explained_errors(self._source):
            tensors = self._family.tensors(CheckpointTensors(read_tensors(self._folder)))
            if self.quant in _FILE_TYPES:
                self._write_floats(result, self._family, tensors, self.quant, spare_bytes=0)
            else:
                n_weights = sum(math.prod(tensor.shape) for tensor in tensors)
                result_bytes = int(n_weights * BITS_PER_WEIGHT[self.quant] / 8)
                exact = scratch / "exact"
                self._write_floats(exact, self._family, tensors, None, spare_bytes=result_bytes)
                self._quantize(exact, result, result_bytes)
        inspect_model(result)
        return result

    def write_projector(self, scratch: Path) -> Path:
        """The checkpoint must have a projector. Every quantisation of the model shares it."""
        assert self._projector
        quant = self._projector.default_quant
        result = scratch / f"mmproj-{self._name}-{quant}.gguf"
        with _explained_errors(self._source):
            tensors = self._projector.tensors(CheckpointTensors(read_tensors(self._folder)))
            self._write_floats(result, self._projector, tensors, quant, spare_bytes=0)
        return result

    def _write_floats(
        self,
        path: Path,
        family: Family,
        tensors: list[PlannedTensor],
        dtype: str | None,
        spare_bytes: int,
    ) -> None:
        """Write the matrices as `dtype`, or with None as they are stored."""
        writer = GGUFWriter(path, family.architecture)
        writer.add_name(self._name)
        writer.add_file_type(_FILE_TYPES[dtype or tensors[0].dtype])
        family.describe(writer)
        dtypes = [
            "F32" if tensor.keep_float32 or len(tensor.shape) == 1 else dtype or tensor.dtype
            for tensor in tensors
        ]
        total_bytes = 0
        for tensor, kind in zip(tensors, dtypes, strict=True):
            size_bytes = math.prod(tensor.shape) * DTYPES[kind].itemsize
            raw_dtype = GGMLQuantizationType[kind]
            writer.add_tensor_info(tensor.name, tensor.shape, DTYPES[kind], size_bytes, raw_dtype)
            total_bytes += size_bytes
        require_space(path.parent, total_bytes + spare_bytes)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()

        # GGUFWriter takes only whole tensors, and an embedding table can be gigabytes.
        title = f"Converting {self._name}" + ("'s projector" if family is self._projector else "")
        with path.open("ab") as file, byte_bar(title, total_bytes) as bar:
            writer.write_padding(file, file.tell())
            for tensor, kind in zip(tensors, dtypes, strict=True):
                for block in tensor.blocks():
                    bar.update(file.write(_cast(block, kind).tobytes()))
                writer.write_padding(file, file.tell())

    def _quantize(self, exact: Path, result: Path, expected_bytes: int) -> None:
        outcome: Future[None] = Future()

        def work() -> None:
            try:
                quantize(exact, result, self.quant)
            except Exception as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(None)

        # llama.cpp neither reports progress nor can be stopped. On a daemon thread it leaves this
        # one free to watch the file grow, and to answer Ctrl-C.
        threading.Thread(target=work, daemon=True).start()
        with byte_bar(f"Quantising to {self.quant}", expected_bytes) as bar:
            finished = False
            while not finished:
                finished = bool(wait([outcome], timeout=0.2).done)
                with suppress(FileNotFoundError):
                    written_bytes = result.stat().st_size
                    bar.total = written_bytes if finished else max(expected_bytes, written_bytes)
                    bar.update(written_bytes - bar.n)
        if error := outcome.exception():
            require_space(result.parent, max(1 << 20, expected_bytes - int(bar.n)))
            raise ConversionError(str(error))


@contextmanager
def _explained_errors(source: str) -> Iterator[None]:
    try:
        with malformed_input_errors():
            yield
    except UnsupportedError as error:
        raise UserError(
            f"cannot convert {source}: {error}; use a GGUF repository of this model, or make a "
            "GGUF file with llama.cpp's convert_hf_to_gguf.py"
        ) from None
    except ConversionError as error:
        raise UserError(f"cannot convert {source}: {error}") from error.__cause__


def converts_a_projector(config_text: bytes) -> bool:
    """Whether a checkpoint gives one, by the first bytes of its config.json."""
    return any(f'"{name}"'.encode() in config_text for name in _PROJECTORS)


def _families_of(folder: Path) -> tuple[Family, Family | None]:
    """The model's, and its projector's."""
    config = read_json(folder / "config.json")
    if not config and (folder / PEFT_CONFIG).exists():
        raise ConversionError("it is an adapter; serve its base model, and give this with --lora")
    if not config:
        raise ConversionError("it has no config.json")
    (architecture, *_) = config.get("architectures") or [config.get("model_type", "unnamed")]
    if architecture not in _FAMILIES:
        raise UnsupportedError(
            f"its architecture is {architecture}, not Llama, Mistral, Qwen2, Qwen3, SmolVLM or BERT"
        )
    if quantization := config.get("quantization_config"):
        method = quantization.get("quant_method", "an unnamed method")
        raise UnsupportedError(f"it is already quantised, by {method}")
    projector = _PROJECTORS.get(architecture)
    return _FAMILIES[architecture](folder, config), projector(folder, config) if projector else None


def _cast(block: NDArray[Any], dtype: str) -> NDArray[Any]:
    if block.dtype == DTYPES[dtype]:
        return block
    if dtype == "BF16":
        return quants.quantize(to_float32(block), GGMLQuantizationType.BF16)
    try:
        with np.errstate(over="raise"):
            return to_float32(block).astype(DTYPES[dtype], copy=False)
    except FloatingPointError:
        raise ConversionError("its weights are too large for F16; choose BF16") from None
