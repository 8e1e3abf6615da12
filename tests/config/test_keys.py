import pickle
from types import SimpleNamespace

import pytest

from caravan.cli import parse_arguments, serve
from caravan.config.keys import KEYS_VARIABLE, digest, keys_in_file
from caravan.deploy.serve.application import read_arguments
from caravan.errors import UserError

CLEAN = "# the team\nsk-one\nsk-Two#2==\n"


def digests(*keys):
    return {digest(key.encode()) for key in keys}


def config(*words):
    return serve.read_config(parse_arguments(["serve", *map(str, words)]))


@pytest.fixture
def file(tmp_path):
    def write(content):
        (tmp_path / "keys").write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / "keys")

    return write


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("team", "équipe").encode("cp1252"),
        CLEAN.replace("\n", "\r\n") + "\x1a",
        CLEAN.replace("\n", " \t\xa0\n\n "),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("sk-one", '"sk-one"  # Ann').rstrip(),
    ],
)
def test_ordinary_files_read_as_the_clean_one(file, content):
    assert keys_in_file(file(content)) == digests("sk-one", "sk-Two#2==")


@pytest.mark.parametrize(
    "line",
    ["API_Key", "Keys:", "ann sk-secret", "ann,sk-secret", "MY_API_KEY=sk-secret", "sk-secreté"],
)
def test_a_line_that_is_not_one_key_is_named_but_not_quoted(file, line):
    with pytest.raises(UserError, match="keys:2: ") as raised:
        keys_in_file(file(f"sk-one\n{line}\n"))
    assert "sk-secret" not in str(raised.value)


def test_a_source_without_a_key_does_not_leave_the_server_open(file, monkeypatch):
    for words, message in [
        (["--api-key", ""], "--api-key is empty"),
        (["--api-key-file", ""], "--api-key-file: "),
        (["--api-key-file", file("# none\n")], "holds no key"),
        (["--api-key-file", "absent"], "cannot read absent"),
    ]:
        with pytest.raises(UserError, match=message):
            config("a.gguf", *words)
    monkeypatch.setenv(KEYS_VARIABLE, "")
    with pytest.raises(UserError, match=f"{KEYS_VARIABLE} is empty"):
        config("a.gguf")


def test_the_sources_add_up_and_only_digests_travel(file, monkeypatch):
    monkeypatch.setenv(KEYS_VARIABLE, "sk-a, sk-b\n")
    found = config("m", "--api-key", "sk-c,sk-d", "--api-key=sk-e", "--api-key-file", file("sk-f"))
    sent = pickle.dumps(found.model_copy())
    assert pickle.loads(sent).access.key_digests == digests(*(f"sk-{x}" for x in "abcdef"))
    assert b"sk-" not in sent


def test_build_app_reads_the_variable_and_a_file_beside_its_config(file, tmp_path, monkeypatch):
    file("sk-file")
    (tmp_path / "c.yaml").write_text("{access: {api_key_file: keys}, models: [{model: a}]}")
    assert read_arguments({"config": tmp_path / "c.yaml"}).access.key_digests == digests("sk-file")
    monkeypatch.setenv(KEYS_VARIABLE, "sk-variable")
    assert read_arguments({"model": "a"}).access.key_digests == digests("sk-variable")


def test_a_key_among_the_settings_is_sent_elsewhere():
    with pytest.raises(UserError, match=KEYS_VARIABLE) as raised:
        read_arguments({"model": "a", "api_key": "sk-secret"})
    assert "sk-secret" not in str(raised.value)


def test_an_origin_must_be_one():
    with pytest.raises(UserError, match=r"--cors-origins: 'example\.com' should be"):
        config("a", "--cors-origins", "example.com")


@pytest.mark.parametrize(
    ("words", "warns"),
    [
        ([], False),
        (["--host", "::1"], False),
        (["--host", "0.0.0.0"], True),
        (["--host", "0.0.0.0", "--api-key", "sk-secret"], False),
    ],
)
def test_a_wide_bind_without_a_key_warns(words, warns, monkeypatch, capsys):
    warnings = []
    monkeypatch.setattr(serve.logger, "warning", lambda *parts: warnings.append(parts))
    serve._announce(SimpleNamespace(config=config("a", *words), url="http://host"))
    assert bool(warnings) == warns
    assert "sk-secret" not in capsys.readouterr().out
