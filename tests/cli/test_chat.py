import json
import os
import pty
import signal
import socket
import subprocess
from dataclasses import replace

import pytest

from caravan.cli import chat_files
from caravan.cluster.gateway import OverloadedError
from tests.support.pictures import colour_picture, tone
from tests.support.server import CARAVAN, wait_until

# Retitles the window, writes the clipboard, clears the screen and overwrites a line.
CONTROLS = "a\x1b]0;t\x07 \x1b]52;c;eA==\x07 \x9b2J \rb\x08 \u202ec"
SPELLED = r"a\x1b]0;t\x07 \x1b]52;c;eA==\x07 \x9b2J b\x08 \u202ec"


@pytest.fixture(scope="module")
def models(served, thinker):
    vectors = replace(served, name="vectors", task="embed")
    seer = replace(served, name="seer", modalities=frozenset(["image", "audio"]))
    return [vectors, served, replace(thinker, name="thinker"), seer]


def test_one_reply(caravan, url, gateway, prompt_text):
    flags = ("--system", "Be brief.", "--temperature", 0.25, "--max-tokens", 50)
    assert caravan("chat", "Why", "so?", "--url", f"{url}/v1", *flags) == (0, "Hello there.\n", "")
    assert "system\nBe brief." in prompt_text()
    assert "user\nWhy so?<" in prompt_text()
    assert (gateway.sequence.sampling.temperature, gateway.sequence.max_tokens) == (0.25, 50)
    assert gateway.runs[0].model.name == "small"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_piped_input_follows_the_prompt(caravan, url, prompt_text, encoding):
    assert caravan("chat", "Sum up", "--url", url, piped="né\r\nb\r\n".encode(encoding)).status == 0
    assert "user\nSum up\n\nné\nb<" in prompt_text()


def test_json(caravan, url, gateway):
    gateway.reply = CONTROLS
    out = caravan("chat", "Hi", "--json", "--url", url).out
    assert json.loads(out)["choices"][0]["message"]["content"] == CONTROLS
    assert out.replace("\n", "").isprintable()


def test_a_reply_cannot_drive_the_terminal(caravan, url, gateway):
    gateway.reply = f"<think>\n{CONTROLS}\n</think>\n\n{CONTROLS}\n\té 😀"
    ended = caravan("chat", "Hi", "-m", "thinker", "--url", url)
    assert (ended.out, ended.err.strip()) == (f"{SPELLED}\n\té 😀\n", SPELLED)


def test_nor_can_an_error(caravan, url, gateway):
    gateway.refusal = OverloadedError("full\x1b[2J\nof it")
    assert caravan("chat", "Hi", "--url", url) == (1, "", "caravan: full\\x1b[2J of it\n")


def test_a_reply_that_is_cut_off_or_fails_says_so(caravan, url, gateway):
    assert "cut off" in caravan("chat", "Hi", "--max-tokens", 1, "--url", url).err
    gateway.fail_after = 1
    ended = caravan("chat", "Hi", "--url", url)
    assert (ended.status, ended.out) == (1, "Hello\n")
    assert "the target broke" in ended.err


def test_a_conversation_keeps_its_turns(caravan, url, gateway, vocabulary):
    too_long = "word " * 3000
    typed = f'one\n\n/help\n{too_long}\n"""two\n  lines"""\n/clear\nthree\n/exit\nnever\n'
    ended = caravan("chat", "--system", "S", "--url", url, typed=typed)
    prompts = [vocabulary.detokenize(run.sequences[0].prompt) for run in gateway.runs]
    assert prompts == [
        "system\nS\nuser\none\nassistant\n",
        "system\nS\nuser\none\nassistant\nHello there.\nuser\ntwo\n  lines\nassistant\n",
        "system\nS\nuser\nthree\nassistant\n",
    ]
    assert ended.status == 0
    assert "maximum context length" in ended.err
    assert ended.err.count("prompt tokens cached]") == 3


@pytest.mark.parametrize(
    ("typed", "names"),
    [
        ("~/it's a.png", ["it's a.png"]),
        ("HOME/my (1).png", ["my (1).png"]),
        (r"HOME/my\ \(1\).png HOME/it\'s\ a.png", ["my (1).png", "it's a.png"]),
        (r"""'HOME/it'\''s a.png' "~/my (1).png" """, ["it's a.png", "my (1).png"]),
        ("file://HOME/my%20(1).png", ["my (1).png"]),
        ("~/b.png ~/b.png", ["b.png", "b.png"]),
    ],
)
def test_a_path_is_read_as_terminals_write_it(tmp_path, monkeypatch, typed, names):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in names:
        (tmp_path / name).write_bytes(b"GIF89a" + name.encode())
    paths = chat_files.paths_in(typed.replace("HOME", str(tmp_path)))
    expected = [chat_files.file_part(str(tmp_path / name)) for name in names]
    assert [chat_files.file_part(path) for path in paths] == expected


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Their names say nothing true about their content."""
    monkeypatch.chdir(tmp_path)
    files = {"a.wav": colour_picture(), "b.png": tone(seconds=0.1), "c.jpg": b"text"}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    return files


def attached(run):
    return [(attachment.file.kind, attachment.file.data) for attachment in run.attachments]


@pytest.mark.parametrize("prompt", [[], ["What are these?"]])
def test_files_go_by_their_content(caravan, url, gateway, files, prompt):
    flags = ("--file", "a.wav", "--file", "b.png", "-m", "seer", "--url", url)
    assert caravan("chat", *prompt, *flags) == (0, "Hello there.\n", "")
    assert attached(gateway.runs[0]) == [("image", files["a.wav"]), ("audio", files["b.png"])]


def test_files_in_a_conversation(caravan, url, gateway, files):
    lines = ["one", "/file b.png c.jpg", "/file no such.png", "", "/file b.png", "", "/file a.wav"]
    lines += ["/clear", "/file a.wav", "word " * 3000, "two", ""]
    ended = caravan("chat", "--file", "a.wav", "-m", "seer", "--url", url, typed="\n".join(lines))
    kinds = [[kind for kind, _ in attached(run)] for run in gateway.runs]
    assert kinds == [["image"], ["image", "audio"], []]
    for note in "c.jpg is neither", "cannot read no such.png", "forgotten, with its 1 file":
        assert note in ended.err


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("absent.png", "cannot read absent.png: No such file"),
        (".", "cannot read .: Is a directory"),
        ("c.jpg", "c.jpg is neither an image"),
        ("b.png", "b.png is over the limit"),
    ],
)
def test_a_bad_file_is_named(caravan, url, gateway, files, monkeypatch, path, message):
    monkeypatch.setattr(chat_files, "MAX_FILE_BYTES", len(files["b.png"]) - 1)
    ended = caravan("chat", "Hi", "--file", path, "--url", url)
    assert (ended.status, message in ended.err, gateway.runs) == (1, True, [])


def test_ctrl_c_stops_the_reply_and_not_the_conversation(url, gateway, prompt_text, tmp_path):
    keyboard, terminal = pty.openpty()
    gateway.hold_after = 1
    with (tmp_path / "out").open("wb") as out:
        chat = subprocess.Popen(
            [CARAVAN, "chat", "--url", url],
            stdin=terminal,
            stdout=out,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    try:
        os.write(keyboard, b"one\n")
        wait_until(lambda: "Hello" in (tmp_path / "out").read_text(), 60)
        chat.send_signal(signal.SIGINT)
        wait_until(lambda: gateway.runs[0].closed, 60)
        gateway.release()
        os.write(keyboard, b"two\n\x04")
        assert chat.wait(60) == 0
        assert "assistant\nHello<|im_end|>\n<|im_start|>user\ntwo" in prompt_text()
    finally:
        chat.kill()
        os.close(keyboard)
        os.close(terminal)


def test_keys(caravan, guarded_url, monkeypatch):
    chat = ("chat", "Hi", "--url", guarded_url)
    assert "needs a key: give --api-key" in caravan(*chat).err
    assert "refuses the API key" in caravan(*chat, "--api-key", "sk-wrong").err
    assert "sk-a" not in caravan(*chat, "--api-key", "sk-a\nb").err
    assert caravan(*chat, "--api-key", "sk-right").status == 0
    monkeypatch.setenv("CARAVAN_API_KEY", " sk-right, sk-other")
    assert caravan(*chat).status == 0


@pytest.mark.parametrize(
    ("arguments", "piped", "message"),
    [
        ([], b" \n", "the prompt is empty"),
        ([], b"caf\xe9!", "not UTF-8 text, at byte 3"),
        (["Hi", "-m", "absent"], b"", "Served here: vectors, small, thinker"),
        (["Hi", "--max-tokens", "0"], b"", "should be a whole number above 0"),
    ],
)
def test_mistakes_are_named(caravan, url, arguments, piped, message):
    ended = caravan("chat", *arguments, "--url", url, piped=piped)
    assert ended.status
    assert message in ended.err


def test_no_server(caravan):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{held.getsockname()[1]}"
        ended = caravan("chat", "Hi", "--url", address)
    assert ended == (1, "", f"caravan: nothing is serving at http://{address}\n")
