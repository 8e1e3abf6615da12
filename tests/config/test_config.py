import re
from dataclasses import fields
from pathlib import Path

import pytest

from caravan.cli import flags
from caravan.config.access import AccessConfig
from caravan.config.errors import setting_paths, validate
from caravan.config.file import load_config
from caravan.config.pools import DraftConfig, EncoderConfig, ExtraPoolConfig, ScalingConfig
from caravan.config.sampling import SamplingDefaults
from caravan.config.schema import (
    AdapterConfig,
    AliasConfig,
    Config,
    DiskCacheConfig,
    LogsConfig,
    ModelConfig,
    RouterConfig,
)
from caravan.errors import UserError
from caravan.llama.options import ContextOptions

MANUAL = (Path(__file__).parents[2] / "docs/config.md").read_text()
CLEAN = """\
port: 8080
router:
  policy: round-robin
models:
  - model: a.gguf
    speculation: off
    ctx_size: 512
    context:
      type_k: q8_0
"""


@pytest.fixture
def load(tmp_path):
    def load(content):
        file = tmp_path / "c.yaml"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(file)

    return load


def one_model(**settings):
    return validate({"models": [{"model": "a.gguf", **settings}]}).models[0]


def test_a_file_is_read(load):
    config = load(CLEAN)
    [model] = config.models
    assert (config.port, config.router.policy) == (8080, "round-robin")
    assert (model.name, model.speculation, model.ctx_size) == ("a", "off", 512)
    assert model.context == {"type_k": "q8_0"}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace(" ", "\xa0"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", " \t\n\n"),
        "---\n" + CLEAN.rstrip(),
        CLEAN.replace("ctx_size", "Ctx-Size").replace("q8_0", "Q8_0").replace("round", "Round"),
        CLEAN.replace("8080", '"8080"'),
        CLEAN + "    draft:\n    aliases:\n",
        CLEAN.replace("ctx_size: 512", "<<: {ctx_size: 512, speculation: 3}"),
    ],
)
def test_ordinary_files_read_as_the_clean_one(load, content):
    assert load(content).model_dump() == load(CLEAN).model_dump()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ctx_size", "ctx_sise", "7: models[0].ctx_sise: unknown setting; did you mean ctx_size?"),
        ("- model:", "- modl:", "5: models[0].modl: unknown setting; did you mean model?"),
        ("policy", "polcy", "3: router.polcy: unknown setting; did you mean policy?"),
        ("port", "replicas", "1: replicas: unknown setting; it belongs under models"),
        ("type_k", "typek", "9: models[0].context.typek: unknown option 'typek'; did you mean"),
        ("q8_0", "q9", "9: models[0].context.type_k: should be one of f16"),
        ("512", "yes", "7: models[0].ctx_size: should be a number, not True"),
        ("512", "0", "7: models[0].ctx_size: should be greater than or equal to 1, not 0"),
        ("off", "-2", "6: models[0].speculation: should be auto, off or a number"),
        ("speculation: off", "ctx_size: 9", "7: models[0].ctx_size: is given twice"),
        ("  policy", "\tpolicy", "3: YAML is indented with spaces, not tabs"),
        ("8080", "&a [*a]", "1: port[0][0][0]: is too large, or contains itself"),
        ("8080", "!!python/name:os.getcwd ''", "1: could not determine a constructor"),
        (CLEAN, "", "1: models: is required"),
        (CLEAN, "- a", "1: the config: should hold `key: value` settings, not a list"),
    ],
)
def test_a_mistake_is_reported_with_its_line(load, old, new, message):
    with pytest.raises(UserError) as raised:
        load(CLEAN.replace(old, new))
    assert f"c.yaml:{message}" in str(raised.value)
    assert "\n" not in str(raised.value)


def test_text_is_kept_as_written(load):
    [model] = load(
        "models: [{model: o/r, name: 1.10, revision: 0123, aliases: [no],"
        " chat_template_kwargs: {Name: 1, name: null}}]"
    ).models
    assert (model.name, model.revision, model.aliases[0].name) == ("1.10", "0123", "no")
    assert model.chat_template_kwargs == {"Name": 1, "name": None}


def test_relative_paths_start_at_the_file(load, tmp_path):
    (tmp_path / "weights").mkdir()
    [model] = load("models: [{model: 'weights:Q4_0', draft: {model: org/repo}}]").models
    assert (model.model, model.draft.model) == (f"{tmp_path}/weights:Q4_0", "org/repo")


@pytest.mark.parametrize(
    ("source", "name"),
    [("m/x-00001-of-00003.gguf", "x"), ("/m/folder/", "folder"), ("org/r:Q4_0", "org/r:Q4_0")],
)
def test_the_name_comes_from_the_source(source, name):
    assert one_model(model=source).name == name


def test_context_options_that_caravan_derives_become_its_settings():
    context = {"n_ctx": 512, "n_seq_max": 4, "n_threads": 3, "embeddings": True, "n_ubatch": 64}
    model = one_model(context=context, kv_cells=512)
    assert (model.kv_cells, model.parallel, model.threads, model.task) == (512, 4, 3, "embed")
    assert model.context == {"n_ubatch": 64}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_cells": 256, "context": {"n_ctx": 512}}, "n_ctx: is 512, but kv_cells is 256"),
        ({"task": "generate", "context": {"embeddings": True}}, "contradicts task generate"),
        ({"context": {"type_v": "q8_0", "flash_attn": "disabled"}}, "needs flash_attn"),
        ({"ctx_size": 512, "kv_cells": 256}, "ctx_size: cannot exceed kv_cells"),
        ({"gpus": 0, "n_gpu_layers": 9}, "n_gpu_layers: needs a GPU"),
        ({"context": {"kv_unified": False}}, "kv_unified: cannot be off"),
        ({"replicas": {"min": 3, "max": 2}}, r"replicas\.min: cannot exceed max"),
        ({"replicas": {"min": 0}}, r"replicas\.max: is required"),
        ({"replicas": {"mx": 2}}, r"replicas\.mx: unknown setting; did you mean max"),
        ({"replicas": 0}, "replicas: should be greater than or equal to 1"),
        ({"node_labels": {"a b": "c"}}, "node_labels.a b: is not a label's name"),
        ({"node_labels": {"a": "in(b"}}, "node_labels.a: should be a word"),
        ({"accelerator_type": "T4", "gpus": 0}, "accelerator_type: needs a GPU"),
        ({"gpus": 1, "tensor_split": [1, 1]}, "tensor_split: has more shares than gpus"),
        ({"extra_pools": [{"ctx_size": 9, "kv_cells": 8}]}, r"\[0\].ctx_size: cannot exceed"),
        (
            {
                "context": {"type_v": "q8_0"},
                "extra_pools": [{"context": {"flash_attn": "disabled"}}],
            },
            r"extra_pools\[0\].context: .*needs flash_attn",
        ),
        ({"gpus": 1.5}, "gpus: should be a whole number"),
        ({"tensor_split": [0, 0]}, "tensor_split: should be a list of shares"),
        ({"task": "embed", "draft": {"model": "b.gguf"}}, "draft: is of no use"),
        ({"task": "embed", "speculation": 3}, "speculation: is of no use to task embed"),
        ({"task": "embed", "inter_token_ms": 50}, "inter_token_ms: is of no use"),
        ({"task": "rerank", "sampling": {"temperature": 0}}, "sampling: is of no use"),
        (
            {"task": "embed", "aliases": ["b", {"name": "c", "chat_template": "t"}]},
            r"aliases\[1\].chat_template: is of no use",
        ),
        ({"draft": {"model": "b.gguf"}, "drafter": "a:b"}, "drafter: takes the place of draft"),
        ({"n_gpu_layers": 0, "tensor_split": [1]}, "tensor_split: has more shares than gpus"),
        ({"split_mode": "none", "tensor_split": [1, 1]}, "tensor_split: contradicts split_mode"),
        ({"split_mode": "row"}, "split_mode: row needs gpus to be 2 or more"),
        ({"drafter": "mine.py"}, "drafter: should be written module:name"),
        ({"aliases": ["a"]}, "uses the name 'a' a second time"),
        ({"aliases": ["b", {"name": "b"}]}, "uses the name 'b' a second time"),
        ({"aliases": [{"name": "b", "samplng": {}}]}, "did you mean sampling"),
    ],
)
def test_settings_that_cannot_hold_are_refused_by_name(settings, message):
    with pytest.raises(UserError, match=message):
        one_model(**settings)


def test_an_extra_pool_keeps_the_models_context_but_not_its_device():
    extra_pools = [{"kv_cells": 512, "context": {"n_ubatch": 64}}, {"ctx_size": 4096}]
    model = one_model(gpus=2, ctx_size=1024, context={"type_k": "q8_0"}, extra_pools=extra_pools)
    own, small, long = model.target_pools()
    assert [(p.gpus, p.ctx_size) for p in (own, small, long)] == [
        (2, 1024),
        (None, 512),
        (None, 4096),
    ]
    assert small.context == {"type_k": "q8_0", "n_ubatch": 64}


def test_other_pools_take_the_models_kernels_unless_they_choose():
    extra_pools = [{}, {"kernels": "auto"}]
    model = one_model(kernels="Stock", draft={"model": "b.gguf"}, extra_pools=extra_pools)
    pools = [*model.target_pools(), model.draft]
    assert [pool.kernels for pool in pools] == ["stock", "stock", "auto", "stock"]


def test_the_manual_names_exactly_the_keys():
    documented = {
        section.partition("\n")[0]: keys
        for section in MANUAL.split("\n## ")
        if (keys := set(re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE)))
    }
    assert documented == {
        "The cluster": set(Config.model_fields),
        "The router": set(RouterConfig.model_fields),
        "Access": set(AccessConfig.model_fields),
        "Logs": set(LogsConfig.model_fields),
        "A range of replicas": set(ScalingConfig.model_fields),
        "A pool": set(DraftConfig.model_fields),
        "A model": set(ModelConfig.model_fields) - set(DraftConfig.model_fields),
        "An extra pool": set(ExtraPoolConfig.model_fields) - set(DraftConfig.model_fields),
        "The encoder pool": set(EncoderConfig.model_fields),
        "An alias": set(AliasConfig.model_fields),
        "An adapter": set(AdapterConfig.model_fields),
        "The disk tier": set(DiskCacheConfig.model_fields),
        "Sampling defaults": set(SamplingDefaults.model_fields),
        "Context options": {option.name for option in fields(ContextOptions)},
    }
    assert {path[-1] for path in setting_paths()} <= set().union(*documented.values())


def test_the_manual_names_every_flag():
    names = {
        f for row in (flags.MODEL_FLAGS | flags.CLUSTER_FLAGS).values() for f in row[0].split()
    }
    names |= {"--offline", "--api-key", "--admin-key", "--lora", "--cached-models", "--no-mmproj"}
    assert set(re.findall(r"`(--?[a-z-]+)`", MANUAL)) == names


def test_the_manuals_example_loads(load):
    example = re.search(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)[1]
    assert [model.name for model in load(example).models] == ["chat", "embedder"]
