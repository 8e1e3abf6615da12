"""Ordinary pydantic models."""

import datetime
import enum
import ipaddress
import uuid
from collections import Counter, deque
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
from pydantic import BaseModel, Field, StringConstraints
from pydantic.json_schema import GenerateJsonSchema

Digits = Annotated[str, StringConstraints(pattern=r"^\d{1,3}$")]


class WithDecimalPatterns(GenerateJsonSchema):
    """By default, the schema of a decimal allows any string."""

    def get_decimal_pattern(self, schema):
        return self.build_decimal_pattern(schema)


class Colour(enum.StrEnum):
    RED = "red"
    GREEN = "green"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 12


class Pair(NamedTuple):
    digits: Digits
    count: int = 0


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    value: Digits


class Dog(BaseModel):
    kind: Literal["dog", "puppy"] = "dog"
    value: int


class Tree(BaseModel):
    leaf: bool
    left: "Tree | None" = Field(None, description="A note beside a reference")


class Extras(BaseModel, extra="allow"):
    a: bool


class Choices(BaseModel):
    a: Colour = Colour.RED
    b: Level | None
    c: Literal["auto", 1, None, True]
    d: Annotated[Cat | Dog, Field(discriminator="kind")]
    e: Cat | list[int] | float
    f: Tree
    g: Any


class Containers(BaseModel):
    a: set[int]
    b: Annotated[frozenset[Colour], Field(min_length=2)]
    c: tuple[Digits, int, bool]
    d: Annotated[tuple[int, ...], Field(max_length=2)]
    e: tuple[()]
    f: Pair
    g: deque[bool]
    h: Extras


class Mappings(BaseModel):
    a: dict[str, Digits]
    b: Annotated[dict[Colour, int], Field(min_length=1, max_length=2)]
    c: dict[Level, bool]
    d: Annotated[dict[uuid.UUID, None], Field(max_length=1)]
    e: dict[Annotated[str, StringConstraints(pattern="^k+$", max_length=3)], Digits]
    f: Counter[str]


class Numbers(BaseModel):
    a: Annotated[int, Field(ge=-(2**63), le=2**63 - 1)]
    b: Annotated[int, Field(gt=2**64 - 3, lt=2**64)]
    c: Annotated[float, Field(gt=0, lt=0.5)]
    d: Annotated[float, Field(ge=1e-30, le=2e-30)]
    e: Annotated[int, Field(multiple_of=7, ge=1, le=99)]
    f: pydantic.FiniteFloat
    g: pydantic.NegativeInt
    h: Decimal
    i: Fraction


class Times(BaseModel):
    a: datetime.date
    b: datetime.datetime
    c: datetime.time
    d: datetime.timedelta
    e: pydantic.AwareDatetime


class Strings(BaseModel):
    a: uuid.UUID
    b: pydantic.UUID4
    c: pydantic.HttpUrl
    d: pydantic.AnyUrl
    e: pydantic.IPvAnyAddress
    f: ipaddress.IPv6Address
    g: ipaddress.IPv4Interface
    h: pydantic.Base64Bytes
    i: Path
    j: pydantic.SecretStr
    k: Annotated[str, StringConstraints(min_length=2, max_length=4, pattern=r"(?i)^\p{L}é")]


class Pet(pydantic.RootModel):
    root: Annotated[Cat | Dog, Field(discriminator="kind")]


MODELS = [Choices, Containers, Mappings, Numbers, Times, Strings, Pet]
