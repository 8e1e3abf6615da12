"""What a model's encoders take of a device, and what its targets can take from them."""

from pathlib import Path

from caravan.cluster.specs import EncoderRoom
from caravan.config.schema import ModelConfig
from caravan.deploy.placement.placement import EncoderPool, TargetPool
from caravan.llama.options import ContextOptions


def encoder_bytes(projector: str, pool: EncoderPool) -> int:
    """What each encoder takes of its device. Its cache of results, on the host, is not counted."""
    from caravan.llama.fitting import DRIVER_BYTES
    from caravan.llama.projector_file import read_projector

    size = read_projector(Path(projector)).memory_bytes(pool.config.image_max_tokens)
    return size + (DRIVER_BYTES if pool.gpus else 0)


def noncausal_tokens(model: ModelConfig) -> int:
    """The longest chunk that each of its targets can decode in one micro-batch."""
    limits = []
    for pool in model.target_pools():
        limits += [pool.context.get("n_ubatch") or ContextOptions.n_ubatch]
        limits += filter(None, (pool.context.get("n_batch"), pool.kv_cells))
    return int(min(limits))


def check_image_tokens(projector: str, pool: EncoderPool, model: ModelConfig) -> None:
    """Raises the OptionError with which an encoder would fail to start."""
    from caravan.llama.projector_file import read_projector

    least, most = pool.config.image_min_tokens, pool.config.image_max_tokens
    read_projector(Path(projector)).token_limits(least, most, noncausal_tokens(model))


def encoder_room(
    projector: str, pool: EncoderPool, targets: TargetPool, loaded: int = 0
) -> EncoderRoom:
    """What a target must leave for the encoders on its card, of which `loaded` are there."""
    each = encoder_bytes(projector, pool)
    on_card = int(1 / targets.gpus)
    borrowers = on_card if targets.per_node else max(1, min(on_card, targets.replicas))
    return EncoderRoom(
        gpus=pool.gpus * pool.replicas,
        size_bytes=each * pool.replicas,
        unloaded_bytes=each * max(0, pool.replicas - loaded),
        borrowers=borrowers if targets.config.gpus is None else 0,
    )
