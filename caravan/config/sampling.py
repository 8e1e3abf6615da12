"""A model's default sampling settings, from the config or from its GGUF."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any

from pydantic import Field, create_model, field_validator

from caravan.cluster.sampling.order import completed, read_order
from caravan.cluster.sampling.settings import MAX_BREAKERS, TUNABLES
from caravan.config.fields import Integer, Number, Section, SettingError, Text


def _tunable_fields() -> Iterator[tuple[str, Any]]:
    for name, (kind, tunable) in TUNABLES.items():
        number = Integer if kind is int else Number
        yield name, (number | None, Field(None, ge=tunable.low, le=tunable.high))


_Tunables: Any = create_model("_Tunables", __base__=Section, **dict(_tunable_fields()))


class SamplingDefaults(_Tunables):  # type: ignore[misc]
    """What a request gets for the sampling fields that it leaves out."""

    # These have other limits here than in a request.
    temperature: Annotated[Number, Field(ge=0)] | None = None
    top_p: Annotated[Number, Field(gt=0, le=1)] | None = None
    repeat_penalty: Annotated[Number, Field(gt=0)] | None = None

    dry_sequence_breakers: Annotated[list[Text], Field(max_length=MAX_BREAKERS)] | None = None
    samplers: list[str] | None = None

    @field_validator("samplers", mode="before")
    @classmethod
    def _read_order(cls, value: object) -> object:
        if not isinstance(value, str | list | tuple):
            return value
        try:
            return list(read_order(value if isinstance(value, str) else map(str, value)))
        except ValueError as error:
            raise SettingError(str(error)) from None

    @classmethod
    def recommended(cls, metadata: Mapping[str, str]) -> dict[str, Any]:
        """What a GGUF's `general.sampling` keys set."""
        found: dict[str, Any] = {}
        for name, (_, tunable) in TUNABLES.items():
            # A value out of range is llama.cpp's way to say "off", such as a top_k of -1.
            with suppress(KeyError, ValueError):
                value = float(metadata[f"general.sampling.{tunable.gguf_key}"])
                found |= cls.model_validate({name: value}).model_dump(exclude_none=True)
        with suppress(KeyError, ValueError):
            # Only the order is taken, so that a file cannot turn off what a request asks for.
            order = read_order(metadata["general.sampling.sequence"].split(";"))
            found["samplers"] = list(completed(order))
        return found
