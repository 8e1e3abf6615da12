"""llama.cpp's quantiser. The library is loaded only when it runs."""

import ctypes
import os
from pathlib import Path

from caravan.llama.errors import LlamaError
from caravan.llama.host import usable_cpus

# The types that need no importance matrix, each with the rough size of a whole model in it.
BITS_PER_WEIGHT = {
    "Q2_K": 3.2,
    "Q3_K_S": 3.7,
    "Q3_K_M": 4.0,
    "Q3_K_L": 4.3,
    "IQ4_XS": 4.5,
    "IQ4_NL": 4.7,
    "Q4_0": 4.7,
    "Q4_1": 5.1,
    "Q4_K_S": 4.7,
    "Q4_K_M": 4.9,
    "Q5_0": 5.6,
    "Q5_1": 6.1,
    "Q5_K_S": 5.6,
    "Q5_K_M": 5.7,
    "Q6_K": 6.6,
    "Q8_0": 8.5,
}
_BUFFER_BYTES = 256 << 20


def quantize(source: Path, destination: Path, quant: str) -> None:
    """Write the floating-point GGUF `source` as `quant`, a key of BITS_PER_WEIGHT."""
    from llama_cpp import llama_cpp

    from caravan.llama.library import explain, forget_errors, initialise

    initialise()
    forget_errors()
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quant}")
    params.nthread = usable_cpus()
    params.max_buf_size = _BUFFER_BYTES
    paths = os.fsencode(source), os.fsencode(destination)
    if llama_cpp.llama_model_quantize(*paths, ctypes.byref(params)) != 0:
        raise LlamaError(explain(f"llama.cpp could not quantise it to {quant}"))
