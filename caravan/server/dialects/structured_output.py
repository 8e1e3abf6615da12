"""The many spellings of structured output, read into one `Constraint`."""

from typing import Any, ClassVar, Literal

from msgspec import Struct

from caravan.chat.request import Constraint
from caravan.server.dialects.body import json_object
from caravan.server.dialects.fields import GenerationBody
from caravan.server.errors import ApiError, Json
from caravan.server.models import ServedModel


class NamedSchema(Struct):
    schema: Json | None = None


class Format(Struct):
    """Chat nests the schema in `json_schema`; Responses, Messages and llama-server do not."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: Json | None = None

    def constraint(self, field: str) -> Constraint | None:
        if self.type == "text":
            return None
        schema = self.json_schema.schema if self.json_schema else self.schema
        if schema is None and self.type == "json_schema":
            raise ApiError("the type json_schema needs a schema", field)
        if schema is None or (not schema and self.type == "json_object"):
            return Constraint("json_object", None, field)
        return Constraint("json_schema", schema, field)


class StructuredOutputs(Struct):
    json: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: None = None


class ConstrainedBody(GenerationBody, kw_only=True):
    synonyms: ClassVar[dict[str, str]] = {
        "max_completion_tokens": "max_tokens",
        "n_predict": "max_tokens",
        "n_cmpl": "n",
    }

    response_format: Format | None = None
    json_schema: Json | None = None
    grammar: str = ""
    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None

    def constraint(self) -> Constraint | None:
        nested = self.structured_outputs or StructuredOutputs()
        spellings: list[tuple[Any, Any, str]] = [
            ("json_schema", self.json_schema, "json_schema"),
            ("json_schema", self.guided_json, "guided_json"),
            ("json_schema", nested.json, "structured_outputs.json"),
            ("json_object", nested.json_object or None, "structured_outputs.json_object"),
            ("regex", self.guided_regex, "guided_regex"),
            ("regex", nested.regex, "structured_outputs.regex"),
            ("choice", self.guided_choice, "guided_choice"),
            ("choice", nested.choice, "structured_outputs.choice"),
            ("grammar", self.grammar or None, "grammar"),
            ("grammar", self.guided_grammar, "guided_grammar"),
            ("grammar", nested.grammar, "structured_outputs.grammar"),
        ]
        given = [
            Constraint(kind, _schema(value, field) if kind == "json_schema" else value, field)
            for kind, value, field in spellings
            if value is not None
        ]
        asked = self.response_format
        if asked and (formatted := asked.constraint("response_format")):
            given.append(formatted)
        if len(given) > 1:
            raise ApiError(f"cannot be combined with {given[1].field}", given[0].field)
        return given[0] if given else None

    def raw_grammar(self, model: ServedModel) -> str | None:
        """The grammar for the reply to a raw prompt, which no chat template has made."""
        assert model.chat is not None
        return model.chat.compile(constraint) if (constraint := self.constraint()) else None


# For the routes that have one choice, and a spelling of their own for structured output.
ONLY_ELSEWHERE: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        set(ConstrainedBody.__struct_fields__) - set(GenerationBody.__struct_fields__), ()
    ),
    "grammar": ("",),
    "response_format": ({"type": "text"},),
    "n": (1,),
    "n_cmpl": (1,),
}


def _schema(value: Json | str, field: str) -> Json:
    if (schema := json_object(value) if isinstance(value, str) else value) is None:
        raise ApiError("is not a JSON schema", field)
    return schema
