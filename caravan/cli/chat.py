"""`caravan chat`: a conversation with a running server."""

import argparse
import contextlib
import os
import sys
import time

from caravan.cli import options
from caravan.cli.chat_files import file_part, paths_in
from caravan.config.text_files import encoding_of
from caravan.deploy.sdk.calls import Json
from caravan.deploy.sdk.connection import Connection
from caravan.errors import UserError
from caravan.terminal import count, one_line, print_json, printable

SUMMARY = "talk to a running server"
DESCRIPTION = "Talk to a running server. With PROMPT or piped input, print one reply and exit."
EXAMPLES = """
  caravan chat
  caravan chat "Why is the sky blue?" --temperature 0
  caravan chat "What does this error mean?" --file screenshot.png
  git diff | caravan chat "Write a commit message for this" --url http://gpu-box:8000
"""
_HELP = """/clear  start again        /exit or Ctrl-D  leave
\"\"\"     around several lines  Ctrl-C           stop a reply
/file PATH  add an image or a sound to the next turn"""
_PATH = "/v1/chat/completions"
_FENCE = '"""'
_MAX_INPUT_BYTES = 16 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", nargs="*", metavar="PROMPT", help="piped input is added after it")
    add("--model", "-m", metavar="NAME", help="default: the first that generates text")
    add(
        "--file",
        action="append",
        default=[],
        metavar="PATH",
        help="an image or a sound for the first turn; repeat it for several",
    )
    add("--system", metavar="TEXT", help="a system message")
    add("--temperature", type=options.non_negative, metavar="T", help="default: the model's")
    add(
        "--max-tokens",
        type=options.counting_number,
        metavar="N",
        help="for each reply (default: no limit)",
    )
    add("--json", action="store_true", help="print the API's whole reply to PROMPT")
    options.add_server_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    interactive = sys.stdin.isatty() and not arguments.prompt
    if interactive and arguments.json:
        raise UserError("--json needs a PROMPT, or piped input")
    files = [file_part(path) for path in arguments.file]
    server = options.connect(arguments)
    model = _choose_model(server, arguments.model)
    fields = {"temperature": arguments.temperature, "max_tokens": arguments.max_tokens}
    body = {"model": model} | {name: value for name, value in fields.items() if value is not None}
    opening = [{"role": "system", "content": arguments.system}] if arguments.system else []
    if interactive:
        _converse(server, body, opening, files)
        return
    text = "\n\n".join(filter(None, (" ".join(arguments.prompt), _piped_input())))
    if not (text.strip() or files):
        raise UserError("the prompt is empty")
    body["messages"] = [*opening, _user_message(text, files)]
    if arguments.json:
        print_json(server.post(_PATH, body))
    else:
        _print_reply(server, body, [], with_speed=False)


def _user_message(text: str, files: list[Json]) -> Json:
    words = [{"type": "text", "text": text}] if text.strip() else []
    return {"role": "user", "content": [*files, *words] if files else text}


def _choose_model(server: Connection, wanted: str | None) -> str:
    if wanted:
        return wanted
    for card in server.get("/v1/models").get("data") or ():
        if card.get("task", "generate") == "generate":
            return str(card["id"])
    raise UserError(f"{server.url} has no model that generates text")


def _piped_input() -> str:
    if sys.stdin.isatty():
        return ""
    data = sys.stdin.buffer.read(_MAX_INPUT_BYTES + 1)
    if len(data) > _MAX_INPUT_BYTES:
        raise UserError(f"the input is over the limit of {_MAX_INPUT_BYTES >> 20} MB")
    try:
        return data.decode(encoding_of(data)).replace("\r\n", "\n").rstrip("\n")
    except UnicodeDecodeError as error:
        raise UserError(f"the input is not UTF-8 text, at byte {error.start}") from None


def _converse(server: Connection, body: Json, opening: list[Json], files: list[Json]) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  # gives input() its editing keys and history

    _note(f"Talking to {one_line(body['model'])}. /help lists the commands.")
    _note_files(files)
    messages = list(opening)
    while (text := _read_turn()) is not None and text not in ("/exit", "/bye"):
        if text == "/clear":
            messages, files = list(opening), []
        elif text.startswith(("/file ", "/file\t")):
            files = [*files, *_read_files(text.removeprefix("/file").strip())]
            _note_files(files)
        elif text.startswith("/") and text[1:].isalpha():
            _note(_HELP)
        elif text or files:
            asked, said = [*messages, _user_message(text, files)], list[str]()
            try:
                with contextlib.suppress(KeyboardInterrupt):
                    _print_reply(server, body | {"messages": asked}, said, with_speed=True)
            except UserError as error:
                _note(f"caravan: {one_line(error)}")
            if said:  # a turn that got no answer leaves no trace, so the roles still alternate
                messages = [*asked, {"role": "assistant", "content": "".join(said)}]
            elif files:
                _note(f"[the turn is forgotten, with its {count(len(files), 'file')}]")
            files = []


def _read_files(typed: str) -> list[Json]:
    """All of them, or none."""
    try:
        return [file_part(path) for path in paths_in(typed)]
    except UserError as error:
        _note(f"caravan: {one_line(error)}")
        return []


def _note_files(files: list[Json]) -> None:
    if files:
        _note(f"[{count(len(files), 'file')} for the next turn; an empty line sends no text]")


def _read_turn() -> str | None:
    """None at the end of the input. Ctrl-C drops what was typed, and asks again."""
    while True:
        try:
            text = input("> ").strip()
            if not text.startswith(_FENCE):
                return text
            text = text.removeprefix(_FENCE)
            while not text.rstrip().endswith(_FENCE):
                text += "\n" + input(". ")
            return text.rstrip().removesuffix(_FENCE).strip("\n")
        except (KeyboardInterrupt, EOFError) as ending:
            print()
            if isinstance(ending, EOFError):
                return None


def _print_reply(server: Connection, body: Json, said: list[str], *, with_speed: bool) -> None:
    """Adds to `said` as it prints. Thoughts go to standard error, and so stay out of a pipe."""
    streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
    started_s, first_s = time.monotonic(), None
    finish, usage, thinking = None, None, False
    try:
        with contextlib.closing(server.events(_PATH, streamed)) as events:
            for event in events:
                usage = event.get("usage") or usage
                for choice in event.get("choices") or ():
                    finish, delta = choice.get("finish_reason") or finish, choice.get("delta") or {}
                    if thought := delta.get("reasoning_content"):
                        _note(printable(thought), end="")
                        thinking = True
                    if text := delta.get("content"):
                        if thinking:
                            _note("")
                            thinking = False
                        said.append(text)
                        print(printable(text), end="", flush=True)
                    if thought or text:
                        first_s = first_s or time.monotonic()
    finally:
        if thinking:
            _note("")
        if said:
            print(flush=True)
    if finish == "length":
        _note("[cut off by --max-tokens or the end of the context]")
    if with_speed and usage and first_s:
        _note(_speed(usage, first_s - started_s, time.monotonic() - first_s))


def _speed(usage: Json, first_token_s: float, decode_s: float) -> str:
    tokens = int(usage["completion_tokens"])
    cached = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
    rate = f" at {(tokens - 1) / decode_s:.0f} a second" if tokens > 1 and decode_s else ""
    return (
        f"[{count(tokens, 'token')}{rate}, the first after {first_token_s:.2f} s;"
        f" {cached:,} of {count(int(usage['prompt_tokens']), 'prompt token')} cached]"
    )


def _note(text: str, end: str = "\n") -> None:
    dim = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    print(f"\x1b[2m{text}\x1b[0m" if dim else text, end=end, file=sys.stderr, flush=True)
