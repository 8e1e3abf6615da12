"""What the files beside a checkpoint's weights say: chat templates, sampling and pooling."""

from pathlib import Path

from gguf import GGUFWriter, PoolingType

from caravan.store.convert.checkpoint import UnsupportedError, read_json, read_text


def add_chat_templates(writer: GGUFWriter, folder: Path) -> None:
    # Later places win, as they do in transformers.
    templates: dict[str, str] = {}
    for file in ("chat_template.json", "tokenizer_config.json"):
        found = read_json(folder / file).get("chat_template") or []
        if isinstance(found, str):
            templates["default"] = found
        else:
            templates |= {entry["name"]: entry["template"] for entry in found}
    if (folder / "chat_template.jinja").exists():
        templates["default"] = read_text(folder / "chat_template.jinja")
    for path in sorted(folder.glob("additional_chat_templates/*.jinja")):
        templates[path.stem] = read_text(path)
    if templates:
        writer.add_chat_template([{"name": k, "template": v} for k, v in templates.items()])


def add_sampling_defaults(writer: GGUFWriter, folder: Path) -> None:
    config = read_json(folder / "generation_config.json")
    for key, add in (
        ("temperature", writer.add_sampling_temp),
        ("top_p", writer.add_sampling_top_p),
        ("min_p", writer.add_sampling_min_p),
        ("repetition_penalty", writer.add_sampling_penalty_repeat),
    ):
        if config.get(key) is not None:
            add(float(config[key]))
    if config.get("top_k") is not None:
        writer.add_sampling_top_k(int(config["top_k"]))


_MODES = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}


def read_pooling(folder: Path) -> PoolingType | None:
    """How a sentence-transformers checkpoint turns token states into one vector."""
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
