import errno
import os
import shutil
import signal
import subprocess
import sys

import pytest

from caravan.errors import UserError
from caravan.llama.gguf_file import read_gguf, shard_paths
from caravan.store.cache import SourceCache, cache_dir
from caravan.store.inventory import list_cached, remove_cached
from caravan.store.resolve import resolve_model
from tests.store.checkpoints import edit_json, gguf_files

RESOLVE = """
import sys
from caravan.store.resolve import resolve_model
print(resolve_model(sys.argv[1]))
"""
# Sends the process a signal of its own just after the named function has run.
SIGNAL_AFTER = """
import os, signal, time
from caravan.store.convert import converter
signal.signal(signal.SIGINT, signal.default_int_handler)
original = {function}
def interrupted(*args):
    original(*args)
    os.kill(os.getpid(), {number})
    time.sleep(600)
{function} = interrupted
"""


def start(source, before="", after=""):
    command = [sys.executable, "-c", before + RESOLVE + after, str(source)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_location(tmp_path, monkeypatch):
    monkeypatch.delenv("CARAVAN_CACHE", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert cache_dir() == tmp_path / ".cache/caravan"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_dir() == tmp_path / "caravan"
    monkeypatch.setenv("CARAVAN_CACHE", "~/models")
    assert cache_dir() == tmp_path / "models"


def test_cached_model_needs_no_heavy_import(hub):
    hub.publish("org/m", gguf_files())
    path = resolve_model("org/m")
    heavy = "{'numpy', 'gguf', 'huggingface_hub', 'llama_cpp', 'filelock', 'tqdm'}"
    out, _ = start("org/m", after=f"print(sorted({heavy} & sys.modules.keys()))").communicate()
    assert out.splitlines() == [str(path), "[]"]


@pytest.mark.parametrize(
    ("function", "number"),
    [
        ("converter._cast", signal.SIGKILL),
        ("converter.quantize", signal.SIGKILL),
        ("converter.quantize", signal.SIGINT),
        ("os.rename", signal.SIGKILL),
    ],
)
def test_interrupted_conversion(checkpoint, cache, monkeypatch, function, number):
    child = start(checkpoint, SIGNAL_AFTER.format(function=function, number=int(number)))
    child.communicate()
    assert child.returncode == -number
    assert list_cached() == []
    recovered = resolve_model(str(checkpoint)).read_bytes()
    assert files_in(cache / "partial") == []
    monkeypatch.setenv("CARAVAN_CACHE", str(cache / "other"))
    assert recovered == resolve_model(str(checkpoint)).read_bytes()


def test_concurrent_runs_download_and_convert_once(hub, checkpoint):
    hub.publish("org/m", checkpoint)
    with SourceCache("org/m").locked():
        children = [start(source) for source in ("org/m", "org/m", "org/m:q8_0")]
        first_lines = [child.stderr.readline() for child in children]
    outs, errs = zip(*(child.communicate() for child in children), strict=True)
    assert all(line.startswith("Waiting for another process") for line in first_lines)
    assert set(outs) == {f"{resolve_model('org/m', offline=True)}\n"}
    assert sum("Converting" in err for err in errs) == 1
    assert [transfer.file for transfer in hub.transfers].count("model.safetensors") == 1


def test_changed_folder_is_converted_again(checkpoint):
    inode = resolve_model(str(checkpoint)).stat().st_ino
    assert resolve_model(f"{checkpoint}/:Q8_0").stat().st_ino == inode
    edit_json(checkpoint / "config.json", max_position_embeddings=1000)
    assert read_gguf(resolve_model(str(checkpoint))).metadata["llama.context_length"] == 1000
    assert len(list_cached()) == 1


def test_a_folder_named_by_a_link_is_not_converted_again(checkpoint, capsys):
    path = resolve_model(f"{checkpoint}:F16")
    capsys.readouterr()
    (link := checkpoint.with_name("link")).symlink_to(checkpoint)
    assert resolve_model(f"{link}:F16") == path
    assert capsys.readouterr().err == ""


def test_newer_converter_redoes_conversions_but_not_downloads(hub, checkpoint, monkeypatch):
    hub.publish("org/converted", checkpoint)
    hub.publish("org/ready", gguf_files())
    resolve_model("org/converted")
    path = resolve_model("org/ready")
    monkeypatch.setattr("caravan.store.cache.CONVERTER_VERSION", -1)
    assert resolve_model("org/ready", offline=True) == path
    with pytest.raises(UserError, match="not in the model cache"):
        resolve_model("org/converted", offline=True)


@pytest.mark.parametrize("victim", ["m.gguf", "entry.json"])
def test_damaged_entry_is_replaced(hub, victim):
    hub.publish("org/m", files := gguf_files())
    os.truncate(resolve_model("org/m").with_name(victim), 10)
    assert resolve_model("org/m").read_bytes() == files["m.gguf"]
    assert len(hub.transfers) == 2


def test_too_little_space_is_found_beforehand(hub, checkpoint, cache, monkeypatch):
    hub.publish("org/m", gguf_files())
    usage = shutil.disk_usage(checkpoint)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    for source in ("org/m", str(checkpoint)):
        with pytest.raises(UserError, match=r"not enough disk space.*MB needed.*CARAVAN_CACHE"):
            resolve_model(source)
    assert hub.transfers == []


def test_disk_that_fills_meanwhile(checkpoint, cache, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("gguf.GGUFWriter.write_padding", full)
    with pytest.raises(UserError, match="not enough disk space"):
        resolve_model(str(checkpoint))
    assert files_in(cache / "partial") == list_cached() == []


def test_cache_that_cannot_be_written(checkpoint, cache):
    cache.write_text("a file")
    with pytest.raises(UserError, match="cannot write to the model cache"):
        resolve_model(str(checkpoint))


def test_list_and_remove(hub, checkpoint, cache):
    hub.publish("org/m", gguf_files("m-Q4_0.gguf", shards=2) | gguf_files("m-Q8_0.gguf"))
    hub.publish("org/m2", gguf_files("m-Q4_0.gguf"))
    names = [f"{checkpoint}:F16", "org/m2:Q4_0", "org/m:Q4_0", "org/m:Q8_0"]
    expected = [
        (n, p := resolve_model(n), sum(s.stat().st_size for s in shard_paths(p))) for n in names
    ]
    assert [(m.name, m.path, m.size_bytes) for m in list_cached()] == expected

    assert [model.name for model in remove_cached("ORG/m:q8_0")] == ["org/m:Q8_0"]
    assert [model.name for model in remove_cached("org/m")] == ["org/m:Q4_0"]
    assert [model.name for model in list_cached()] == names[:2]
    with pytest.raises(UserError, match="not in the model cache"):
        remove_cached("org/m")
    remove_cached("org/m2")
    remove_cached(str(checkpoint))
    assert files_in(cache / "models") == []
    assert (checkpoint / "model.safetensors").exists()


def test_remove_an_unfinished_download(hub, cache):
    hub.publish("org/m", gguf_files())
    hub.bytes_left = 1000
    with pytest.raises(UserError):
        resolve_model("org/m")
    assert files_in(cache / "partial") != []
    assert remove_cached("org/m") == files_in(cache / "partial") == []
