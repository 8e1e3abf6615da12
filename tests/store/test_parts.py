"""A machine keeps the slices that it runs, and never takes one for a model."""

import hashlib

import pytest

from caravan.config.schema import Config
from caravan.errors import UserError
from caravan.server.offers import find_offers
from caravan.store.cache import SourceCache
from caravan.store.copies import File
from caravan.store.inventory import list_cached, list_unfinished, remove_cached
from caravan.store.parts import ModelPart
from caravan.store.resolve import resolve_model

DATA = b"layers" * 10


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CARAVAN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))


def part(layers, quant="Q8_0", data=DATA):
    file = File("m.gguf", len(data), hashlib.sha256(data).hexdigest())
    return ModelPart("org/repo", None, quant, "m.gguf", layers, (file,), (len(data),))


def obtain(part, read=lambda _, start: [DATA[start:]], held=()):
    return part.obtain(read, lambda _: None, held.__contains__)


def labels():
    return [model.name.removeprefix("org/repo:") for model in list_cached()]


def test_a_slice_resumes_is_checked_and_is_copied_once():
    wanted, asked = part(range(4)), []

    def breaking(_, start):
        asked.append(start)
        yield DATA[start : start + 40]
        if not start:
            raise EOFError

    with pytest.raises(UserError, match="arrived damaged"):
        obtain(wanted, lambda file, _: [bytes(file.size_bytes)])
    with pytest.raises(EOFError):
        obtain(wanted, breaking)
    assert (wanted.find(), labels()) == (None, [])
    assert obtain(wanted, breaking).read_bytes() == DATA
    assert obtain(wanted, None) == wanted.find()
    assert (asked, list_unfinished()) == ([0, 40], [])

    changed = part(range(4), data=DATA[::-1])
    assert obtain(changed, lambda *_: [DATA[::-1]]).read_bytes() == DATA[::-1]
    assert labels() == ["SLICE-0-3-Q8_0"]


def test_a_new_slice_replaces_those_of_its_model_that_are_not_held():
    held = [obtain(part(range(2)))]
    for other in part(range(2, 4)), part(range(4), "Q4_0"), part(None):
        obtain(other, held=held)
    obtain(part(range(2, 6)), held=held)
    assert labels() == ["HEADER-Q8_0", "SLICE-0-1-Q8_0", "SLICE-0-3-Q4_0", "SLICE-2-5-Q8_0"]


def test_a_part_is_no_model_and_goes_with_its_model(tmp_path):
    (whole := tmp_path / "m.gguf").write_bytes(DATA)
    whole = SourceCache("org/repo").publish("Q8_0", [whole], converted=False)
    [file] = part(None).files
    assert ModelPart.of(str(whole), whole, range(4), [file]) == part(range(4))

    paths = [obtain(one) for one in (part(range(4)), part(None), part(range(4), "Q4_0"))]
    config = Config.model_validate({"cached_models": True})
    assert [offer.path for offer in find_offers(config).values()] == [whole]
    for path in paths:
        with pytest.raises(UserError, match="only a slice or the header"):
            resolve_model(str(path))
    assert len(remove_cached("org/repo:q8_0")) == 3
    assert labels() == ["SLICE-0-3-Q4_0"]
    remove_cached("org/repo:SLICE-0-3-Q4_0")
    assert labels() == []


def test_the_slices_of_a_file_are_removed_by_its_relative_path(tmp_path, monkeypatch):
    (model := tmp_path / "m.gguf").write_bytes(DATA)
    for layers in (range(2), range(2, 4), None):
        wanted = ModelPart.of(str(model), model, layers, list(part(None).files))
        obtain(wanted, held=[entry.path for entry in list_cached()])
    monkeypatch.chdir(tmp_path)
    assert [entry.name for entry in remove_cached("m.gguf:HEADER")] == [f"{model}:HEADER"]
    assert len(remove_cached("m.gguf")) == 2
    assert (list_cached(), model.read_bytes()) == ([], DATA)
