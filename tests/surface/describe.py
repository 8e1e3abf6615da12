"""Lists Caravan's public surface, one fact to a line. Run as a module, it prints them all."""

import argparse
import enum
import inspect
import json
import re
from dataclasses import fields
from pathlib import Path

import msgspec

import caravan
from caravan.cli.llama_flags import Refuse
from caravan.cli.parser import COMMANDS
from caravan.cluster.gateway import Placement
from caravan.cluster.monitoring.messages import Snapshot
from caravan.cluster.status import ClusterStatus, ReplicaStatus
from caravan.config.errors import setting_paths
from caravan.deploy.placement.pool_plans import PoolPlan
from caravan.deploy.serve.ingress import ProxiedIngress
from caravan.llama.options import ContextOptions, ModelOptions
from caravan.server.app import create_app
from caravan.server.dialects.endpoints import ENDPOINTS
from caravan.server.monitoring.health import health_of
from caravan.server.monitoring.metrics import Exposition

ROOT = Path(__file__).parents[2]
_PROTOCOL_METHODS = {"__enter__", "__exit__", "__len__"}


def _parameters(name, function):
    signature = inspect.signature(function)
    given = [p for p in signature.parameters.values() if p.name not in ("self", "cls")]
    for position, parameter in enumerate(given):
        place = f" at {position}" if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD else ""
        shown = "**" if parameter.kind is parameter.VAR_KEYWORD else parameter.name
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"python {name}({shown}{default}){place}"


def _members(name, owner):
    for member, value in inspect.getmembers(owner):
        ours = getattr(getattr(value, "fget", value), "__module__", None) or ""
        if ours.startswith("caravan") and (member[0] != "_" or member in _PROTOCOL_METHODS):
            yield f"python {name}.{member}"
            if callable(value) and member[0] != "_":
                yield from _parameters(f"{name}.{member}", value)


def exports():
    for name in caravan.__all__:
        export = getattr(caravan, name)
        yield f"python {name}"
        if inspect.isfunction(export):
            yield from _parameters(name, export)
            continue
        yield from _members(name, export)
        known = [b for b in export.__mro__[1:-1] if b.__name__ in caravan.__all__]
        known += [b for b in (ValueError, Exception) if issubclass(export, b)]
        yield from (f"python {name} is a {base.__name__}" for base in known)
        if issubclass(export, enum.Enum):
            yield from (f"python {name}.{member.name}" for member in export)
        elif inspect.isfunction(export.__init__) or not issubclass(export, Exception):
            yield from _parameters(name, export)
    for name, options in (("Model", ModelOptions), ("Context", ContextOptions)):
        yield from _parameters(name, options)
    yield from _members("handle", ProxiedIngress)


def _flags(command, parser):
    yield f"command {command}"
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from _flags(f"{command} {name}", inner)
        elif not isinstance(action, Refuse):
            value = "" if action.nargs == 0 else " VALUE"
            spellings = [flag + value for flag in action.option_strings]
            for spelling in spellings or [str(action.metavar or action.dest)]:
                yield f"command {command} {spelling}"


def commands():
    parser = argparse.ArgumentParser()
    subcommands = parser.add_subparsers()
    for command in COMMANDS:
        command.add_arguments(subcommands.add_parser(command.__name__.rpartition(".")[2]))
    yield from _flags("caravan", parser)
    yield from (f"plan {field.name}" for field in fields(PoolPlan))


def settings():
    yield from (f"config {'.'.join(path)}" for path in setting_paths())
    for folder in ("cluster", "actors", "deploy", "caravan"):
        source = "".join(file.read_text() for file in (ROOT / folder).rglob("*.py"))
        yield from (f"variable {name}" for name in re.findall(r'"(CARAVAN_\w+)"', source))


def _fields(prefix, struct):
    """The keys of a JSON object, and of those in it."""
    schema = msgspec.json.schema(struct)

    def walk(path, node, within):
        if (name := node.get("$ref", "").rpartition("/")[2]) and name not in within:
            yield from walk(path, schema["$defs"][name], {*within, name})
        for inner in (*node.get("anyOf", ()), node.get("items")):
            if isinstance(inner, dict):
                yield from walk(path, inner, within)
        for key, inner in node.get("properties", {}).items():
            yield f"{prefix} {path}{key}"
            yield from walk(f"{path}{key}.", inner, within)

    return walk("", schema, set())


def routes():
    app = create_app([], None)
    for path, operations in app.openapi()["paths"].items():
        yield from (f"route {method.upper()} {path}" for method in operations)
    yield from (
        f"route GET {path}" for path in ("/", "/docs", "/openapi.json") if _serves(app, path)
    )
    for endpoint in ENDPOINTS:
        yield from _fields(f"request {endpoint.path}", endpoint.body)
    yield from _fields("reply /cluster", ClusterStatus)
    yield from _fields("reply explanation.placements", Placement)


def _serves(app, path):
    return any(getattr(route, "path", None) == path for route in app.routes)


def metrics():
    target = ReplicaStatus("t", "target", "m", "node", 1, "cpu", kv_total_cells=1)
    status = ClusterStatus([target, ReplicaStatus("e", "encoder", "m", "node", 2, "cpu")], {})
    snapshot = Snapshot(0, 0, status, {}, {"/v1/completions 200": 1})
    for family in Exposition(snapshot, {"m": health_of("m", status, None)}).collect():
        for sample in family.samples:
            yield f"metric {sample.name}"
            yield from (f"metric {sample.name} {label}" for label in sample.labels)


def helm_values():
    schema = json.loads((ROOT / "k8s/chart/values.schema.json").read_text())

    def walk(path, node):
        if reference := node.get("$ref"):
            section, name = reference.split("/")[1:]
            yield from walk(path, schema[section][name])
        children = node.get("properties", {})
        if isinstance(others := node.get("additionalProperties"), dict):
            children = children | {"*": others}
        for key, inner in children.items():
            yield f"helm {path}{key}"
            yield from walk(f"{path}{key}.", inner)

    return walk("", schema)


def surface():
    parts = exports, commands, settings, routes, metrics, helm_values
    return {line for part in parts for line in part()}


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
