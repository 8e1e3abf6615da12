"""A copy of another machine's files is whole and right, or it is not in the cache."""

import pytest

from caravan.errors import UserError
from caravan.store.cache import SourceCache
from caravan.store.copies import Contents, Copy, sha256_of
from caravan.store.inventory import list_cached
from caravan.store.resolve import resolve_model

SOURCE = "/elsewhere/m-00001-of-00002.gguf"
SHARDS = {"m-00001-of-00002.gguf": b"first" * 10, "m-00002-of-00002.gguf": b"second" * 10}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CARAVAN_CACHE", str(tmp_path / "cache"))


def write(folder, files=SHARDS):
    folder.mkdir()
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return sorted(folder.iterdir())


@pytest.fixture
def contents(tmp_path):
    return Contents.of(write(tmp_path / "theirs")[0], sha256_of)


def read(file, offset):
    yield SHARDS[file.name][offset:]


def held(path):
    return {file.name: file.read_bytes() for file in path.parent.glob("*.gguf")}


def test_a_broken_copy_goes_on_from_where_it_was(contents):
    copy, asked = Copy(SOURCE, contents, sha256_of), []

    def breaking(file, offset):
        asked.append(offset)
        yield SHARDS[file.name][offset : offset + 50]
        if offset + 50 < file.size_bytes:
            raise EOFError

    with pytest.raises(EOFError):
        copy.make(breaking)
    assert (copy.find(), list_cached()) == (None, [])
    path = copy.make(breaking)
    assert asked == [0, 0, 50]
    assert (path.name, held(path)) == (min(SHARDS), SHARDS)
    assert copy.find() == copy.make(None) == path


def test_damage_is_refused_and_forgotten(contents):
    copy = Copy(SOURCE, contents, sha256_of)
    with pytest.raises(UserError, match="arrived damaged"):
        copy.make(lambda file, _: [bytes(file.size_bytes)])
    assert copy.find() is None
    assert held(copy.make(read)) == SHARDS


def test_a_file_at_the_same_path_counts_only_with_the_same_bytes(contents, tmp_path):
    first, second = write(tmp_path / "ours")
    copy = Copy(str(first), contents, sha256_of)
    assert copy.find() == first
    second.write_bytes(second.read_bytes()[::-1])
    assert copy.find() is None


def test_a_changed_original_replaces_its_copy(contents, tmp_path):
    Copy(SOURCE, contents, sha256_of).make(read)
    changed = {name: data[::-1] for name, data in SHARDS.items()}
    copy = Copy(SOURCE, Contents.of(write(tmp_path / "new", changed)[0], sha256_of), sha256_of)
    assert copy.find() is None
    assert held(copy.make(lambda file, _: [changed[file.name]])) == changed
    assert len(list_cached()) == 1


@pytest.fixture
def from_hub(tmp_path, monkeypatch):
    with monkeypatch.context() as other_machine:
        other_machine.setenv("CARAVAN_CACHE", str(tmp_path / "their cache"))
        path = SourceCache("org/repo").publish(
            "Q8_0", write(tmp_path / "download"), converted=False
        )
        return Contents.of(path, sha256_of)


@pytest.mark.parametrize(("source", "name"), [("Org/Repo", "org/repo"), (SOURCE, "org/repo:q8_0")])
def test_a_copy_of_a_hub_model_is_that_model(from_hub, source, name):
    assert Copy(source, from_hub, sha256_of).make(read) == resolve_model(name, offline=True)
    assert Copy("/another/path.gguf", from_hub, sha256_of).find()


def test_another_version_of_a_hub_model_is_neither_used_nor_replaced(from_hub, tmp_path):
    older = {name: data[::-1] for name, data in SHARDS.items()}
    SourceCache("org/repo").publish("Q8_0", write(tmp_path / "older", older), converted=False)
    assert held(Copy(SOURCE, from_hub, sha256_of).make(read)) == SHARDS
    assert held(resolve_model("org/repo:Q8_0", offline=True)) == older
