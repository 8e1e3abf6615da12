"""The pairs of model and context options that llama.cpp would not survive."""

from dataclasses import replace

from caravan.llama.devices import supports_gpu
from caravan.llama.errors import LoadError, OptionError
from caravan.llama.host import total_memory_bytes
from caravan.llama.library import lib
from caravan.llama.model import Model
from caravan.llama.native import Native
from caravan.llama.options import ContextOptions
from caravan.llama.params import POOLING_TYPES

_QUANT_BLOCK_VALUES = 32


def check_compatible(model: Model, weights: Native, options: ContextOptions) -> None:
    if model.options.vocab_only:
        raise LoadError("a context needs weights, and this model was loaded with vocab_only")
    pointer = weights.pointer
    if lib.llama_model_is_diffusion(pointer) or (
        lib.llama_model_has_encoder(pointer) and lib.llama_model_has_decoder(pointer)
    ):
        raise LoadError(f"{model.architecture} is neither a plain decoder nor a plain encoder")
    if options.embeddings and options.pooling_type == "rank" and not model.has_rank_head:
        raise OptionError("pooling_type rank needs a classification head, which this model lacks")
    for name, head_size in zip(("type_k", "type_v"), model.shape.head_sizes(), strict=True):
        cache_type = getattr(options, name)
        if cache_type.startswith("q") and head_size % _QUANT_BLOCK_VALUES:
            raise OptionError(
                f"{name} {cache_type} needs a head size that is a multiple of "
                f"{_QUANT_BLOCK_VALUES}, and this model's is {head_size}"
            )
    _check_fits(model, options)


def round_for_pooling(model: Model, options: ContextOptions) -> ContextOptions:
    """Sizes at which a mean can be pooled, as some rerankers do too.

    llama.cpp aborts unless a micro-batch divides evenly among the sequences and can all be output.
    """
    own = model.metadata.get(f"{model.architecture}.pooling_type", "")
    asked = options.pooling_type
    pooling = int(own) if asked == "unspecified" and own else POOLING_TYPES[asked]
    if not options.embeddings or pooling not in (POOLING_TYPES["mean"], POOLING_TYPES["rank"]):
        return options
    n_ubatch = min(options.n_ubatch, options.n_batch, options.n_ctx)
    n_ubatch += -n_ubatch % options.n_seq_max
    return replace(
        options,
        n_ubatch=n_ubatch,
        n_batch=max(options.n_batch, n_ubatch),
        n_ctx=max(options.n_ctx, n_ubatch),
        n_outputs_max=max(options.n_outputs_max, n_ubatch),
    )


def _check_fits(model: Model, options: ContextOptions) -> None:
    """Host memory is overcommitted: too large a cache is not refused, the process is killed."""
    if supports_gpu() and options.offload_kqv and model.options.n_gpu_layers:
        return
    if model.memory_kind == "window" and not options.swa_full:
        return  # far smaller than the estimate
    cache_bytes = options.n_ctx * model.kv_bytes_per_cell(options.type_k, options.type_v)
    cache_bytes += options.n_seq_max * model.state_bytes_per_sequence()
    if cache_bytes > (total := total_memory_bytes()):
        raise OptionError(
            f"n_ctx {options.n_ctx} needs a cache of {cache_bytes / 2**30:.1f} GiB, "
            f"and there are {total / 2**30:.1f} GiB of memory"
        )
