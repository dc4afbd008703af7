"""Provides the base class, the value types and the helpers with which every configuration class is written."""

import difflib
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
)
from pydantic.fields import FieldInfo
from pydantic_core import CoreSchema, core_schema

from orchestrator.core.values import as_text, flatten, is_number, to_plain

SECONDS_PER_UNIT = {
    "ms": 0.001,
    "s": 1,
    "sec": 1,
    "second": 1,
    "m": 60,
    "min": 60,
    "minute": 60,
    "h": 3600,
    "hour": 3600,
    "d": 86400,
    "day": 86400,
}
AMOUNT_OF_TIME = r"(\d+\.?\d*|\.\d+)\s*(ms|sec(?:ond)?|min(?:ute)?|hour|day|[smhd])s?\s*"
LONGEST_TIME_TEXT = 49  # characters, which keeps the pattern above from backtracking for long
BYTES_PER_UNIT = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


class Section(BaseModel):
    """A group of keys in a spec. Unknown keys are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_boolean_for_number(cls, value: object, info: ValidationInfo) -> object:
        """Refuse `true` for a key whose default is a number, since pydantic would read it as 1."""
        if type(value) is bool and is_number(cls.model_fields[str(info.field_name)].default):
            raise ValueError("must be a number")
        return value


def parse_seconds(value: Any) -> float:
    """Return the seconds in a time such as `90s`, `20m` or `1h30m`. A plain number is taken as seconds.

    Raises ValueError for any other value, and for a time that is not above zero.
    """
    if is_number(value) and value > 0:
        return float(value)
    is_short_text = isinstance(value, str) and len(value) <= LONGEST_TIME_TEXT
    if is_short_text and re.fullmatch(f"({AMOUNT_OF_TIME})+", value.strip()):
        total = sum(float(amount) * SECONDS_PER_UNIT[unit] for amount, unit in re.findall(AMOUNT_OF_TIME, value))
        if total > 0:
            return total
    raise ValueError("must be a time above zero, such as 90s, 20m or 8h")


def _refuse_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _parse_hours(value: object) -> object:
    """Turn a time with a unit into hours, and leave a plain number as it is."""
    has_unit = isinstance(value, str) and re.search("[a-df-z]", value)  # an "e" may be an exponent
    return parse_seconds(value) / 3600 if has_unit else _refuse_boolean(value)


def parse_size(value: Any) -> int:
    """Return the bytes in a size such as `512MB` or `24GiB`. A plain number is taken as bytes, from 1 MiB up.

    Raises ValueError for any other value.
    """
    if is_number(value) and 2**20 <= value < 2**60:
        return int(value)
    if isinstance(value, str):
        match = re.fullmatch(r"(?P<amount>\d+\.?\d*)\s*(?P<unit>[kmgt]i?)b?", value.strip().lower())
        if match:
            return int(float(match["amount"]) * BYTES_PER_UNIT[match["unit"]])
    raise ValueError("must be a size with its unit, such as 512MB or 24GiB")


def as_list(value: Any) -> Any:
    """Wrap a single value in a list, and leave a list or a tuple as it is."""
    return value if isinstance(value, list | tuple) else [value]


def _flatten_mapping(value: object) -> object:
    return flatten(value) if isinstance(value, dict) else value


# What editors are told that a key accepts.
SCALAR = WithJsonSchema({"type": ["string", "number", "boolean"]})
AMOUNT = WithJsonSchema({"type": ["string", "number"]})
MAPPING = WithJsonSchema({"type": "object"})

NOT_BOOLEAN = BeforeValidator(_refuse_boolean)  # for a numeric key whose default is no number

Text = Annotated[str, BeforeValidator(as_text), SCALAR]  # any scalar, as it was typed
Texts = Annotated[  # a list of those, or a single one
    list[Text], BeforeValidator(as_list), WithJsonSchema({"type": ["array", "string"], "items": SCALAR.json_schema})
]
TextMap = Annotated[dict[str, Text], BeforeValidator(_flatten_mapping), MAPPING]
StepMap = Annotated[dict[str, Annotated[int, Field(ge=0, lt=2**62)]], BeforeValidator(_flatten_mapping), MAPPING]
FreeMap = Annotated[dict[str, Any], BeforeValidator(to_plain)]  # any keys with any values
Seconds = Annotated[float, BeforeValidator(parse_seconds), AMOUNT]
Hours = Annotated[float, Field(gt=0), BeforeValidator(_parse_hours), AMOUNT]
Size = Annotated[int, BeforeValidator(parse_size), AMOUNT]
Seed = Annotated[int, Field(ge=0, lt=2**32)]


@dataclass(frozen=True)
class OneOf:
    """Marks a key that holds one of several names.

    Attributes:
        other: The section that the key may hold in place of a name.
        accepts: A test for further names that are too slow to list beforehand, such as those of plugins.
            If it is given, `other` is ignored.
    """

    names: Collection[str]
    other: type[Section] | None = None
    accepts: Callable[[str], bool] | None = None

    def __get_pydantic_core_schema__(self, source: object, handler: GetCoreSchemaHandler) -> CoreSchema:
        """Tell pydantic to allow a listed name, and also a name that passes `accepts` or a section of type `other`."""
        name_schema = core_schema.literal_schema(list(self.names))
        if self.accepts:
            return core_schema.no_info_wrap_validator_function(self._accept_further_name, name_schema)
        if not self.other:
            return name_schema
        # A tagged union reports only the errors of the form that was written. Pydantic puts the tag into an error's
        # location, and the brackets make spec/validation.py leave it out of the key that the message names.
        forms = {"[name]": name_schema, "[section]": handler(self.other)}
        return core_schema.tagged_union_schema(forms, _tag_of)

    def _accept_further_name(self, value: object, check_listed_names: Callable[[object], object]) -> object:
        """Let a name through if it passes `accepts`. Any other value must be one of the listed names."""
        if self.accepts and isinstance(value, str) and self.accepts(value):
            return value
        return check_listed_names(value)


def _tag_of(value: object) -> str:
    """Return the tag of the form in which a OneOf key was written: "[name]" or "[section]".

    A text with a dot is the path of a class, which is the short form of a section.
    """
    is_name = isinstance(value, str) and "." not in value
    return "[name]" if is_name else "[section]"


def key(default: Any, description: str, **rules: Any) -> Any:
    """Declare a documented key. A default of `...` makes it required, and `rules` are those of pydantic's Field."""
    if default in ([], {}):  # pydantic would deep-copy it for every trial
        return Field(default_factory=type(default), description=description, **rules)
    return Field(default, description=description, **rules)


def section(kind: type[BaseModel]) -> Any:
    """Declare a subsection that may be left out."""
    return Field(default_factory=kind)


def keys_of(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield every dotted key of a configuration class and its subsections, with its field."""
    for name, field in model.model_fields.items():
        dotted = prefix + (field.alias or name)
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from keys_of(field.annotation, dotted + ".")
        else:
            yield dotted, field


def did_you_mean(word: str, options: Iterable[str]) -> str:
    """Return a sentence that offers the option closest to a misspelt word, with a leading space, or an empty text.

    A near spelling comes first, then the same name in another section, and then a more distant spelling.
    """
    options = list(options)
    start = word[:200]  # comparing a very long text would be slow
    last_name = word.rpartition(".")[2]
    matches = difflib.get_close_matches(start, options, n=1, cutoff=0.85)
    if not matches:
        matches = [option for option in options if option.rpartition(".")[2] == last_name]
    if not matches:
        matches = difflib.get_close_matches(start, options, n=1, cutoff=0.6)
    return f" Did you mean {matches[0]}?" if matches else ""
