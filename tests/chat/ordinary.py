"""Tools as libraries write them, and histories as clients send them."""

import datetime
import enum
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from tests.chat.helpers import calling, says, tool


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Node(BaseModel):
    label: str
    children: list["Node"] = []


class Order(BaseModel):
    level: Level = Level.LOW
    size: Literal[1, 2] = 1
    mixed: Literal["a", 1, None] = None
    when: datetime.date | None = Field(None, description="A day.")
    point: tuple[int, float] = (0, 0.5)
    prices: dict[str, list[float]] = {}
    anything: Any = None
    tree: Annotated[Node, Field(description="A tree.")]


def of(**properties):
    return {"type": "object", "properties": properties}


TEXT, WHOLE, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
PARAMETERS = {
    "integer enum": WHOLE | {"enum": [1, 2], "default": 1},
    "number enum": {"type": "number", "enum": [0.5, 1.5], "default": 0.5},
    "boolean enum": {"type": "boolean", "enum": [True], "default": True},
    "string enum": TEXT | {"enum": ["a", "b"], "default": "a"},
    "nullable enum": {"type": ["string", "null"], "enum": ["a", None], "default": None},
    "string enum with null": TEXT | {"enum": ["a", None], "nullable": True},
    "untyped enum": {"enum": ["a", 1, None], "default": 1},
    "const": {"const": 3},
    "null": NULL,
    "null default": TEXT | {"default": None},
    "false default": {"type": "boolean", "default": False, "description": "A flag."},
    "list default": {"type": "array", "items": TEXT, "default": ["a"]},
    "object default": {"type": "object", "default": {"a": [1]}},
    "bounds": WHOLE | {"minimum": 0, "exclusiveMaximum": 9, "examples": [1], "title": "N"},
    "type list": {"type": ["string", "number"], "description": "Either."},
    "type list of one": {"type": ["string"]},
    "nullable array": {"type": ["array", "null"], "items": TEXT},
    "nullable object": of(a=TEXT) | {"type": ["object", "null"]},
    "anyOf": {"anyOf": [WHOLE, NULL], "default": None},
    "oneOf": {"oneOf": [TEXT, WHOLE | {"description": "A count.", "default": 2}], "default": 3},
    "oneOf objects": {"oneOf": [of(a={"const": "x"}), of(b=WHOLE)]},
    "allOf": {"allOf": [of(a=TEXT), of(b=WHOLE)]},
    "zod's optional": {"anyOf": [{"not": {}}, TEXT]},
    "anything": {},
    "true": True,
    "null description": TEXT | {"description": None},
    "bare array": {"type": "array"},
    "array of anything": {"type": "array", "items": {}},
    "array of true": {"type": "array", "items": True},
    "nested arrays": {"type": "array", "items": {"type": "array", "items": WHOLE}},
    "array of enums": {"type": "array", "items": WHOLE | {"enum": [1, 2]}},
    "array of unions": {"type": "array", "items": {"anyOf": [TEXT, WHOLE]}},
    "array of type lists": {"type": "array", "items": {"type": ["string", "null"]}},
    "array of objects": {"type": "array", "items": of(a=TEXT) | {"required": ["a"]}},
    "zod 3's tuple": {"type": "array", "items": [TEXT, WHOLE], "minItems": 2},
    "tuple": {"type": "array", "prefixItems": [TEXT, WHOLE], "items": False},
    "bare object": {"type": "object"},
    "open object": {"type": "object", "additionalProperties": True},
    "closed object": of(a=TEXT) | {"additionalProperties": False},
    "record": {"type": "object", "propertyNames": TEXT, "additionalProperties": WHOLE},
    "nested objects": of(a=of(b=WHOLE | {"enum": [1], "default": 1})),
}
# Parameters are often named like a schema's keywords, or like a dict's methods.
_NAMES = ["items", "keys", "values", "get", "type", "description", "properties", "required", "pop"]
SCHEMAS = {name: of(sought=schema) for name, schema in PARAMETERS.items()} | {
    "pydantic": Order.model_json_schema(),
    "recursive root": Node.model_json_schema(),
    "reference": of(sought={"$ref": "#/definitions/a"}) | {"definitions": {"a": TEXT}},
    "zod's root": of(sought=TEXT)
    | {"additionalProperties": False, "$schema": "http://json-schema.org/draft-07/schema#"},
    "union root": {"anyOf": [of(sought=TEXT), of(other=WHOLE)]},
    "awkward names": of(sought=TEXT, **dict.fromkeys(_NAMES, TEXT)),
    "nested awkward names": of(sought=of(**dict.fromkeys(_NAMES, TEXT))),
    "no parameters": None,
    "no properties": {"type": "object"},
    "empty properties": of() | {"required": []},
}

TOOLS = [tool("look_up", of(text=TEXT | {"description": "A text."})), tool("get_time")]
_RULES, _ASK, _AGAIN = says("system", "Rules."), says("user", "First?"), says("user", "Second?")
_ANSWER, _CALL = says("assistant", "Answer."), ("look_up", {"text": "argued"})
_VALUES = {"a": 1, "b": 0.5, "c": True, "d": None, "e": [1, "x", None], "f": {"g": {}}, "h": ""}


def _with_result(content):
    call, result = calling(_CALL)
    return [_ASK, call, result | {"content": content}]


def _saying(text):
    call, result = calling(_CALL)
    return [call | {"content": text}, result]


CHATS = {
    "one question": [_ASK],
    "system": [_RULES, _ASK],
    "only system": [_RULES],
    "two systems": [_RULES, says("system", "More rules."), _ASK],
    "late system": [_ASK, _ANSWER, _RULES, _AGAIN],
    "last system": [_ASK, _ANSWER, _RULES],
    "second turn": [_RULES, _ASK, _ANSWER, _AGAIN],
    "two questions": [_ASK, _AGAIN],
    "two answers": [_ASK, _ANSWER, says("assistant", "And more."), _AGAIN],
    "greeting": [_ANSWER, _ASK],
    "system and greeting": [_RULES, _ANSWER, _ASK],
    "answer last": [_ASK, _ANSWER],
    "empty system": [says("system", ""), _ASK],
    "empty question": [_ASK, _ANSWER, says("user", "")],
    "empty answer": [_ASK, says("assistant", None), _AGAIN],
    "reasoning": [_ASK, _ANSWER | {"reasoning_content": "Hmm."}, _AGAIN],
    "only reasoning": [_ASK, says("assistant", "", reasoning_content="Hmm."), _AGAIN],
    "names": [_ASK | {"name": "ann"}, _ANSWER | {"name": "bot"}, _AGAIN],
}
AGENT_CHATS = {
    "call": [_RULES, _ASK, *calling(_CALL)],
    "no arguments": [_ASK, *calling(("get_time", {}))],
    "every type": [_ASK, *calling(("look_up", {"text": "argued"} | _VALUES))],
    "awkward names": [_ASK, *calling(("look_up", dict.fromkeys(_NAMES, "argued")))],
    "parallel": [_ASK, *calling(_CALL, ("get_time", {}))],
    "call with text": [_ASK, *_saying("Looking.")],
    "text, then call": [_ASK, _ANSWER, *calling(_CALL)],
    "call with reasoning": [_ASK, *calling(_CALL, reasoning_content="Hmm.")],
    "two rounds": [_ASK, *calling(_CALL), *calling(("get_time", {}))],
    "answered": [_RULES, _ASK, *calling(_CALL), _ANSWER, _AGAIN],
    "answered, with text": [_ASK, *_saying("Looking."), _ANSWER, _AGAIN],
    "interrupted": [_ASK, *calling(_CALL), _AGAIN],
    "unanswered call": [_ASK, calling(_CALL)[0], _AGAIN],
    "no question": [_RULES, *calling(_CALL)],
    "result without its call": [_ASK, calling(_CALL)[1]],
    "history cut at a result": [_RULES, calling(_CALL)[1], _ANSWER, _AGAIN],
    "result without an id": [_ASK, calling(_CALL)[0], says("tool", "Found.")],
    "empty result": _with_result(""),
    "JSON result": _with_result("[12345]"),
}
