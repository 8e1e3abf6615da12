"""Gives the spec's request fields and parameters their lines from descriptions.toml."""

import tomllib
from functools import cache
from importlib.resources import files

from caravan.server.errors import Json


@cache
def descriptions() -> Json:
    return tomllib.loads((files(__package__) / "descriptions.toml").read_text(encoding="utf-8"))


def describe_fields(schemas: dict[str, Json]) -> None:
    """`schemas` are by the names of their structs."""
    for struct, schema in schemas.items():
        lines = descriptions()["fields"] | descriptions()["structs"].get(struct, {})
        for name, field in schema.get("properties", {}).items():
            # The `Meta` of an optional field ends up on one of its alternatives.
            places = field, *field.get("anyOf", ())
            own = next((place.pop("description") for place in places if "description" in place), "")
            if line := own or lines.get(name):
                field["description"] = line


def describe_parameters(paths: dict[str, Json]) -> None:
    for operations in paths.values():
        for operation in operations.values():
            for parameter in operation.get("parameters", ()):
                if line := descriptions()["parameters"].get(parameter["name"]):
                    parameter.setdefault("description", line)
