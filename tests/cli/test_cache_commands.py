import asyncio
import json
from pathlib import Path

from caravan.config.access import AccessConfig
from caravan.config.schema import Config
from caravan.deploy.in_use import mark_in_use
from caravan.server.catalog import Catalog
from caravan.store.cache import SourceCache
from tests.store.checkpoints import gguf_files, projector_files, seeing_files
from tests.store.conftest import cache, checkpoint, hub, ollama  # noqa: F401
from tests.support.ollama_store import add_to_store

# ruff: noqa: F811 (fixtures)


def names(caravan):
    return [model["name"] for model in json.loads(caravan("models", "--json").out)]


def test_pull_list_and_remove(caravan, hub):
    files = gguf_files("m-Q8_0.gguf") | gguf_files("m-Q4_0.gguf")
    hub.publish("org/m", files)
    assert caravan("models").out.startswith("0 models")
    assert Path(caravan("pull", "org/m:q8_0").out.strip()).read_bytes() == files["m-Q8_0.gguf"]
    pulled = json.loads(caravan("pull", "org/m:Q8_0", "org/m", "--json").out)
    assert [model["size_bytes"] for model in pulled] == [len(data) for data in files.values()]
    assert len(hub.transfers) == 2
    assert names(caravan) == ["org/m:Q4_0", "org/m:Q8_0"]
    assert "\norg/m:Q8_0 " in caravan("models", "list").out

    ended = caravan("models", "remove", "org/m:Q4_0", "org/n:Q8_0")
    assert (ended.status, ended.out) == (1, "Removed org/m:Q4_0 (0 MB)\n")
    assert ended.err.endswith("did you mean org/m:Q8_0?\n")
    assert caravan("models", "remove").status == 1
    assert names(caravan) == ["org/m:Q8_0"]


def test_cached_models_are_offered_but_not_adapters_or_copies(caravan, hub, tmp_path):
    hub.publish("org/m", gguf_files("m-Q8_0.gguf"))
    model = Path(caravan("pull", "org/m:Q8_0").out.strip())
    for label in "LORA-GGUF", "COPY":
        (file := tmp_path / "other.gguf").write_bytes(model.read_bytes())
        with (entries := SourceCache(f"org/{label.lower()}")).locked():
            entries.publish(label, [file], converted=False)
    assert len(names(caravan)) == 3
    catalog = Catalog([], AccessConfig(), Config(cached_models=True))
    assert [offer.path for offer in asyncio.run(catalog.offered()).values()] == [model]


def test_a_projector_is_pulled_listed_and_removed_with_its_last_model(caravan, hub):
    files = seeing_files("m-Q8_0.gguf") | seeing_files("m-Q4_0.gguf") | projector_files()
    hub.publish("org/m", files)
    caravan("pull", "org/m:Q4_0", "--no-mmproj")
    assert names(caravan) == ["org/m:Q4_0"]
    [pulled] = json.loads(caravan("pull", "org/m:Q8_0", "--json").out)
    assert Path(pulled["mmproj"]).read_bytes() == files["mmproj-F16.gguf"]
    assert pulled["size_bytes"] == len(files["m-Q8_0.gguf"] + files["mmproj-F16.gguf"])
    assert "2 models and 1 projector" in caravan("models").out
    catalog = Catalog([], AccessConfig(), Config(cached_models=True))
    offered = {offer.path.name for offer in asyncio.run(catalog.offered()).values()}
    assert offered == {"m-Q4_0.gguf", "m-Q8_0.gguf"}

    caravan("models", "remove", "org/m:Q8_0")
    assert names(caravan) == ["org/m:MMPROJ-F16", "org/m:Q4_0"]
    assert "Removed org/m:MMPROJ-F16" in caravan("models", "remove", "org/m:Q4_0").out
    assert names(caravan) == []
    caravan("pull", "org/m:Q8_0", "org/m:Q4_0")
    assert caravan("models", "remove", "org/m").out.count("Removed") == 3


def test_a_pull_fails_for_a_lost_projector_but_not_for_an_unfit_one(caravan, hub, caplog):
    hub.publish("org/m", seeing_files() | projector_files(width=32))
    hub.bytes_left = len(seeing_files()["m.gguf"]) + 100
    assert caravan("pull", "org/m").status == 1
    hub.bytes_left = None
    assert caravan("pull", "org/m").status == 0
    assert "takes text only" in caplog.text
    assert caravan("pull", "org/m", "--mmproj", "org/m").status == 1


def test_an_unfinished_download_is_listed_and_removed(caravan, hub):
    hub.publish("org/m", gguf_files(), branch="old")
    hub.bytes_left = 1000
    assert caravan("pull", "org/m", "--revision", "old").status == 1
    assert "Unfinished: 0 MB of org/m" in caravan("models").out
    assert caravan("models", "remove", "org/m").status == 0
    assert "Unfinished" not in caravan("models").out


def test_a_folder_is_removed_by_the_name_it_was_pulled_by(caravan, checkpoint, monkeypatch):
    monkeypatch.chdir(checkpoint.parent)
    own_files = sorted(checkpoint.iterdir())
    assert caravan("pull", "tiny/:F16").status == 0
    assert names(caravan) == [f"{checkpoint}:F16"]
    assert caravan("models", "remove", "tiny/:F16").status == 0
    assert names(caravan) == []
    assert sorted(checkpoint.iterdir()) == own_files


def test_removing_a_model_that_is_being_served_warns(caravan, hub):
    hub.publish("org/m", gguf_files("m-Q8_0.gguf") | gguf_files("m-Q4_0.gguf"))
    served, _ = (Path(caravan("pull", f"org/m:{q}").out.strip()) for q in ("Q8_0", "Q4_0"))
    with mark_in_use(served):
        warnings = caravan("models", "remove", "org/m").err.splitlines()
    assert [line.split()[1] for line in warnings] == ["org/m:Q8_0"]


def test_a_damaged_model_is_marked_until_it_is_pulled_again(caravan, hub):
    hub.publish("org/m", gguf_files("m-Q8_0.gguf"))
    path = Path(caravan("pull", "org/m").out.strip())
    for harm, size_bytes in ((lambda: path.write_bytes(b"GGUF"), 4), (path.unlink, 0)):
        harm()
        [listed] = json.loads(caravan("models", "--json").out)
        assert (listed["damaged"], listed["size_bytes"]) == (True, size_bytes)
        assert "org/m:Q8_0  0 MB (damaged)" in caravan("models").out
        assert caravan("pull", "org/m").status == 0
        assert "(damaged)" not in caravan("models").out
    assert caravan("models", "remove", "hf.co/org/m:q8_0").out == "Removed org/m:Q8_0 (0 MB)\n"


def test_ollamas_models_are_listed_and_never_removed(caravan, ollama):
    blob = add_to_store(ollama, "smol/135m", model=b"weights")["model"]
    add_to_store(ollama, "hf.co/org/m/Q8_0", model=b"other", system="gone")["system"].unlink()
    add_to_store(ollama, "big/cloud")
    listed = json.loads(caravan("models", "--json").out)
    assert [(m["name"], m["size_bytes"], m["damaged"], m["store"]) for m in listed] == [
        ("hf.co/org/m:Q8_0", 5, True, "ollama"),
        ("smol:135m", 7, False, "ollama"),
    ]
    assert "\nsmol:135m " in caravan("models").out
    ended = caravan("models", "remove", "smol:135m")
    assert (ended.status, "`ollama rm smol:135m`" in ended.err, blob.exists()) == (1, True, True)
