"""Turning a call's path, query string and body into a request's JSON, which is then decoded as over AMQP."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct, inspect

from broker.amqp import codec
from broker.messages.http import MAX_BATCH
from broker.messages.states import Code, Refusal
from broker.web.routes import Route

T = TypeVar("T")
Pairs = Iterable[tuple[str, str]]

_BOOLEANS = {"true": True, "1": True, "": True, "false": False, "0": False}


class _Batch(Struct, forbid_unknown_fields=True):
    jobs: list[Raw]


def request_json(route: Route, path: Mapping[str, str], query: Pairs, body: bytes) -> bytes:
    """Raises an `invalid` Refusal. Values in the body are copied as raw JSON, to be decoded later."""
    fields: dict[str, Any]
    if route.method == "GET":
        fields = query_fields(route.request, query)
    else:
        refuse_query(query)
        if route.body_field:
            fields = {route.body_field: _decode(body, Raw)}
        else:
            fields = dict(_decode(body.strip() or b"{}", dict[str, Raw]))
    return _with({"type": route.request.__struct_config__.tag, **path}, fields)


def batch_items(body: bytes) -> list[bytes]:
    items = _decode(body, _Batch).jobs
    if len(items) > MAX_BATCH:
        raise Refusal(Code.INVALID, f"`jobs` has {len(items):,} entries; a batch takes up to {MAX_BATCH:,}")
    return [bytes(item) for item in items]


def submit_json(item: bytes) -> bytes:
    """An entry of a batch is a `submit` request that may leave out its `type`."""
    return _with({"type": "submit"}, _decode(item, dict[str, Raw]))


def refuse_query(query: Pairs) -> None:
    for name, _ in query:
        raise Refusal(Code.INVALID, f"this route takes no `{name[:100]}` in its query string")


def options(kind: type[T], query: Pairs) -> T:
    """Read a query string that is not part of a request."""
    try:
        return msgspec.convert(query_fields(kind, query), kind)
    except msgspec.ValidationError as error:
        raise Refusal(Code.INVALID, str(error)) from None


def query_fields(kind: type, query: Pairs) -> dict[str, Any]:
    """Give each value its field's type. One that does not fit stays text, for the decoder to refuse."""
    types, fields = _field_types(kind), dict[str, Any]()
    for name, text in query:
        match types.get(name):
            case inspect.CollectionType():
                fields.setdefault(name, []).append(text)
            case inspect.DictType():
                key, equals, value = text.partition("=")
                if not equals or fields.setdefault(name, {}).setdefault(key, value) != value:
                    raise Refusal(Code.INVALID, f"`{name}` takes KEY=VALUE, once for each key")
            case _ if name in fields:
                raise Refusal(Code.INVALID, f"`{name[:100]}` is given twice")
            case inspect.IntType() if re.fullmatch(r"-?[0-9]{1,18}", text):
                fields[name] = int(text)
            case inspect.BoolType():
                fields[name] = _BOOLEANS.get(text.lower(), text)
            case inspect.DateTimeType():
                # The `+` of a zone arrives as a space, unless the sender has percent-encoded it.
                fields[name] = re.sub(r" (?=\d\d:?\d\d$)", "+", text)
            case _:
                fields[name] = text
    return fields


@cache
def _field_types(kind: type) -> dict[str, inspect.Type]:
    struct = inspect.type_info(kind)
    assert isinstance(struct, inspect.StructType)
    return {field.encode_name: _bare(field.type) for field in struct.fields}


def _bare(kind: inspect.Type) -> inspect.Type:
    """The type without its description, and without the None of an optional field."""
    if isinstance(kind, inspect.Metadata):
        return _bare(kind.type)
    return _bare(kind.types[0]) if isinstance(kind, inspect.UnionType) else kind


def _with(fixed: Mapping[str, Any], fields: Mapping[str, Any]) -> bytes:
    for name in fixed.keys() & fields.keys():
        given = fields[name]
        if (_decode(bytes(given), object) if isinstance(given, Raw) else given) != fixed[name]:
            raise Refusal(Code.INVALID, f"`{name}` differs from what the route says, {fixed[name]!r}")
    return msgspec.json.encode({**fixed, **fields})


def _decode(body: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(body.removeprefix(BOM_UTF8), type=kind)
    except msgspec.ValidationError as error:
        raise Refusal(Code.INVALID, str(error)[:500]) from None
    except (ValueError, RecursionError) as error:
        raise codec.unreadable(codec.JSON, error) from None
