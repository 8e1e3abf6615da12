"""What the sections of the config are made of."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class SettingError(ValueError):
    """A fault in one setting, found by a validator of the section that holds it."""

    def __init__(self, message: str, *path: str | int) -> None:
        super().__init__(message)
        self.path = path


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):  # YAML's yes and no would pass as 1 and 0
        raise ValueError("should be a number")
    return value


def _lowered(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


Integer = Annotated[int, BeforeValidator(_not_boolean), Field(lt=2**31)]
Number = Annotated[float, BeforeValidator(_not_boolean), Field(allow_inf_nan=False)]
Count = Annotated[Integer, Field(ge=1)]
Text = Annotated[str, Field(min_length=1)]
AnyCase = BeforeValidator(_lowered)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
