"""How a sentence-transformers checkpoint turns token states into one vector."""

from pathlib import Path

from gguf import PoolingType

from caravan.store.convert.checkpoint import UnsupportedError, read_json

_MODES = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}


def read_pooling(folder: Path) -> PoolingType | None:
    pooling = None
    for module in read_json(folder / "modules.json"):
        kind = module["type"].rpartition(".")[2]
        if kind == "Pooling":
            config = read_json(folder / module["path"] / "config.json")
            flags = [key for key, on in config.items() if key.startswith("pooling_mode_") and on]
            mode = config.get("pooling_mode") or "+".join(flags).replace("pooling_mode_", "")
            if str(mode) not in _MODES:
                raise UnsupportedError(f"llama.cpp lacks its pooling, {mode!r}")
            pooling = _MODES[mode]
        elif kind not in ("Transformer", "Normalize"):
            raise UnsupportedError(f"it has a sentence-transformers {kind} module")
    return pooling
