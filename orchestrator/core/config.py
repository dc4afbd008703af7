"""What every configuration class builds on."""

import difflib
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema, field_validator
from pydantic.fields import FieldInfo
from pydantic_core import core_schema

from orchestrator.core.values import as_text, flatten, is_number, plain

TIME_UNITS = {"ms": 0.001, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600}
TIME_UNITS |= {"d": 86400, "day": 86400}
TIME_PART = r"(\d+\.?\d*|\.\d+)\s*(ms|sec(?:ond)?|min(?:ute)?|hour|day|[smhd])s?\s*"
SIZE_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
SIZE_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


class Section(BaseModel):
    """A group of keys. Unknown ones are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _no_boolean_for_a_number(cls, value: Any, info: Any) -> Any:
        if type(value) is bool and is_number(cls.model_fields[info.field_name].default):
            raise ValueError("must be a number")
        return value


def seconds(value: Any) -> float:
    """`90s`, `20m`, `1h30m` or a number of seconds."""
    if is_number(value) and value > 0:
        return float(value)
    if isinstance(value, str) and len(value) < 50 and re.fullmatch(f"({TIME_PART})+", value.strip()):
        total = sum(float(amount) * TIME_UNITS[unit] for amount, unit in re.findall(TIME_PART, value))
        if total > 0:
            return total
    raise ValueError("must be a time above zero, such as 90s, 20m or 8h")


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _hours(value: Any) -> Any:
    return seconds(value) / 3600 if isinstance(value, str) and re.search("[a-df-z]", value) else _number(value)


def size(value: Any) -> int:
    if is_number(value) and 2**20 <= value < 2**60:
        return int(value)
    match = re.fullmatch(r"(\d+\.?\d*)\s*([kmgt]i?)b?", value.strip().lower()) if isinstance(value, str) else None
    if not match:
        raise ValueError("must be a size with its unit, such as 512MB or 24GiB")
    return int(float(match[1]) * SIZE_UNITS[match[2]])


def listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _dotted(value: Any) -> Any:
    return flatten(value) if isinstance(value, dict) else value


SCALAR = WithJsonSchema({"type": ["string", "number", "boolean"]})
AMOUNT = WithJsonSchema({"type": ["string", "number"]})

Text = Annotated[str, BeforeValidator(as_text), SCALAR]
Texts = Annotated[
    list[Text], BeforeValidator(listed), WithJsonSchema({"type": ["array", "string"], "items": SCALAR.json_schema})
]
TextMap = Annotated[dict[str, Text], BeforeValidator(_dotted), WithJsonSchema({"type": "object"})]
StepMap = Annotated[
    dict[str, Annotated[int, Field(ge=0, lt=2**62)]], BeforeValidator(_dotted), WithJsonSchema({"type": "object"})
]
FreeMap = Annotated[dict[str, Any], BeforeValidator(plain)]
Seconds = Annotated[float, BeforeValidator(seconds), AMOUNT]
NOT_BOOLEAN = BeforeValidator(_number)  # for a key whose default is no number
Hours = Annotated[float, Field(gt=0), BeforeValidator(_hours), AMOUNT]
Size = Annotated[int, BeforeValidator(size), AMOUNT]
Seed = Annotated[int, Field(ge=0, lt=2**32)]


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and "." not in value


@dataclass(frozen=True)
class OneOf:
    """Marks a key that holds a name from a table, or else a section of the `other` kind."""

    names: Collection[str]
    other: type[Section] | None = None

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        name = core_schema.literal_schema(list(self.names))
        if not self.other:
            return name
        forms = {"[name]": name, "[section]": handler(self.other)}  # in brackets, they stay out of error messages
        return core_schema.tagged_union_schema(forms, lambda x: "[name]" if _is_name(x) else "[section]")


def key(default: Any, description: str, **rules: Any) -> Any:
    """A documented key. `...` makes it required."""
    if default in ([], {}):  # pydantic would deep-copy it for every trial
        return Field(default_factory=type(default), description=description, **rules)
    return Field(default, description=description, **rules)


def section(kind: type[BaseModel]) -> Any:
    """A subsection that may be left out."""
    return Field(default_factory=kind)


def keys_of(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every key of a configuration class, dotted."""
    for name, field in model.model_fields.items():
        dotted = prefix + (field.alias or name)
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from keys_of(field.annotation, dotted + ".")
        else:
            yield dotted, field


def nearest(word: str, options: Iterable[str]) -> str:
    """A sentence that offers the closest option, or nothing."""
    options = list(options)
    last = word.rpartition(".")[2]
    close = difflib.get_close_matches(word[:200], options, 1, 0.85)
    close = close or [option for option in options if option.rpartition(".")[2] == last][:1]
    close = close or difflib.get_close_matches(word[:200], options, 1, 0.6)
    return f" Did you mean {close[0]}?" if close else ""
