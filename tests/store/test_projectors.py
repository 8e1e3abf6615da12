import json

import pytest

from caravan.errors import HubOutageError, UserError
from caravan.store.copies import Contents, Copy, sha256_of
from caravan.store.inventory import list_cached, remove_cached
from caravan.store.projectors import find_projector, has_projector
from caravan.store.resolve import resolve_model
from tests.store.checkpoints import projector_files, seeing_files
from tests.support.ollama_store import add_to_store

pytestmark = pytest.mark.usefixtures("cache")


def files_of(names):
    """A name may end in `=WIDTH`."""
    files = {}
    for word in names.split():
        name, _, width = word.partition("=")
        make = projector_files if "mmproj" in name else seeing_files
        files |= make(f"{name}.gguf", int(width or 64))
    return files


def write(folder, names):
    for name, data in (files := files_of(names)).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return files


def find(source, mmproj="auto", offline=False, **options):
    """The projector's bytes."""
    model = resolve_model(str(source), offline=offline)
    path = find_projector(str(source), model, str(mmproj), offline=offline, **options)
    return path and path.read_bytes()


def as_an_earlier_release_cached(source):
    model = resolve_model(source)
    model.with_name("projector.json").unlink()
    record = json.loads(model.with_name("entry.json").read_bytes())
    assert set(record) == {"source", "label", "revision", "stamp", "converter", "files"}
    assert sorted(path.name for path in model.parent.iterdir()) == ["entry.json", model.name]


@pytest.mark.parametrize(
    ("names", "quant", "chosen"),
    [
        ("m-Q4_0 mmproj-BF16 mmproj-F16 mmproj-F32 mmproj-Q8_0", "", "mmproj-F16"),
        ("m-Q8_0 mmproj-m-Q8_0 mmproj-m-f32 mmproj-m-bf16", "", "mmproj-m-bf16"),
        ("m.Q4_0 m.mmproj-Q8_0", "", "m.mmproj-Q8_0"),
        ("Q4_0/m-Q4_0 mmproj-model-f16", "", "mmproj-model-f16"),
        ("m-Q4_0 vision/mmproj-F16", "", "vision/mmproj-F16"),
        ("m-2b-Q4_0 m-7b-Q8_0 mmproj-m-2b-F16 mmproj-m-7b-F32", ":Q8_0", "mmproj-m-7b-F32"),
        ("a/m-Q4_0 a/mmproj-F16 b/n-Q8_0 b/mmproj-F16", ":Q8_0", "b/mmproj-F16"),
        ("m-F16 m-Q4_0-imat mmproj-m-F16", ":Q4_0", "mmproj-m-F16"),
        ("m-2b-Q4_0 m-7b-Q8_0 mmproj-m-2b-F16", ":Q8_0", None),
        ("m-Q4_0", "", None),
    ],
)
def test_a_repositorys_projector_is_fetched_once(hub, names, quant, chosen):
    hub.publish("org/m", files := files_of(names))
    source, wanted = f"org/m{quant}", chosen and files[f"{chosen}.gguf"]
    assert has_projector(source) is bool(chosen)
    assert hub.transfers == []
    assert find(source) == wanted
    assert len(hub.transfers) == 1 + bool(chosen)
    hub.requests.clear()
    assert (find(source), has_projector(source), hub.requests) == (wanted, bool(chosen), [])
    assert find(resolve_model(source)) == wanted  # as `--cached-models` names it


def test_off_fetches_none_and_quantisations_share_one(hub):
    hub.publish("org/m", files_of("m-Q4_0 m-Q8_0 mmproj-F16"))
    assert (find("org/m", "off"), has_projector("org/m", "off")) == (None, False)
    assert len(hub.transfers) == 1
    assert find("org/m") == find("org/m:Q8_0") is not None
    assert len(hub.transfers) == 3


@pytest.mark.parametrize("quant", ["MMPROJ-F16", "mmproj-F16.gguf"])
def test_a_projector_is_never_the_model(hub, quant):
    hub.publish("org/m", files_of("m-F16 mmproj-F16"))
    assert find("org/m", "org/m:F16")
    assert resolve_model("org/m:F16").name == resolve_model("org/m").name == "m-F16.gguf"
    with pytest.raises(UserError, match="give this with --mmproj"):
        resolve_model(f"org/m:{quant}")


def test_a_model_of_an_earlier_release_serves_text_until_the_hub_answers(hub, caplog):
    hub.publish("org/m", files := files_of("m-Q4_0 mmproj-F16"))
    as_an_earlier_release_cached("org/m")
    hub.requests.clear()
    assert (find("org/m", offline=True), hub.requests) == (None, [])
    hub.is_down = True
    assert (find("org/m"), has_projector("org/m"), hub.waits_s) == (None, None, [])
    assert "WARNING" not in caplog.text
    with pytest.raises(HubOutageError):
        find("org/m", required=True)
    hub.is_down = False
    assert has_projector("org/m")
    assert find("org/m") == find("org/m", offline=True) == files["mmproj-F16.gguf"]


def test_the_hub_is_asked_once_about_an_earlier_text_model(hub):
    hub.publish("org/m", files_of("m-Q4_0"))
    as_an_earlier_release_cached("org/m")
    hub.requests.clear()
    assert find("org/m") is find("org/m") is None
    assert len(hub.requests) == 1


def test_a_download_that_breaks_off_costs_a_warning_and_continues(hub, caplog):
    hub.publish("org/m", files := files_of("m-Q4_0 mmproj-F16"))
    hub.bytes_left = len(files["m-Q4_0.gguf"]) + 1000
    assert find("org/m") is None
    assert "org/m takes text only" in caplog.text
    hub.bytes_left = None
    assert find("org/m") == files["mmproj-F16.gguf"]
    assert hub.transfers[-1].start == 1000


def test_a_removed_or_damaged_projector_is_fetched_again(hub, caplog):
    hub.publish("org/m", files := files_of("m-Q4_0 mmproj-F16"))
    find("org/m")
    remove_cached("org/m:mmproj-f16")
    assert find("org/m", offline=True) is None
    assert "downloads are off" in caplog.text
    assert find("org/m") == files["mmproj-F16.gguf"]
    [entry] = [entry for entry in list_cached() if entry.is_projector]
    entry.path.write_bytes(b"GGUF")
    assert find("org/m") == files["mmproj-F16.gguf"]


def test_one_that_does_not_fit_is_a_warning_unless_it_is_named(hub, caplog):
    hub.publish("org/m", files_of("m-Q4_0 mmproj-F16=32"))
    assert (find("org/m"), has_projector("org/m")) == (None, False)
    assert "32 wide" in caplog.text
    with pytest.raises(UserError, match="32 wide"):
        find("org/m", "org/m")


@pytest.mark.parametrize(
    ("source", "chosen"),
    [
        ("org/p", "mmproj-F16"),
        ("org/p:q8_0", "mmproj-Q8_0"),
        ("org/p:mmproj-Q8_0.gguf", "mmproj-Q8_0"),
        ("https://huggingface.co/org/p/blob/main/mmproj-Q8_0.gguf", "mmproj-Q8_0"),
        ("org/p:eyes.gguf", "eyes"),
    ],
)
def test_a_named_file_of_the_hub(hub, tmp_path, source, chosen):
    write(tmp_path, "m")
    hub.publish("org/p", files := files_of("mmproj-F16 mmproj-Q8_0") | projector_files("eyes.gguf"))
    model = tmp_path / "m.gguf"
    assert find(model, source) == find(model, source, offline=True) == files[f"{chosen}.gguf"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("org/p:F32", "no projector F32; it has mmproj-a-F16.gguf"),
        ("org/p", "several projectors"),
        ("org/text", "has no mmproj file"),
        ("absent.gguf", "projector not found"),
        ("m.gguf", "not an mmproj file"),
        ("cut.gguf", "truncated"),
        (" ", "does not name a projector"),
    ],
)
def test_a_bad_name_is_explained(hub, tmp_path, monkeypatch, source, cause):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, "m")
    (tmp_path / "cut.gguf").write_bytes(projector_files()["mmproj-F16.gguf"][:-100])
    hub.publish("org/p", files_of("mmproj-a-F16 mmproj-b-F16"))
    hub.publish("org/text", files_of("m"))
    with pytest.raises(UserError, match=cause):
        find("m.gguf", source)


@pytest.mark.parametrize(
    ("names", "chosen", "warning"),
    [
        ("a-Q4_0 a-Q8_0 mmproj-F32 mmproj-F16", "mmproj-F16", ""),
        ("a-Q4_0 b-Q4_0 mmproj-a-F16 mmproj-b-F16", "mmproj-a-F16", ""),
        ("a-it-Q4_0 mmproj-a-F16", "mmproj-a-F16", ""),
        ("Q4_0/a-Q4_0 mmproj-F16", "mmproj-F16", ""),
        ("a-Q4_0 draft=32 mmproj-F16", "mmproj-F16", ""),
        ("a-Q4_0 mmproj-b-F16", None, ""),
        ("other/a-Q4_0 mmproj-F16", None, ""),
        ("a-Q4_0 b-Q4_0=32 mmproj-F16=32", None, ""),
        ("a-Q4_0 b-Q4_0 mmproj-F16", None, "may be b-Q4_0.gguf's"),
        ("model mmproj-a mmproj-b", None, "both"),
        ("a-Q4_0 mmproj-a-F16=32", None, "32 wide"),
    ],
)
def test_a_file_beside_the_model_must_be_its_own(tmp_path, caplog, names, chosen, warning):
    files = write(tmp_path, names)
    model = tmp_path / next(iter(files))
    assert find(model) == (chosen and files[f"{chosen}.gguf"])
    assert has_projector(str(model)) is bool(chosen)
    assert len(caplog.records) == bool(warning)
    assert warning in caplog.text


def test_a_folder_as_the_model_or_as_the_projector(tmp_path):
    files = write(tmp_path / "m", "big/m-Q4_0 mmproj-F16 mmproj-Q8_0")
    assert find(tmp_path / "m") == files["mmproj-F16.gguf"]
    assert find(tmp_path / "m", tmp_path / "m:Q8_0") == files["mmproj-Q8_0.gguf"]
    assert has_projector(str(tmp_path / "absent.gguf")) is None


@pytest.mark.parametrize("is_ours", [False, True])
def test_hugging_faces_cache_is_read_in_place(hub, tmp_path, is_ours):
    hub.publish("org/m", files_of("m-Q4_0 mmproj-F16"))
    if is_ours:
        resolve_model("org/m")
    repository = tmp_path / "hf" / "hub" / "models--org--m"
    write(snapshot := repository / "snapshots" / ("a" * 40), "m-Q4_0 mmproj-F16")
    hub.requests.clear()
    model = resolve_model("org/m", offline=True)
    for mmproj in "auto", "org/m:F16":
        found = find_projector("org/m", model, mmproj, offline=True)
        assert str(found) == f"{snapshot}/mmproj-F16.gguf"
    assert (has_projector("org/m", offline=True), hub.requests) == (True, [])


def test_ollamas_layer(ollama):
    model, projector = files_of("m mmproj").values()
    blobs = add_to_store(ollama, "eyes/latest", model=model, projector=projector)
    add_to_store(ollama, "blind/latest", model=model)
    assert (has_projector("eyes"), has_projector("blind")) == (True, False)
    assert find_projector("eyes", blobs["model"]) == blobs["projector"]
    assert find_projector("blind", blobs["model"]) is None
    assert find_projector("blind", blobs["model"], "eyes") == blobs["projector"]


@pytest.mark.parametrize("is_local", [False, True])
def test_a_copy_on_another_machine_is_found_again(hub, tmp_path, monkeypatch, is_local):
    hub.publish("org/m", files := write(tmp_path / "m", "m-Q4_0 mmproj-F16"))
    source = str(tmp_path / "m") if is_local else "https://hf.co/org/m/blob/main/README.md"
    model = resolve_model(source)
    originals = {source: model, f"{source} (projector)": find_projector(source, model)}
    contents = {name: Contents.of(path, sha256_of) for name, path in originals.items()}
    monkeypatch.setenv("CARAVAN_CACHE", str(tmp_path / "other"))
    (tmp_path / "m").rename(tmp_path / "elsewhere")
    for name in originals:
        copy = Copy(name, contents[name], sha256_of)
        assert copy.obtain(lambda file, start: iter([files[file.name][start:]])) == copy.find()
    if not is_local:
        assert find("org/m", offline=True) == files["mmproj-F16.gguf"]
