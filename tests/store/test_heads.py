"""A model's MTP head arrives wherever the model does, and never keeps it from serving."""

import json
import shutil
from functools import cache

import pytest

from caravan.cli import main
from caravan.config.schema import ModelConfig
from caravan.deploy.serve.preflight import on_this_node
from caravan.llama.sidecars import find_head
from caravan.store.cache import SourceCache
from caravan.store.copies import Contents, Copy, sha256_of
from caravan.store.inventory import list_cached, list_unfinished, remove_cached
from caravan.store.resolve import resolve_model
from tests.support.hub import Transfer
from tests.support.tiny_models import write_tiny_model

pytestmark = pytest.mark.usefixtures("hub")

WIDTH = b"embedding_length\4\0\0\0"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    path = tmp_path_factory.mktemp("tiny") / "m.gguf"
    return cache(lambda kind, seed=0: write_tiny_model(path, kind, seed=seed).read_bytes())


@pytest.fixture
def pair(tiny):
    return {"qwen-Q4_0.gguf": tiny("qwen35"), "mtp-qwen-Q8_0.gguf": tiny("qwen35-head")}


def write(folder, files):
    """Returns the first."""
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder / next(iter(files))


@pytest.mark.parametrize(
    ("model", "heads", "chosen"),
    [
        ("m-Q4_0", "mtp-m-F16 mtp-m-Q8_0 mtp-m-Q4_0", "mtp-m-Q4_0"),
        ("m-UD-Q4_K_XL", "mtp-m-F16 mtp-m-Q8_0 mtp-m-Q4_0", "mtp-m-Q8_0"),
        ("m.i1-Q6_K", "mtp-m-BF16 mtp-m-Q5_K_M mtp-m-Q2_K", "mtp-m-Q5_K_M"),
        ("Qwen3.5-27B-Q4_0", "MTP/qwen3.5-27b-BF16-MTP", "MTP/qwen3.5-27b-BF16-MTP"),
        ("Qwen3.5-35B-A3B-Q4_0", "mtp-Qwen3.5-BF16", "mtp-Qwen3.5-BF16"),
        ("Qwen3.5-27B-Q4_0", "mtp-Qwen3.6-27B-Q4_0 mtp-Qwen3.5-9B-Q4_0", None),
        ("Q4_0/m-Q4_0", "MTP/mtp-m", "MTP/mtp-m"),
        ("other/m-Q4_0", "mtp-m-Q4_0", None),
        ("m", "mtp-m-coder eagle3-m mtp-m-00001-of-00002", None),
    ],
)
def test_a_local_head_is_chosen_by_its_name(tiny, tmp_path, model, heads, chosen):
    files = {f"{head}.gguf": tiny("qwen35-head") for head in heads.split()}
    write(tmp_path / "models", {f"{model}.gguf": tiny("qwen35")} | files)
    found = find_head(resolve_model(str(tmp_path / "models")))
    assert found == (chosen and tmp_path / "models" / f"{chosen}.gguf")


@pytest.mark.parametrize(
    ("model", "head", "change", "reason"),
    [
        ("qwen35", "gemma4-head", bytes, "architecture is gemma4-assistant, not qwen35"),
        ("gemma4", "gemma4", bytes, "architecture is gemma4, not gemma4-assistant"),
        ("qwen35", "qwen35-mtp", bytes, "not an MTP head"),
        ("qwen35", "qwen35-head", lambda b: b.replace(WIDTH + b"@", WIDTH + b"A"), "65, not 64"),
        ("gemma4", "gemma4-head", lambda b: b.replace(b"out\4\0\0\0@", b"out\4\0\0\0A"), "65, not"),
        ("qwen35", "qwen35-head", lambda b: b.replace(b"endoftext", b"startover"), "vocabulary"),
        ("qwen35", "qwen35-head", lambda b: b[: len(b) // 2], "truncated"),
        ("qwen35", "qwen35-head", lambda _: b"<html>", "not a GGUF"),
    ],
)
def test_a_local_head_that_does_not_fit_is_a_warning(
    tiny, tmp_path, caplog, model, head, change, reason
):
    path = write(tmp_path, {"m.gguf": tiny(model), "mtp-m-Q8_0.gguf": change(tiny(head))})
    assert on_this_node(ModelConfig(model=str(path)), offline=True).model == str(path)
    assert find_head(path) is None
    assert reason in caplog.text
    next_best = write(tmp_path, {"mtp-m-F16.gguf": tiny(f"{model}-head")})
    assert find_head(path) == next_best


@pytest.mark.parametrize("kind", ["qwen35", "gemma4"])
@pytest.mark.parametrize("name", ["mtp-qwen-Q8_0.gguf", "MTP/qwen-Q4_0.gguf", "MTP/head.gguf"])
def test_a_head_is_downloaded_counted_and_removed_with_its_model(hub, cache, tiny, kind, name):
    files = {"qwen-Q4_0.gguf": tiny(kind), name: tiny(f"{kind}-head")}
    others = {"other-F16.gguf": b"", "mtp-other-Q4_0.gguf": tiny(f"{kind}-head", 1)}
    hub.publish("org/m", files | others)
    path = resolve_model("org/m")
    assert [path.read_bytes(), find_head(path).read_bytes()] == list(files.values())
    assert hub.transfers == [Transfer(name, 0) for name in files]
    hub.requests.clear()
    assert (resolve_model("org/m", resume=True), hub.requests) == (path, [])
    assert [(m.path, m.size_bytes) for m in list_cached()] == [
        (path, sum(map(len, files.values())))
    ]
    assert list_unfinished() == []
    remove_cached("org/m")
    assert not list(cache.rglob("*.gguf"))


def test_a_split_model_gets_its_head(hub, tiny, tmp_path):
    write(tmp_path / "repo", {"mtp-m.gguf": tiny("qwen35-head")})
    write_tiny_model(tmp_path / "repo" / "m-Q4_0.gguf", "qwen35", shard_tensors=10)
    hub.publish("org/m", tmp_path / "repo")
    assert find_head(resolve_model("org/m")).read_bytes() == tiny("qwen35-head")


@pytest.mark.parametrize(("kind", "warns"), [("qwen35-mtp", False), ("gemma4", True)])
def test_no_head_is_fetched_for_a_model_with_no_use_for_it(hub, tiny, pair, caplog, kind, warns):
    hub.publish("org/m", pair | {"qwen-Q4_0.gguf": tiny(kind)})
    assert find_head(resolve_model("org/m")) is None
    assert (hub.transfers, list_unfinished()) == ([Transfer("qwen-Q4_0.gguf", 0)], [])
    assert ("left out" in caplog.text) == warns


def test_a_downloaded_head_that_does_not_fit_is_not_kept(hub, cache, pair, caplog):
    pair["mtp-qwen-Q8_0.gguf"] = pair["mtp-qwen-Q8_0.gguf"].replace(b"endoftext", b"startover")
    hub.publish("org/m", pair)
    assert [resolve_model("org/m")] == list(cache.rglob("*.gguf"))
    assert "another vocabulary" in caplog.text


def test_only_pull_continues_a_head_that_broke_off(hub, pair, caplog, capsys):
    hub.publish("org/m", pair)
    hub.bytes_left = len(pair["qwen-Q4_0.gguf"]) + 1000
    path = resolve_model("org/m")
    assert find_head(path) is None
    assert "no MTP head" in caplog.text
    hub.bytes_left, hub.is_down, hub.requests, hub.transfers = None, True, [], []
    assert (resolve_model("org/m"), hub.requests) == (path, [])
    assert resolve_model("org/m", resume=True) == path
    hub.is_down = False
    main(["pull", "org/m", "--json"])
    assert json.loads(capsys.readouterr().out)[0]["size_bytes"] == sum(map(len, pair.values()))
    assert (hub.transfers, list_unfinished()) == ([Transfer("mtp-qwen-Q8_0.gguf", 1000)], [])


def test_an_entry_without_a_head_is_whole(hub, pair):
    hub.publish("org/m", pair)
    path = resolve_model("org/m")
    find_head(path).unlink()
    hub.requests.clear()
    assert (resolve_model("org/m", resume=True), hub.requests) == (path, [])
    assert list_cached()[0].size_bytes == path.stat().st_size


def copy_of(model, asked, source="/elsewhere/m.gguf"):
    """Notes the files that were asked for."""
    data = {sha256_of(file): file.read_bytes() for file in model.parent.rglob("*.gguf")}

    def read(file, offset):
        asked.append(file.name)
        yield data[file.sha256][offset:]

    return Copy(source, Contents.of(model, sha256_of), sha256_of).obtain(read)


def test_a_copy_follows_its_originals_head(tiny, tmp_path):
    model, asked = write(tmp_path / "theirs", {"m.gguf": tiny("qwen35")}), []
    for seed in (0, 0, 1):
        head = write(model.parent, {"MTP/m-F16.gguf": tiny("qwen35-head", seed)})
        assert find_head(copy_of(model, asked)).read_bytes() == head.read_bytes()
    head.unlink()
    assert find_head(copy_of(model, asked)) is None
    assert (asked, list_unfinished()) == (["m.gguf", "m-F16.gguf", "m-F16.gguf"], [])


def test_a_head_that_fails_to_copy_comes_the_next_time(pair, tmp_path, caplog):
    model, asked = write(tmp_path / "theirs", pair), []

    def breaking(file, offset):
        if file.name != model.name:
            raise EOFError
        yield pair[file.name][offset:]

    path = Copy("/elsewhere/m.gguf", Contents.of(model, sha256_of), sha256_of).obtain(breaking)
    assert (path.read_bytes(), find_head(path)) == (model.read_bytes(), None)
    assert "without its MTP head" in caplog.text
    assert (copy_of(model, asked), asked) == (path, ["mtp-qwen-Q8_0.gguf"])
    assert find_head(path)


def test_a_hub_entry_gains_the_head_alone(hub, pair, tmp_path, monkeypatch):
    hub.publish("org/m", pair)
    theirs = resolve_model("org/m")
    contents = Contents.of(theirs, sha256_of)
    monkeypatch.setenv("CARAVAN_CACHE", str(tmp_path / "ours"))
    ours = SourceCache("org/m").publish("Q4_0", [write(tmp_path / "old", pair)], converted=False)
    head = find_head(theirs).read_bytes()
    assert Copy("org/m", contents, sha256_of).obtain(lambda *_: [head]) == ours
    assert find_head(ours).read_bytes() == head


def test_nothing_is_written_beside_a_users_own_file(pair, tmp_path, caplog):
    theirs = write(tmp_path / "theirs", pair)
    (tmp_path / "ours").mkdir()
    ours = shutil.copy(theirs, tmp_path / "ours")
    assert str(copy_of(theirs, [], ours)) == ours
    assert [file.name for file in (tmp_path / "ours").iterdir()] == [theirs.name]
    assert "without its MTP head" in caplog.text
