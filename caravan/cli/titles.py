"""Takes secrets out of this process's command line, which `ps` shows and Ray records."""

import contextlib
import ctypes
import os
from pathlib import Path


def hide_values(flag: str) -> None:
    """Only Linux lets the line be found and rewritten; elsewhere it stays."""
    with contextlib.suppress(OSError, ValueError):
        line = Path("/proc/self/cmdline").read_bytes()
        address = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "program_invocation_name").value
        if not address or ctypes.string_at(address, len(line)) != line:
            return
        words, name = line.split(b"\0"), os.fsencode(flag)
        for i, word in enumerate(words):
            if i and words[i - 1] == name:
                words[i] = b"*" * len(word)
            elif word.startswith(name + b"="):
                words[i] = (name + b"=").ljust(len(word), b"*")
        ctypes.memmove(address, b"\0".join(words), len(line))
