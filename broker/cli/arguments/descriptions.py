"""Takes an option's help from the field of the request that it sets, so that the text is written once."""

from cyclopts import Parameter
from msgspec import Meta, Struct


def described(struct: type[Struct], field: str) -> Parameter:
    """Return the field's description as help. Put it in the option's `Annotated`."""
    metadata = struct.__annotations__[field].__metadata__
    return Parameter(help=" ".join(m.description for m in metadata if isinstance(m, Meta) and m.description))
