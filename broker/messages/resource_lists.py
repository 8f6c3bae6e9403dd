"""Named resources as `qsub -l` takes them, for the PBS and Torque sections."""

import re
from collections.abc import Collection, Mapping
from typing import Annotated

from msgspec import Meta

from broker.messages.fields import Key, Line

SiteResources = Annotated[dict[Key, Line | Annotated[int, Meta(ge=0, le=2**53)] | bool], Meta(max_length=64)]

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")
# Other characters are refused, because they could start another resource, another chunk or a quoted string.
_JOB_VALUE = re.compile(r"[A-Za-z0-9_.@/%:+=-]+")
_CHUNK_VALUE = re.compile(r"[A-Za-z0-9_.@/%-]+")


def check_resources(
    resources: Mapping[str, object], typed: Collection[str], *, in_chunk: bool = False
) -> None:
    """Validate names and values. The resources in `typed` are refused, because they have their own fields."""
    pattern, signs = (_CHUNK_VALUE, "_.@/%-") if in_chunk else (_JOB_VALUE, "_.@/%:+=-")
    for name, value in resources.items():
        if not _NAME.fullmatch(name):
            raise ValueError(
                f"`resources`: {name[:80]!r} must be a letter, then up to 63 letters, digits, `_` or `-`"
            )
        if name.lower() in typed:
            raise ValueError(f"`resources`: {name!r} has a field of its own; use that")
        if not pattern.fullmatch(str(value)):
            raise ValueError(f"`resources.{name}` may hold only letters, digits and `{signs}`")
