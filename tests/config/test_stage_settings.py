"""The settings and flags for stages and for the prefill role."""

import re

import pytest

from caravan.cli import parse_arguments
from caravan.cli.flags import read_config, read_model
from caravan.config.errors import validate
from caravan.errors import UserError


def test_the_prefill_flag_adds_a_pool_like_the_models_own():
    line = "load m.gguf --stages 2 --prefill-replicas 3 --replicas 2 -t 4 -c 512 -ctk q8_0"
    sent = read_model(parse_arguments(line.split())).model_dump(mode="json", exclude_unset=True)
    own, prefill = validate({"models": [sent]}).models[0].target_pools()
    assert [(p.prefills_only, p.replicas) for p in (own, prefill)] == [(False, 2), (True, 3)]
    assert (prefill.stages, prefill.threads, prefill.ctx_size) == (2, 4, 512)
    assert prefill.context == own.context == {"type_k": "q8_0"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--stages 0", "--stages: should be greater"),
        ("--stages 2 --task embed", "--stages: is of no use to task embed"),
        ("--stages 2 --lora a.gguf", "--stages: does not go with adapters"),
        ("--stages 2 -ngl 10", "--stages: does not go with n_gpu_layers"),
        ("--prefill-replicas x", "--prefill-replicas: should be"),
        ("--prefill-replicas 1 -t x", "--threads: should be"),
        ("--prefill-replicas 1 --task rerank", "--prefill-replicas: is of no use"),
    ],
)
def test_a_refusal_names_the_flag(flags, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read_config(parse_arguments(["serve", "m.gguf", *flags.split()]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"draft": {"model": "d.gguf", "stages": 2}}, "draft.stages: is for targets"),
        ({"role": "prefill"}, "belongs under models.extra_pools"),
        ({"extra_pools": [{"stages": 2, "n_cpu_moe": 3}]}, "[0].stages: does not go with n_cpu"),
        ({"extra_pools": [{"role": "prefill", "stages": 2}]}, "[0].role: prefill needs the"),
        ({"extra_pools": [{"role": "prefill", "context": {"type_k": "q8_0"}}]}, "type_k"),
    ],
)
def test_a_refusal_names_the_key(settings, message):
    with pytest.raises(UserError, match=re.escape(message)):
        validate({"models": [{"model": "m.gguf", **settings}]})
