"""The process that compiles grammars on trial: a JSON line in, a JSON line out.

It is run as a script and imports only llguidance, so that it starts at once.
"""

import json
import resource
import signal
import sys
import threading
import time
from functools import lru_cache
from itertools import count, islice

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

# Far less than any thread of an engine has, so what compiles here cannot overflow there.
_STACK_BYTES = 2**20
_REMEMBERED_VOCABULARIES = 8


class _ByteTokens:
    """The model's control tokens under their own ids, and for text only single bytes."""

    bos_token_id = None

    def __init__(self, size: int, control: dict[str, int]) -> None:
        taken = set(control.values())
        free = islice((token for token in count() if token not in taken), 257)
        *self._bytes, self.eos_token_id = free
        self.tokens = [b""] * max(size, self.eos_token_id + 1)
        for byte, token in enumerate(self._bytes):
            self.tokens[token] = bytes([byte])
        for text, token in {**control, "<[end]>": self.eos_token_id}.items():
            self.tokens[token] = text.encode()
        self.special_token_ids = [*taken, self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        return [self._bytes[byte] for byte in text]


@lru_cache(_REMEMBERED_VOCABULARIES)
def _tokenizer(setup: str) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_ByteTokens(*json.loads(setup))), slices=[])


def _fault(
    tokenizer: LLTokenizer, grammar: str, max_forced_bytes: int, limits: LLParserLimits
) -> str:
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    if len(matcher.compute_ff_bytes()) > max_forced_bytes:
        return f"it never ends, or forces more than {max_forced_bytes} bytes of text in a row"
    matcher.compute_bitmask()
    return matcher.get_error()


def _serve() -> None:
    for line in sys.stdin:
        setup, grammar, cpu_limit_s, max_forced_bytes, limits = json.loads(line)
        tokenizer = _tokenizer(setup)
        started_s = time.process_time()
        # The signal ends the process. Unlike the clock, CPU time is fair on a busy machine.
        signal.setitimer(signal.ITIMER_PROF, cpu_limit_s)
        fault = _fault(tokenizer, grammar, max_forced_bytes, LLParserLimits(**limits))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps([fault, time.process_time() - started_s]), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends when its parent closes the pipe
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
