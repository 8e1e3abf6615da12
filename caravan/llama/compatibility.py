"""Makes a context, unless its options and its model are a pair that would abort llama.cpp."""

from dataclasses import replace

from caravan.llama.errors import LoadError, OptionError
from caravan.llama.library import explain, forget_errors, lib
from caravan.llama.native import Native
from caravan.llama.options import ContextOptions
from caravan.llama.params import POOLING_TYPES, context_params
from caravan.llama.weights import Weights

_QUANT_BLOCK_VALUES = 32
# Its graph has nodes for each separate cache, and llama.cpp has room for about ten times those.
MOST_SEPARATE_CACHES = {"minimax-m3": 8}


def open_context(model: Weights, options: ContextOptions) -> Native:
    weights = model._hold()
    _check_compatible(model, weights.pointer, options)
    forget_errors()
    pointer = lib.llama_init_from_model(weights.pointer, context_params(options))
    if not pointer:
        raise LoadError(explain(f"cannot create a context for {model.path.name}"))
    return Native(pointer, lib.llama_free, parent=weights)


def _check_compatible(model: Weights, pointer: int, options: ContextOptions) -> None:
    if lib.llama_model_is_diffusion(pointer) or (
        lib.llama_model_has_encoder(pointer) and lib.llama_model_has_decoder(pointer)
    ):
        raise LoadError(f"{model.architecture} is neither a plain decoder nor a plain encoder")
    if options.embeddings and options.pooling_type == "rank" and not model.has_rank_head:
        raise OptionError("pooling_type rank needs a classification head, which this model lacks")
    most = MOST_SEPARATE_CACHES.get(model.architecture, options.n_seq_max)
    if options.n_seq_max > most and not options.kv_unified:
        limit = f"at most {most} sequences at once, not {options.n_seq_max}"
        raise OptionError(f"{model.architecture} can run {limit}")
    for name, length in (("type_k", "key_length"), ("type_v", "value_length")):
        cache_type = getattr(options, name)
        if cache_type.startswith("q") and (size := head_size(model, length)) % _QUANT_BLOCK_VALUES:
            raise OptionError(
                f"{name} {cache_type} needs a head size that is a multiple of "
                f"{_QUANT_BLOCK_VALUES}, and this model's is {size}"
            )


def head_size(model: Weights, length: str) -> int:
    heads = model._number("attention.head_count")
    return model._number(f"attention.{length}") or (heads and model.n_embd // heads)


def round_for_pooling(model: Weights, options: ContextOptions) -> ContextOptions:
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
