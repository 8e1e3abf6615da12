"""What comes back from disk gives the logits of a fresh decode, with every kind of memory."""

import pytest

from tests.llama.test_backend import TEXT, Backend, request, run_checked
from tests.llama.test_memories import CASES, END_OF_MESSAGE
from tests.support.disk import DiskHarness


@pytest.mark.parametrize(
    "case", ["attention", "gemma3", "swa_full", "lfm2", "qwen35 with its head", "glm with its head"]
)
def test_a_restarted_target_continues_and_edits_a_conversation(tiny_path, tmp_path, case):
    kind, sizes, _ = CASES[case]

    def restarted():
        target = DiskHarness(tmp_path, Backend(str(tiny_path(kind)), **sizes), speculation=3)
        run_checked(target, request("to learn the costs", TEXT[900:920], 2))
        return target

    system = TEXT[:150] + END_OF_MESSAGE
    prompt = system + TEXT[300:360] + END_OF_MESSAGE
    (reply,) = run_checked(restarted(), request("first", prompt))
    run_checked(target := restarted(), request("continued", prompt + reply + TEXT[:5]))
    assert target.cached_tokens("continued") >= len(prompt) + len(reply) - 1
    run_checked(target := restarted(), request("edited", system + TEXT[400:460]))
    assert target.cached_tokens("edited") >= 150
