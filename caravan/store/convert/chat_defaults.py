"""Carries a checkpoint's chat templates and sampling defaults into the GGUF."""

from pathlib import Path

from gguf import GGUFWriter

from caravan.store.convert.checkpoint import read_json, read_text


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
