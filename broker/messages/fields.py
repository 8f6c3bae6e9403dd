"""The base structs and constrained field types that every message is made of."""

import os
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from broker.messages import units

# Python's `$` lets a trailing newline through, and JSON Schema has no `\Z`.
_END = r"$(?!\n)"
_ID = r"^[A-Za-z0-9][A-Za-z0-9_-]*" + _END
_NO_NUL = r"^[^\x00]*$"
_LINE = r"^[^\x00-\x1f\x7f]*" + _END
_WORD = r"^[A-Za-z0-9_][A-Za-z0-9_.@+-]*" + _END
_VARIABLE = r"^[A-Za-z_][A-Za-z0-9_]*" + _END
_MODULE = r"^[A-Za-z0-9_][A-Za-z0-9_./@+-]*" + _END

# Error messages use these descriptions when a value does not match a pattern.
PATTERN_MEANINGS = {
    _ID: "letters, digits, `_` and `-`, starting with a letter or digit",
    _NO_NUL: "text without a NUL character",
    _LINE: "one line of text without control characters",
    _WORD: "one word of letters, digits and `_.@+-`",
    _MODULE: "one module's name: letters, digits and `_./@+-`",
    _VARIABLE: "a variable name: letters, digits and `_`, not starting with a digit",
}
NO_DOT_IN_ID = (
    "An id cannot hold a dot, because dots separate the words of its events' routing keys. "
    "Put a name such as NA12878.chr1 in the job's `name`"
)

MAX_INDEX = 2**31 - 2

JobId = Annotated[str, Meta(pattern=_ID, max_length=128)]
Name = Annotated[str, Meta(pattern=_ID, max_length=32)]
Text = Annotated[str, Meta(pattern=_NO_NUL)]
ShortText = Annotated[str, Meta(pattern=_NO_NUL, max_length=512)]
Line = Annotated[str, Meta(pattern=_LINE, min_length=1, max_length=1024)]
Key = Annotated[str, Meta(pattern=_LINE, min_length=1, max_length=128)]
Word = Annotated[str, Meta(pattern=_WORD, max_length=256)]
Variable = Annotated[str, Meta(pattern=_VARIABLE, max_length=256)]
Module = Annotated[str, Meta(pattern=_MODULE, max_length=256)]
Count = Annotated[int, Meta(ge=1, le=10_000_000)]
Amount = Annotated[int, Meta(ge=0, le=10_000_000)]
Index = Annotated[int, Meta(ge=0, le=MAX_INDEX)]
Time = Annotated[datetime, Meta(tz=True)]
Labels = Annotated[dict[Key, ShortText], Meta(max_length=64)]
# `units` parses these. A struct with such a field rewrites it in a canonical form, so equal jobs hash alike.
Size = Annotated[str, Meta(max_length=64, examples=["8G", "512MiB"], extra_json_schema=units.SIZE_SCHEMA)]
Duration = Annotated[
    str, Meta(max_length=64, examples=["01:30:00", "1h30m", "PT90M"], extra_json_schema=units.DURATION_SCHEMA)
]


def doc(description: str) -> Meta:
    return Meta(description=description)


def to_builtins(value: object) -> Any:
    """Return the value as JSON would carry it. Paths and mappings such as `os.environ` are allowed."""
    return msgspec.to_builtins(value, enc_hook=_plain)


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"JSON has no form for {type(value).__name__}")


def _naming_wrong_types(check: Callable[[Struct], None]) -> Callable[[Struct], None]:
    """Wrap a `__post_init__`. msgspec checks types when it decodes, but not when Python code makes a struct.

    So a check can trip over a value of the wrong type. The fields are then read as the broker would read
    them, which either converts the value or says which field is wrong.
    """

    def __post_init__(self: Struct) -> None:
        try:
            return check(self)
        except (AttributeError, TypeError):
            pass
        for field in msgspec.structs.fields(self):
            try:
                setattr(self, field.name, msgspec.convert(to_builtins(getattr(self, field.name)), field.type))
            except (TypeError, ValueError) as error:
                raise ValueError(f"`{field.name}`: {error}".replace("`$", f"`{field.name}")) from None
        return check(self)

    return __post_init__


class Strict(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """The base of what producers send. A misspelt field is refused, never ignored."""

    def __init_subclass__(cls) -> None:
        if check := cls.__dict__.get("__post_init__"):
            cls.__post_init__ = _naming_wrong_types(check)  # type: ignore[attr-defined]


class Open(Struct, omit_defaults=True):
    """The base of what the broker sends. Readers ignore unknown fields, and unknown values are left out."""
