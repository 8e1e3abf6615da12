"""Every key of the config: mistyped, misplaced, written otherwise, and as the manual gives it."""

import re
from pathlib import Path

import pytest
import yaml

from caravan.config.access import AccessConfig
from caravan.config.errors import setting_paths
from caravan.config.file import load_config
from caravan.config.pools import ScalingConfig
from caravan.config.schema import Config, LogsConfig, ModelConfig, RouterConfig
from caravan.errors import UserError

MANUAL = (Path(__file__).parents[2] / "docs/config.md").read_text()
LISTS = {"models", "aliases", "extra_pools", "adapters"}


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "c.yaml").write_text(text)
        return load_config(tmp_path / "c.yaml")

    return load


def one_model(load, settings):
    return load(f"models:\n- model: a.gguf\n  {settings}").models[0]


def test_each_key_mistyped_gets_its_line_and_its_name(load):
    for *sections, key in setting_paths():
        settings = {key + key[-1]: 1}
        for section in reversed(sections):
            settings = {section: [settings] if section in LISTS else settings}
        line = len(sections) + 1
        with pytest.raises(UserError, match=rf"c\.yaml:{line}: .*; did you mean {key}\?$"):
            load(yaml.safe_dump(settings))


@pytest.mark.parametrize(
    ("settings", "home"),
    [
        ("temperature: 1", "models.sampling"),
        ("type_k: q8_0", "models.context"),
        ("draft: {model: b, type_k: q8_0}", "models.draft.context"),
        ("aliases: [{name: b, top_k: 1}]", "models.aliases.sampling"),
        ("sampling: {max_tokens: 512}", "models"),
        ("port: 1", "the top level"),
    ],
)
def test_a_misplaced_key_gets_its_nearest_home(load, settings, home):
    with pytest.raises(UserError, match=f"c.yaml:3: .* it belongs under {home}$"):
        one_model(load, settings)


def test_a_key_like_no_other_gets_no_suggestion(load):
    with pytest.raises(UserError, match=r"num_keep: unknown setting; docs/config\.md lists them$"):
        one_model(load, "sampling: {num_keep: 512}")


@pytest.mark.parametrize(
    ("written", "clean"),
    [
        ("context: {n_batch: '64', swa_full: 'true'}", "context: {n_batch: 64, swa_full: true}"),
        ("context: {flash_attn: on}", "context: {flash_attn: enabled}"),
        ("context: {flash_attn: off}", "context: {flash_attn: disabled}"),
        ("parallel: 010", "parallel: 10"),
    ],
)
def test_values_as_people_write_them(load, written, clean):
    assert one_model(load, written) == one_model(load, clean)


def test_labels_are_kept_as_written(load):
    model = one_model(load, "node_labels: {a.io/Zone-A: 1.10, model: yes, b: '!x'}")
    assert model.node_labels == {"a.io/Zone-A": "1.10", "model": "yes", "b": "!x"}
    assert one_model(load, "accelerator_type: 4090").accelerator_type == "4090"
    with pytest.raises(UserError, match=r'c\.yaml:3: .*needs quotes around "!x"'):
        one_model(load, "node_labels: {b: !x }")


def test_the_manual_gives_the_models_defaults():
    documented = {}
    for table in re.findall(r"(?m)^\| Key .*(?:\n\|.*)+", MANUAL):
        headings, _, *rows = ([c.strip() for c in row.split("|")] for row in table.splitlines())
        if "Default" in headings:
            for row in rows:
                cell = row[headings.index("Default")].strip("`")
                documented.setdefault(row[1].strip("`"), []).append(cell)
    sections = (Config, RouterConfig, AccessConfig, LogsConfig, ModelConfig, ScalingConfig)
    defaults = {name: f.default for model in sections for name, f in model.model_fields.items()}
    plain = {k: v for k, v in defaults.items() if isinstance(v, int | float | str) and v != ""}
    assert len(plain) > 10
    for name, default in plain.items():
        shown = f"{default:g}" if isinstance(default, float) else str(default).lower()
        assert shown in documented.get(name, ()), name
