"""A script in place of llama.cpp, for the real application's targets and drafts.

Its steps sleep. Cues are files beside the model, whose vocabulary is real.
"""

import gc
import json
import os
import re
import signal
import threading
import time
from pathlib import Path

from caravan.cluster.backend import BatchKind
from caravan.cluster.engine.engine import Engine
from caravan.deploy.placement.machine import Machine
from caravan.deploy.serve.application import behind_proxy, read_arguments
from caravan.llama.gguf_file import file_fingerprint
from caravan.llama.grammar import GrammarCompiler
from caravan.llama.header import read_header
from caravan.llama.model import Model
from tests.support.scripted import Script, ScriptedBackend
from tests.support.scripted_cluster import CRASH_IN_DECODE, CRASH_IN_PREFILL, scripted_runtime

_DRAFT_SPEEDUP = 10
_WITH_GPU = Machine(cpus=2, gpus=1, gpu_build=True)


class _PrintableScript(Script):
    """Its text shows every token, and never ends of itself."""

    def __init__(self, vocabulary, blur):
        super().__init__(vocabulary.size, blur, habit=0.0)
        for token in range(vocabulary.size):
            if not re.fullmatch(rb"[ -~]+", vocabulary.piece(token)):
                self._table[:, token] -= 100


class CuedBackend(ScriptedBackend):
    def __init__(self, spec, task, role):
        drafts = role == "draft"
        self.model = Model(spec.path, vocab_only=True)
        parallel = spec.parallel or 32
        super().__init__(
            _PrintableScript(self.model.vocabulary, blur=0.3 if drafts else 0.0),
            cost=self._cost_ms,
            cells=spec.kv_cells or 16_384,
            ctx_size=spec.ctx_size or 4096,
            parallel=parallel,
            sequence_ids=2 * parallel,
            output_rows=256,
            weights=read_header(Path(spec.path)).digest,
            vocabulary=self.model.vocabulary.fingerprint,
            adapters={file_fingerprint(Path(path)): name for name, path in spec.adapters},
        )
        self._folder = Path(spec.path).parent
        while (self._folder / f"hold-{spec.ctx_size}").exists():
            time.sleep(0.1)
        if (self._folder / f"fail-{spec.ctx_size}").exists():
            raise ValueError("it was told to fail")
        (self._folder / f"sees-{os.getpid()}").write_text(os.getenv("CUDA_VISIBLE_DEVICES", "all"))
        self._drafts = drafts
        self._loading = True

    def compile_grammar(self, source):
        return GrammarCompiler(self.model.vocabulary).compile(source)

    def _cost_ms(self, shape):
        if self._loading:
            return 1.0
        step_ms, token_ms = json.loads((self._folder / "pace").read_text())
        return (step_ms + token_ms * shape.tokens) / (_DRAFT_SPEEDUP if self._drafts else 1)

    def spend(self, elapsed_ms):
        time.sleep(elapsed_ms / 1000)

    def decode(self, entries, meanwhile=None):
        self._loading = threading.current_thread().name != "engine"
        while (self._folder / f"hang-{os.getpid()}").exists():
            time.sleep(0.1)
        if not self._drafts and any(map(self._is_poison, entries)):
            with open(self._folder / "crashes", "a") as crashes:
                print(_running(), file=crashes)
            os.kill(os.getpid(), signal.SIGKILL)
        return super().decode(entries, meanwhile)

    def _is_poison(self, entry):
        if entry.kind is BatchKind.DECODE_STEP:
            return self.sequences[entry.seq_id][0].digest == Script.digest(0, CRASH_IN_DECODE)
        return not entry.cached_len and entry.input_tokens[0] == CRASH_IN_PREFILL


def _running():
    """How many sequences this process's engine has."""
    [engine] = [found for found in gc.get_objects() if type(found) is Engine]
    return len(engine.scheduler.running)


def build_app(arguments):
    """For Serve's `import_path`, as if llama.cpp were built for a GPU."""
    return behind_proxy(read_arguments(arguments), scripted_runtime(gpus=1))
