"""Drafters for an engine on the scripted backend."""

from caravan.cluster.speculation.client import DraftClient
from caravan.cluster.speculation.draft_engine import DraftEngine
from caravan.cluster.speculation.plugin import PluginDrafter
from tests.support.scripted import Clock, Script, ScriptedBackend, ScriptedLink


def cheap_cost(shape):
    return 0.5 + 0.05 * shape.tokens


def draft_engine(script=None, cost=cheap_cost, **limits):
    backend = ScriptedBackend(script or Script(blur=1.0), cost=cost, **limits)
    ram_bytes = 0 if backend.limits.memory.keeps_history else 1 << 20
    return DraftEngine(backend, backend.clock, ram_bytes), backend


def link_engine(harness, engine, backend, name="target", **options):
    link = ScriptedLink(lambda r: engine.draft([r])[0], harness.clock, backend.clock, **options)
    harness.engine.speculator.client = DraftClient(name, link, harness.clock)
    return link


def link_plugin(harness, model):
    clock = Clock()
    link = ScriptedLink(PluginDrafter(model, clock).draft, harness.clock, clock)
    harness.engine.speculator.client = DraftClient("target", link, harness.clock)
    return link
