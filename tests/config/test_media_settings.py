"""The settings and flags for projectors, encoders and the hosts of media."""

import shlex

import pytest

from caravan.cli import parse_arguments
from caravan.cli.flags import read_config, read_model
from caravan.cli.load import _with_absolute_paths
from caravan.config.errors import validate
from caravan.config.file import load_config
from caravan.errors import UserError


def config(line):
    return read_config(parse_arguments(["serve", *shlex.split(line)]), may_be_empty=True)


def test_flags_fill_the_settings():
    found = config(
        "m.gguf -mm p.gguf --encoder-replicas 2 --encoder-threads 3 --no-mmproj-offload"
        " --image-min-tokens -1 --image-max-tokens 512 --media-host A.com,b.com --media-host c.com"
    )
    encoder = {"replicas": 2, "threads": 3, "gpus": 0, "image_max_tokens": 512}
    model = {"model": "m.gguf", "mmproj": "p.gguf", "encoder": encoder}
    assert found == validate({"models": [model], "media_hosts": ["a.com", "b.com", "c.com"]})


def test_no_mmproj_is_for_the_model_or_else_for_all(tmp_path):
    one, every = config("m.gguf --no-mmproj"), config(f"--models-dir {tmp_path} --no-mmproj")
    assert (one.models[0].mmproj, one.mmproj_auto, every.mmproj_auto) == ("off", True, False)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--no-mmproj --mmproj p", "--no-mmproj contradicts --mmproj"),
        ("--no-mmproj --encoder-threads 1", "--encoder-threads: is of no use with mmproj off"),
        ("--task embed --mmproj p", "--mmproj: is of no use to task embed"),
        ("--rerank --image-max-tokens 9", "--image-max-tokens: is of no use to task rerank"),
        ("--image-min-tokens 9 --image-max-tokens 8", "--image-min-tokens: cannot exceed image_"),
        ("--encoder-gpus 2", "--encoder-gpus: cannot exceed 1"),
        ("--encoder-gpus 0.5 --no-mmproj-offload", "--no-mmproj-offload contradicts"),
        ("--mmproj ' '", "--mmproj: should have at least 1"),
    ],
)
def test_what_makes_no_sense_is_refused_by_its_flag(line, message):
    with pytest.raises(UserError, match=f"^{message}"):
        config(f"m.gguf {line}")


@pytest.mark.parametrize(
    ("written", "host"),
    [
        (" *.Example.COM.:08443", "*.example.com:8443"),
        ("bücher.de", "xn--bcher-kva.de"),
        ("minio", "minio"),
        ("10.0.0.5:9000", "10.0.0.5:9000"),
        ("[FD00:0::1]:80", "[fd00::1]:80"),
    ],
)
def test_a_host_has_one_spelling(written, host):
    assert validate({"models": [], "media_hosts": written}).media_hosts == [host]


def test_what_is_no_host_is_refused():
    for host in (
        *("", "*", "*.", "a.*.com", "*a.com", "https://a.com", "a.com/b", "me@a.com", "a b"),
        *("a..com", "a.com:0", "a.com:65536", "a.com:", "*.10.0.0.1", "10.1", "::1", "[a]"),
    ):
        with pytest.raises(UserError, match=r"^--media-host: .* should be like example\.com"):
            config(f"m.gguf --media-host '{host}'")


def test_a_relative_projector_is_made_absolute_but_a_word_is_not(tmp_path, monkeypatch):
    for name in ("p.gguf", "off", "auto"):
        (tmp_path / name).touch()
    path = str(tmp_path / "p.gguf")
    for written, read in ("p.gguf", path), ("off", "off"), ("false", "off"), ("Auto", "auto"):
        monkeypatch.chdir("/")
        (tmp_path / "c.yaml").write_text(f"models: [{{model: m.gguf, mmproj: {written}}}]")
        assert load_config(tmp_path / "c.yaml").models[0].mmproj == read
        monkeypatch.chdir(tmp_path)
        model = read_model(parse_arguments(["load", "m.gguf", "--mmproj", written]))
        assert _with_absolute_paths(model.model_dump())["mmproj"] == read
