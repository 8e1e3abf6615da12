"""Reads API keys, of which only digests are kept, and a cluster's token. No message quotes one."""

import hashlib
import os
import re
from pathlib import Path

from caravan.config.text_files import encoding_of, read_small
from caravan.errors import UserError

KEYS_VARIABLE = "CARAVAN_API_KEY"
ADMIN_KEYS_VARIABLE = "CARAVAN_ADMIN_KEY"  # whoever has one can load and unload models
TOKEN_VARIABLE = "CARAVAN_CLUSTER_TOKEN"  # whoever has it can run code on every machine

_MAX_KEY_CHARS = 1024
_KEY = re.compile(r"[!-~]+")
_COMMENT = re.compile(r"(^|\s)#.*")
_QUOTED = re.compile("[\"'\u2018\u201c](.*)[\"'\u2019\u201d]")
_PADDING = " \t\xa0\u200b\ufeff\x1a,;"  # what editors and spreadsheets leave around a value
# Taken for a key, a heading would let in whoever guessed it.
_NOT_A_KEY = re.compile(r"(api[_-]?)?(key|token)s?|.*:|[-=]+|sep=|\w*keys?=.+", re.IGNORECASE)


def digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def keys_in_list(text: str, source: str) -> frozenset[bytes]:
    keys = [key for item in text.split(",") if (key := item.strip())]
    if not keys:  # most likely a secret that failed to arrive, which must not open the server
        raise UserError(f"{source} is empty")
    return frozenset(_checked(key, source) for key in keys)


def keys_in_environment(variable: str = KEYS_VARIABLE) -> frozenset[bytes]:
    text = os.environ.get(variable)
    return frozenset() if text is None else keys_in_list(text, variable)


def keys_in_file(file: str) -> frozenset[bytes]:
    keys = set()
    for number, line in enumerate(_text_of(file).splitlines(), 1):
        line = line.strip(_PADDING)
        line = _COMMENT.sub("", _unquoted(line)).strip(_PADDING)
        if key := _unquoted(line).strip(_PADDING):
            place = f"{file}:{number}"
            if _NOT_A_KEY.fullmatch(key) or re.search(r"[\s,;]", key):
                raise UserError(f"{place}: a line should hold one key alone, or begin with #")
            keys.add(_checked(key, place))
    if not keys:
        raise UserError(f"{file} holds no key")
    return frozenset(keys)


def _unquoted(text: str) -> str:
    return quoted[1] if (quoted := _QUOTED.fullmatch(text)) else text


def _checked(key: str, place: str) -> bytes:
    if len(key) > _MAX_KEY_CHARS or not _KEY.fullmatch(key):
        raise UserError(
            f"{place}: a key should be up to {_MAX_KEY_CHARS} ASCII characters without spaces"
        )
    return digest(key.encode())


def _text_of(file: str) -> str:
    data = read_small(Path(file), "a list of keys")
    # Keys are ASCII, so the encoding of a comment does not matter.
    return data.decode(encoding_of(data), errors="replace")


def given_token(flag: str | None = None) -> str | None:
    """The cluster's token, from the flag or else the environment. It removes the variable."""
    variable = os.environ.pop(TOKEN_VARIABLE, None)
    source, token = (TOKEN_VARIABLE, variable) if flag is None else ("--token", flag)
    if token is None:
        return None
    if not re.fullmatch(r"[!-~]{16,1024}", token := token.strip()):
        raise UserError(
            f"{source} should be 16 to 1,024 visible ASCII characters, "
            "such as `openssl rand -hex 16` prints"
        )
    return token
