"""The real application, with a script in place of llama.cpp behind its targets and drafts.

Its steps sleep. Cues are files beside the model, whose vocabulary is real.
"""

import json
import os
import re
import signal
import time
from pathlib import Path

from caravan.actors import worker
from caravan.actors.draft.actor import DraftActor
from caravan.actors.target.actor import TargetActor
from caravan.cluster.batch import BatchKind
from caravan.deploy.placement.machine import Machine
from caravan.deploy.serve import application, engine_replicas
from caravan.deploy.serve.engine_replicas import DraftReplica, TargetReplica
from caravan.deploy.serve.ingress import ListeningIngress
from caravan.llama.model import Model
from caravan.server.http import transport
from tests.support.scripted import Script, ScriptedBackend
from tests.support.scripted_cluster import CRASH_IN_DECODE, CRASH_IN_PREFILL, HEARTBEAT_S, STALL_S

_DRAFT_SPEEDUP = 10
_WITH_GPU = Machine(cpus=2, gpus=1, gpu_build=True)


class _PrintableScript(Script):
    """Its text shows every token, and never ends of itself."""

    def __init__(self, vocabulary, blur):
        super().__init__(vocabulary.size, blur, habit=0.0)
        for token in range(vocabulary.size):
            if not re.fullmatch(rb"[ -~]+", vocabulary.piece(token)):
                self._table[:, token] -= 100


class _CuedBackend(ScriptedBackend):
    def __init__(self, spec, drafts):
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
        )
        self._folder = Path(spec.path).parent
        (self._folder / f"sees-{os.getpid()}").write_text(os.getenv("CUDA_VISIBLE_DEVICES", "all"))
        self._drafts = drafts
        self.running = None  # counts the engine's sequences, once it has loaded

    def _cost_ms(self, shape):
        if self.running is None:
            return 1.0
        step_ms, token_ms = json.loads((self._folder / "pace").read_text())
        return (step_ms + token_ms * shape.tokens) / (_DRAFT_SPEEDUP if self._drafts else 1)

    def spend(self, elapsed_ms):
        time.sleep(elapsed_ms / 1000)

    def decode(self, entries):
        while (self._folder / f"hang-{os.getpid()}").exists():
            time.sleep(0.1)
        if not self._drafts and any(map(self._is_poison, entries)):
            with open(self._folder / "crashes", "a") as crashes:
                print(self.running(), file=crashes)
            os.kill(os.getpid(), signal.SIGKILL)
        return super().decode(entries)

    def _is_poison(self, entry):
        if entry.kind is BatchKind.DECODE_STEP:
            return self.sequences[entry.seq_id][0].digest == Script.digest(0, CRASH_IN_DECODE)
        return not entry.cached_len and entry.input_tokens[0] == CRASH_IN_PREFILL


class _Scripted:
    def __init__(self, spec):
        worker._SHORTEST_STALL_S = STALL_S
        super().__init__(spec)

    def _open_backend(self):
        self._cued = _CuedBackend(self._spec, drafts=self.role == "draft")
        return self._cued

    def _load(self):
        limits = super()._load()
        self._cued.running = lambda: len(self._engine.scheduler.running)
        return limits


class ScriptedTargetActor(_Scripted, TargetActor):
    pass


class ScriptedDraftActor(_Scripted, DraftActor):
    pass


class _ScriptedReplica:
    async def __init__(self, *arguments):
        engine_replicas.find_machine = lambda: _WITH_GPU  # Ray's logical ones will do for a script
        await super().__init__(*arguments)

    async def own(self, _, *arguments, **options):
        await super().own(self.actor_class, *arguments, **options)


class _Target(_ScriptedReplica, TargetReplica):
    actor_class = ScriptedTargetActor


class _Draft(_ScriptedReplica, DraftReplica):
    actor_class = ScriptedDraftActor


class _Ingress(ListeningIngress):
    async def __init__(self, *arguments):
        transport.HEARTBEAT_S = HEARTBEAT_S
        await super().__init__(*arguments)


def install():
    """From now on, this process assembles the scripted application."""
    application.TargetReplica, application.DraftReplica = _Target, _Draft
    application.ListeningIngress = _Ingress


def build_app(arguments):
    """For Serve's `import_path`, as if llama.cpp were built for a GPU."""
    install()
    application.find_machine = lambda: _WITH_GPU
    return application.build_app(arguments)
