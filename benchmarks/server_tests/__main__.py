"""Runs llama.cpp's server tests against Caravan, and against llama-server as a control.

The tests come from the pinned source package. Both servers get the same small models in place of
the tests' own, so a test that gets no further on llama-server needs its own model. Every other
failure must be one of `DIFFERENCES`, or the exit status is 1.
"""

import argparse
import json
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.command import run_main
from benchmarks.llama_source import ROOT, llama_cpp_source, llama_server
from benchmarks.server_tests.differences import DIFFERENCES
from caravan.store.resolve import resolve_model
from tests.support.isolated import run_isolated

_SUITES = (
    *("basic", "completion", "chat_completion", "compat_anthropic", "compat_oai_responses"),
    *("tokenize", "embedding", "rerank", "template"),
)
_MODELS = {
    "generate": "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
_PASSES, _OWN_MODEL, _UNEXPLAINED = "passes", "needs its own model", "UNEXPLAINED"

Outcomes = dict[str, Any]  # by test: None, or the line that failed and its error


def run_tests(server: Path | None, selection: str) -> Outcomes:
    """On that llama-server, or else on Caravan."""
    source = llama_cpp_source()
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # short, for the sake of Ray's sockets
        tests, report = Path(home, "tools/server/tests"), Path(home, "report.json")
        shutil.copytree(source / "tools/server/tests", tests)
        Path(home, "models").symlink_to(source / "models")
        shutil.copy(Path(__file__).with_name("plugin.py"), tests / "conftest.py")
        models = {task: str(resolve_model(name)) for task, name in _MODELS.items()}
        run = {"models": models, "llama_server": server and str(server), "report": str(report)}
        run_isolated(
            *(sys.executable, "-m", "pytest", "-q", "--tb=no", "-r", "N", "-m", "not slow"),
            *("-k", selection, *(f"unit/test_{suite}.py" for suite in _SUITES)),
            home=home,
            env={"SERVER_TESTS_RUN": json.dumps(run), "PYTHONPATH": str(ROOT)},
            cwd=tests,
            stdout=sys.stderr,
        )
        outcomes: Outcomes = json.loads(report.read_text())
        return outcomes


def verdict(test: str, ours: Any, theirs: Any, lines: list[str]) -> str:
    """`lines` are those of the test's file."""
    if ours is None:
        return _PASSES
    if theirs is not None and ours[0] >= theirs[0]:
        return _OWN_MODEL
    name, failed = test.partition("::")[2], f"{lines[ours[0] - 1]}\n{ours[1]}"
    for difference in DIFFERENCES:
        if difference.test in name and difference.evidence in failed:
            return difference.cause
    return _UNEXPLAINED


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.server_tests", description=__doc__)
    parser.add_argument("-k", default="", help="only the tests that match, as in pytest")
    parser.add_argument("--verbose", action="store_true", help="list every failure")
    arguments = parser.parse_args()
    theirs, ours = run_tests(llama_server(), arguments.k), run_tests(None, arguments.k)
    counts: Counter[str] = Counter()
    for test, outcome in ours.items():
        file = llama_cpp_source() / "tools/server/tests" / test.partition("::")[0]
        found = verdict(test, outcome, theirs.get(test), file.read_text().splitlines())
        counts[found] += 1
        if found == _UNEXPLAINED or (arguments.verbose and outcome):
            print(f"{found}: {test}, line {outcome[0]}: {outcome[1]}")
    passed = sum(outcome is None for outcome in theirs.values())
    print(f"Of {len(ours)} tests, llama-server passes {passed} with these models. On Caravan:")
    for found, count in counts.most_common():
        print(f"{count:5}  {found}")
    return int(not ours or _UNEXPLAINED in counts)


if __name__ == "__main__":
    run_main(main)
