import os
import socket

import pytest
from huggingface_hub import hf_hub_download

from caravan.errors import UserError
from caravan.store.adapters import layout_of, resolve_adapter
from caravan.store.resolve import resolve_model
from tests.store.checkpoints import edit_json, gguf_files, write_decoder, write_gguf
from tests.store.test_peft import write_peft
from tests.support.hub import Transfer

pytestmark = pytest.mark.usefixtures("hub")


def publish(hub, *names):
    files = {name: data for each in names for name, data in gguf_files(each).items()}
    hub.publish("org/m", files)
    return files


@pytest.mark.parametrize(
    ("names", "suffix", "chosen"),
    [
        ("m-Q8_0 m-Q4_K_M m-Q4_0 m-f16", "", "m-Q4_K_M"),
        ("m-Q8_0 m-Q4_0 m-Q5_K_M", "", "m-Q4_0"),
        ("m-Q8_0 m-Q2_K m-Q5_0 m-Q5_K_M", "", "m-Q5_K_M"),
        ("m-f32 m-q8_0 mmproj-m-Q4_K_M", "", "m-q8_0"),
        ("model", "", "model"),
        ("m.q8_0 m.Q4_K_M", ":Q8_0", "m.q8_0"),
        ("m-Q6_K_L m-Q6_K", ":q6_k", "m-Q6_K"),
        ("m-BF16 mmproj-F16 long-name-fp16", ":F16", "long-name-fp16"),
        ("m-IQ4_XS m-UD-Q4_K_XL", ":Q4_K_XL", "m-UD-Q4_K_XL"),
        ("m-Q4_0_4_4 m-Q4_0", ":Q4_0", "m-Q4_0"),
        ("m-Q8_0 m-other-Q8_0", ":m-other-Q8_0.gguf", "m-other-Q8_0"),
        ("m-Q8_0 m-Q4_0", ":m-q8_0.gguf", "m-Q8_0"),
        ("m-MXFP4_MOE m-Q8_0", ":MXFP4", "m-MXFP4_MOE"),
        ("m-q4 m-fp16", ":q4", "m-q4"),
        ("m-q4 m-fp16", "", "m-q4"),
        ("m-MXFP4 eagle3-m-Q4_K_M dflash-m-Q4_0 mtp-m-Q4_0 MTP/m-Q4_0", "", "m-MXFP4"),
    ],
)
def test_only_the_chosen_file_is_downloaded_and_only_once(hub, names, suffix, chosen):
    files = publish(hub, *(f"{name}.gguf" for name in names.split()))
    path = resolve_model(f"org/m{suffix}")
    assert path.read_bytes() == files[f"{chosen}.gguf"]
    assert hub.transfers == [Transfer(f"{chosen}.gguf", 0)]
    hub.requests.clear()
    assert resolve_model(f"ORG/M{suffix.lower()}") == path
    assert hub.requests == []


def test_absent_quantisation_names_those_there_are(hub):
    publish(hub, "m-Q8_0.gguf", "m-Q4_0.gguf", "mmproj-F16.gguf")
    with pytest.raises(UserError, match=r"org/m has no F16; it has Q4_0, Q8_0$"):
        resolve_model("org/m:F16")


def test_a_sidecar_is_not_taken_for_the_model(hub):
    publish(hub, "gpt-oss-20b-MXFP4.gguf", "eagle3-gpt-oss-20b-Q8_0.gguf")
    with pytest.raises(UserError, match=r"org/m has no Q8_0; it has MXFP4$"):
        resolve_model("org/m:Q8_0")


def test_a_sidecar_with_a_plain_name_is_known_by_its_architecture(hub, tmp_path):
    head, model = gguf_files("head-Q4_K_M.gguf", architecture="eagle3"), gguf_files("m-Q8_0.gguf")
    hub.publish("org/m", head | model)
    assert resolve_model("org/m").read_bytes() == model["m-Q8_0.gguf"]
    assert hub.transfers == [Transfer("m-Q8_0.gguf", 0)]
    hub.publish("org/heads", head)
    with pytest.raises(UserError, match="only projectors or draft heads"):
        resolve_model("org/heads")
    [path] = write_gguf(tmp_path, "head.gguf", architecture="eagle3")
    with pytest.raises(UserError, match="draft head"):
        resolve_model(str(path))


@pytest.mark.parametrize("bytes_per_response", [None, 700])
def test_a_model_in_pieces_is_joined(hub, bytes_per_response):
    [whole] = gguf_files("m-Q4_K_M.gguf").values()
    pieces = {"m-Q4_K_M.gguf.part1of2": whole[:3000], "m-Q4_K_M.gguf.part2of2": whole[3000:]}
    hub.publish("org/m", pieces | gguf_files("m-IQ1_S.gguf"))
    hub.bytes_per_response = bytes_per_response
    path = resolve_model("org/m")
    assert (path.name, path.read_bytes()) == ("m-Q4_K_M.gguf", whole)
    assert resolve_model("org/m:q4_k_m", offline=True) == path


def test_split_model_in_a_subfolder(hub):
    files = gguf_files("Q8_0/m-Q8_0.gguf", shards=3)
    hub.publish("org/m", files | gguf_files("m-Q4_0.gguf"))
    path = resolve_model("org/m:q8_0")
    assert path.name == "m-Q8_0-00001-of-00003.gguf"
    assert {f"Q8_0/{p.name}": p.read_bytes() for p in path.parent.glob("*.gguf")} == files


def test_incomplete_split_model(hub):
    files = gguf_files(shards=2)
    del files["m-00002-of-00002.gguf"]
    hub.publish("org/m", files)
    with pytest.raises(UserError, match="lacks m-00002-of-00002"):
        resolve_model("org/m")


def test_dropped_connections_are_resumed(hub):
    files = publish(hub, "m.gguf")
    hub.bytes_per_response = 1000
    assert resolve_model("org/m").read_bytes() == files["m.gguf"]
    assert [transfer.start for transfer in hub.transfers] == [0, 1000, 2000, 3000, 4000]


@pytest.mark.parametrize(("ranges", "start"), [(True, 1500), (False, 0)])
def test_failed_download_continues_in_the_next_run(hub, ranges, start):
    files = publish(hub, "m.gguf")
    hub.bytes_left = 1500
    with pytest.raises(UserError, match="cannot get org/m"):
        resolve_model("org/m")
    with pytest.raises(UserError, match="offline"):
        resolve_model("org/m", offline=True)
    hub.bytes_left, hub.honours_ranges, hub.transfers = None, ranges, []
    assert resolve_model("org/m").read_bytes() == files["m.gguf"]
    assert hub.transfers == [Transfer("m.gguf", start)]


def test_download_of_an_older_commit_is_not_continued(hub):
    publish(hub, "m.gguf")
    hub.bytes_left = 1500
    with pytest.raises(UserError):
        resolve_model("org/m")
    hub.bytes_left = None
    hub.publish("org/m", files := gguf_files(tokens="xyz"))
    assert resolve_model("org/m").read_bytes() == files["m.gguf"]


def test_damaged_download_is_not_kept(hub):
    files = publish(hub, "m.gguf")
    hub.corrupts = True
    with pytest.raises(UserError, match="damaged"):
        resolve_model("org/m")
    hub.corrupts = False
    assert resolve_model("org/m").read_bytes() == files["m.gguf"]


def test_truncated_upload_is_not_kept(hub):
    hub.publish("org/m", {"m.gguf": gguf_files()["m.gguf"][:-100]})
    for _ in range(2):
        with pytest.raises(UserError, match=r"^org/m/m\.gguf is truncated"):
            resolve_model("org/m")


def test_revisions_are_cached_apart(hub):
    main = publish(hub, "m.gguf")
    hub.publish("org/m", old := gguf_files(tokens="xyz"), branch="v1")
    assert resolve_model("org/m").read_bytes() == main["m.gguf"]
    assert resolve_model("org/m", revision="v1").read_bytes() == old["m.gguf"]
    with pytest.raises(UserError, match="no revision v2"):
        resolve_model("org/m", revision="v2")


def test_gated_repository(hub, monkeypatch):
    files = publish(hub, "m.gguf")
    hub.tokens["org/m"] = "granted"
    with pytest.raises(UserError, match=r"gated.*HF_TOKEN"):
        resolve_model("org/m")
    monkeypatch.setenv("HF_TOKEN", "granted")
    assert resolve_model("org/m").read_bytes() == files["m.gguf"]


def test_missing_and_empty_repositories(hub):
    with pytest.raises(UserError, match="model not found: org/m"):
        resolve_model("org/m")
    hub.publish("org/m", {"pytorch_model.bin": b"x"})
    with pytest.raises(UserError, match="neither GGUF nor safetensors"):
        resolve_model("org/m")


def test_unreachable_hub(monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(UserError, match=r"cannot get org/m from http://127\.0\.0\.1"):
            resolve_model("org/m")


def test_offline_by_environment(hub, monkeypatch):
    publish(hub, "m.gguf")
    monkeypatch.setenv("HF_HUB_OFFLINE", "true")
    with pytest.raises(UserError, match="offline"):
        resolve_model("org/m")
    assert hub.requests == []


@pytest.mark.parametrize(
    ("source", "chosen"),
    [
        ("hf.co/org/m:Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
        ("hf.co/org/m:latest", "m-Q4_0.gguf"),
        ("https://huggingface.co/org/m", "m-Q4_0.gguf"),
        ("HTTP://www.HuggingFace.co/org/m/?library=x#top", "m-Q4_0.gguf"),
        ("huggingface.co/org/m/tree/main", "m-Q4_0.gguf"),
        ("https://hf.co/org/m/blob/main/README.md", "m-Q4_0.gguf"),
        ("https://hf.co/org/m/tree/main/Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
        (
            "hf.co/org/m/blob/main/Q8_0/m-Q8_0-00002-of-00002.gguf",
            "Q8_0/m-Q8_0-00001-of-00002.gguf",
        ),
        ("https://hf.co/org/m/resolve/v1/old%20one.gguf?download=true", "old one.gguf"),
    ],
)
def test_a_repository_by_its_address(hub, source, chosen):
    files = gguf_files("m-Q4_0.gguf") | gguf_files("Q8_0/m-Q8_0.gguf", shards=2)
    hub.publish("org/m", files)
    hub.publish("org/m", old := gguf_files("old one.gguf"), branch="v1")
    path = resolve_model(source)
    assert path.read_bytes() == (files | old)[chosen]
    assert resolve_model(source, offline=True) == path


def test_an_address_that_contradicts_the_revision():
    with pytest.raises(UserError, match="names the revision v1, not v2"):
        resolve_model("https://hf.co/org/m/tree/v1", revision="v2")


def download_as_other_tools_do(hub, repository, *files, revision=None):
    for file in files:
        hf_hub_download(repository, file, revision=revision, endpoint=hub.url)
    hub.requests.clear()


def test_offline_uses_hugging_faces_cache_in_place(hub, cache):
    old = publish(hub, "m-Q8_0.gguf", "m-Q4_0.gguf")
    download_as_other_tools_do(hub, "org/m", "m-Q8_0.gguf")
    new = publish(hub, "m-Q8_0.gguf", "m-Q4_0.gguf", "m-Q2_K.gguf")
    download_as_other_tools_do(hub, "org/m", "m-Q2_K.gguf")
    hub.publish("org/m", tagged := gguf_files("m-Q4_0.gguf", tokens="xyz"), branch="v1")
    download_as_other_tools_do(hub, "org/m", "m-Q4_0.gguf", revision="v1")

    assert resolve_model("ORG/m", offline=True).read_bytes() == new["m-Q2_K.gguf"]
    assert resolve_model("org/m:q8_0", offline=True).read_bytes() == old["m-Q8_0.gguf"]
    assert resolve_model("org/m", offline=True, revision="v1").read_bytes() == tagged["m-Q4_0.gguf"]
    with pytest.raises(UserError, match=r"offline.*Hugging Face's cache, org/m has no Q4_0"):
        resolve_model("org/m:Q4_0", offline=True)
    assert (hub.requests, cache.exists()) == ([], False)
    # While the hub can be asked, what happens to lie in that cache does not choose the file.
    with pytest.raises(UserError, match="not in the model cache"):
        resolve_model("org/m", download=False)
    assert resolve_model("org/m").name == "m-Q4_0.gguf"


def test_offline_converts_a_model_and_an_adapter_from_hugging_faces_cache(hub, tmp_path):
    write_peft(tmp_path / "peft", write_decoder(tmp_path / "m")[1])
    for name in ("m", "peft"):
        hub.publish(f"org/{name}", tmp_path / name)
        download_as_other_tools_do(hub, f"org/{name}", *os.listdir(tmp_path / name))
    model = resolve_model("org/m", offline=True)
    assert model.read_bytes() == resolve_model(str(tmp_path / "m")).read_bytes()
    sources = "https://huggingface.co/org/peft", str(tmp_path / "peft")
    found, own = (resolve_adapter(source, layout_of(model), offline=True) for source in sources)
    assert (found.read_bytes(), hub.requests) == (own.read_bytes(), [])


def test_safetensors_repository_converts_as_its_folder_does(hub, cache, tmp_path):
    folder = tmp_path / "m"
    write_decoder(folder, shards=2)
    (folder / "consolidated.safetensors").write_bytes(b"a second copy")
    (folder / "chat_template.jinja").write_text("T")
    hub.publish("org/m", folder)
    path = resolve_model("org/m")
    assert path.read_bytes() == resolve_model(str(folder)).read_bytes()
    assert resolve_model("org/m:q8_0", offline=True) == path
    assert Transfer("consolidated.safetensors", 0) not in hub.transfers
    assert not list(cache.rglob("*.safetensors"))


def test_unknown_architecture_is_refused_before_its_weights_are_fetched(hub, checkpoint):
    edit_json(checkpoint / "config.json", architectures=["MambaForCausalLM"])
    hub.publish("org/m", checkpoint)
    with pytest.raises(UserError, match="cannot convert org/m: its architecture is Mamba"):
        resolve_model("org/m")
    assert Transfer("model.safetensors", 0) not in hub.transfers


@pytest.mark.parametrize(
    "source",
    ["", "m.gguf", "models/m.gguf", "./org/m", "/no/such", "a/b/c", ":Q8_0", "a\nb", "x" * 999],
)
def test_missing_path_never_reaches_the_hub(hub, tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=r"not found|does not name a model"):
        resolve_model(source)
    assert hub.requests == []


def test_local_paths(tmp_path, monkeypatch):
    (folder := tmp_path / "org" / "m").mkdir(parents=True)
    (eight,) = write_gguf(folder, "m-Q8_0.gguf")
    (four,) = write_gguf(folder, "a b:c-Q4_0.gguf")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(folder))
    assert resolve_model("org/m") == resolve_model(str(four)) == four
    assert resolve_model("org/m:q8_0") == resolve_model("~/m-Q8_0.gguf") == eight
    with pytest.raises(UserError, match="is a file"):
        resolve_model(f"{eight}:Q4_0")
    with pytest.raises(UserError, match="revision"):
        resolve_model(str(eight), revision="v1")
