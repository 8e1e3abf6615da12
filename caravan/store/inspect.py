"""What a GGUF model is, read without llama.cpp, so that a bad one is refused before start-up."""

import logging
from pathlib import Path
from typing import Any

from gguf.constants import GGML_QUANT_SIZES, PoolingType

from caravan.cluster.specs import Task
from caravan.errors import UserError
from caravan.llama.errors import LoadError
from caravan.llama.gguf_file import GgufFile, Tensor, read_gguf, shard_paths
from caravan.llama.sidecars import find_head, head_architecture, heads_near, is_mtp_only, misfit
from caravan.llama.slice_info import slice_info
from caravan.store.gguf_names import SIDECAR_ARCHITECTURES

# BERT adds one of two segment embeddings to each token, to tell a query from a document, and
# llama.cpp always adds the first. A converted reranker therefore holds its token embeddings twice.
# The second copy, moved by the difference between the segments, begins at this id.
SECOND_SEGMENT_KEY = "caravan.second_segment_offset"

_BLOCKS = {int(kind): sizes for kind, sizes in GGML_QUANT_SIZES.items()}

logger = logging.getLogger(__name__)


def inspect_model(path: Path) -> Task:
    """What a model is for. Raises UserError if a file of it is missing, cut short or not GGUF."""
    headers = _read_shards(path)
    metadata = headers[0].metadata
    architecture = metadata.get("general.architecture")
    tensor_names = frozenset[str]().union(*(header.tensors for header in headers))
    if architecture == "clip":
        raise UserError(f"{path} is a multimodal projector; name the language model's file instead")
    if architecture in SIDECAR_ARCHITECTURES or is_mtp_only(tensor_names):
        raise UserError(f"{path} is a draft head for another model; name that model's file instead")
    if _is_slice(metadata):
        raise UserError(f"{path} is one stage's slice of a model; name the whole model instead")
    if metadata.get("general.type") == "adapter":
        raise UserError(f"{path} is an adapter; serve its base model, and give this with --lora")
    if not isinstance(architecture, str) or not tensor_names:
        raise UserError(f"{path} is a GGUF file but holds no model weights")

    pooling = metadata.get(f"{architecture}.pooling_type", PoolingType.NONE)
    if pooling == PoolingType.RANK or tensor_names & {"cls.weight", "cls.output.weight"}:
        return "rerank"
    is_encoder = metadata.get(f"{architecture}.attention.causal") is False
    return "embed" if pooling != PoolingType.NONE or is_encoder else "generate"


def _is_slice(metadata: dict[str, Any]) -> bool:
    try:
        return slice_info(metadata) is not None
    except LoadError:  # one of another format
        return True


def has_deepstack(model: Path) -> bool:
    """Whether a picture's embeddings enter several of its layers, and not only the first."""
    metadata = read_whole(model).metadata
    return bool(metadata.get(f"{metadata.get('general.architecture')}.n_deepstack_layers"))


def warn_of_unfit_heads(model: Path) -> None:
    """If files are named as its MTP head, and it has to do without."""
    if (heads := heads_near(model)) and not find_head(model) and head_architecture(model):
        for head in heads:
            logger.warning("%s is not used as an MTP head: %s", head, misfit(model, head))


def check_draft(target: Path, draft: Path) -> None:
    """Raise UserError unless a token id means the same text to both models."""
    ours, theirs = (read_whole(shard_paths(path)[0]).metadata for path in (target, draft))
    tokens, drafted = (_unpadded(m.get("tokenizer.ggml.tokens", [])) for m in (ours, theirs))
    kind, draft_kind = (m.get("tokenizer.ggml.model") for m in (ours, theirs))
    if len(tokens) != len(drafted):
        difference = f"{len(drafted):,} tokens against {len(tokens):,}"
    elif kind != draft_kind:
        difference = f"a {draft_kind} tokenizer against {kind}"
    elif tokens != drafted:
        token = next(i for i, text in enumerate(tokens) if text != drafted[i])
        texts = [side[token].decode(errors="replace") for side in (drafted, tokens)]
        difference = f"token {token} is {texts[0]!r} against {texts[1]!r}"
    else:
        return
    raise UserError(
        f"the draft {draft.name} has another vocabulary than {target.name} ({difference}); "
        "choose a draft of the same model family"
    )


def _unpadded(tokens: list[bytes]) -> list[bytes]:
    """Sizes of one family are padded to different lengths, with tokens that no text has."""
    length = len(tokens)
    while length and tokens[length - 1] == b"[PAD%d]" % (length - 1):
        length -= 1
    return tokens[:length]


def read_whole(path: Path) -> GgufFile:
    """One file's header, if the file is long enough to hold all of its tensors."""
    try:
        header = read_gguf(path)
    except LoadError as error:
        raise UserError(str(error)) from None
    needed_bytes = max(map(_end_of, header.tensors.values()), default=0)
    if header.size_bytes < needed_bytes:
        raise UserError(
            f"{path} is truncated: it has {header.size_bytes:,} of {needed_bytes:,} bytes; "
            "download it again"
        )
    return header


def _end_of(tensor: Tensor) -> int:
    # A type newer than the gguf package is left for llama.cpp to measure.
    block_values, block_bytes = _BLOCKS.get(tensor.kind, (1, 0))
    return tensor.offset + tensor.values // block_values * block_bytes


def _read_shards(path: Path) -> list[GgufFile]:
    headers = [read_whole(shard) for shard in shard_paths(path)]
    count = headers[0].metadata.get("split.count") or len(headers)
    if count != len(headers):
        raise UserError(
            f"{path} is one of {count} shards, which must keep names like "
            f"NAME-00001-of-{count:05d}.gguf"
        )
    return headers
