"""Messages to bytes and back, in JSON or MessagePack."""

import re
from codecs import BOM_UTF8
from functools import lru_cache
from typing import get_args

import msgspec

from broker.messages.fields import NO_DOT_IN_ID, PATTERN_MEANINGS
from broker.messages.job import After, Parents
from broker.messages.requests import MAX_REQUEST_BYTES, TOO_LARGE, Query, Request, Submit
from broker.messages.states import Code, Refusal

JSON = "application/json"
MSGPACK = "application/msgpack"

_TYPES = {kind.__struct_config__.tag for kind in get_args(Request)}
# The types of request that change something.
COMMANDS = _TYPES - {kind.__struct_config__.tag for kind in get_args(Query)}
_MSGPACK_NAMES = (MSGPACK, "application/x-msgpack", "application/vnd.msgpack")
_JSON_REQUESTS = msgspec.json.Decoder(Request)
_MSGPACK_REQUESTS = msgspec.msgpack.Decoder(Request)
# A request of over so many bytes may have a long `after`.
_LONG_AFTER = 8 * 1024
_BARE_NUMBER = re.compile(r"got `(int|float)` - at `\S*\.(memory\w*|walltime)`")


class _Named(msgspec.Struct):
    job_id: str | None = None


class _Typed(msgspec.Struct):
    type: str


def encoding(content_type: str | None) -> str:
    """JSON or MSGPACK, whichever a message with this `content_type` is in."""
    return MSGPACK if (content_type or "").partition(";")[0].strip().lower() in _MSGPACK_NAMES else JSON


def encode(message: object, content_type: str = JSON) -> bytes:
    if content_type == MSGPACK:
        # Times go as text, as in JSON, so that one schema serves both and no extension type is needed.
        return msgspec.msgpack.encode(msgspec.to_builtins(message))
    return msgspec.json.encode(message)


def decode_request(body: bytes, content_type: str = JSON) -> Request:
    """Raises an `invalid` Refusal that names the field and the cause."""
    if len(body) > MAX_REQUEST_BYTES:
        raise Refusal(Code.INVALID, TOO_LARGE)
    try:
        request = _decode(body, content_type == MSGPACK)
    except msgspec.ValidationError as error:
        raise Refusal(Code.INVALID, _plainly(str(error))) from None
    except (ValueError, RecursionError) as error:
        raise unreadable(content_type, error) from None
    return request


def unreadable(content_type: str, error: ValueError | RecursionError) -> Refusal:
    cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
    return Refusal(Code.INVALID, f"the body cannot be read as {content_type}: {cause[:200]}")


def _decode(body: bytes, msgpack: bool) -> Request:
    body = body if msgpack else body.removeprefix(BOM_UTF8)
    request: Request
    if len(body) > _LONG_AFTER and b"after" in body and (submit := _with_long_after(body, msgpack)):
        return submit
    try:
        request = (_MSGPACK_REQUESTS if msgpack else _JSON_REQUESTS).decode(body)
    except msgspec.ValidationError as error:
        if "got `float`" not in str(error):
            raise
        # JSON Schema counts a number such as `2.0` as an integer, and some languages write every number that
        # way.
        plain = msgspec.msgpack.decode(body) if msgpack else msgspec.json.decode(body)
        request = msgspec.convert(_with_integers(plain), Request)
    return request


def _with_long_after(body: bytes, msgpack: bool) -> Submit | None:
    """Decode a submit and its `after` apart. Returns None where the plain way is needed, as for any error.

    The jobs of one stage of a pipeline all name the same thousands of parents, which are then checked once.
    """
    form = msgspec.msgpack if msgpack else msgspec.json
    try:
        fields = form.decode(body, type=dict[str, msgspec.Raw])
        job = form.decode(fields["job"], type=dict[str, msgspec.Raw])
        after = _after(bytes(job.pop("after")), msgpack)
        request: Request = (_MSGPACK_REQUESTS if msgpack else _JSON_REQUESTS).decode(
            form.encode({**fields, "job": job})
        )
    except (KeyError, ValueError, RecursionError):
        return None
    if not isinstance(request, Submit):
        return None
    request.job.after = list(after)
    return request


@lru_cache(4)
def _after(encoded: bytes, msgpack: bool) -> list[After]:
    after: list[After] = (msgspec.msgpack if msgpack else msgspec.json).decode(encoded, type=Parents)
    return after


def _with_integers(value: object) -> object:
    if isinstance(value, dict):
        return {key: _with_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_integers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def named_job(body: bytes, content_type: str) -> str | None:
    """The `job_id` of a request that is otherwise wrong, so that its refusal can be matched to it."""
    try:
        if content_type == MSGPACK:
            job_id = msgspec.msgpack.decode(body, type=_Named).job_id
        else:
            job_id = msgspec.json.decode(body.removeprefix(BOM_UTF8), type=_Named).job_id
    except (ValueError, RecursionError):
        return None
    return job_id and job_id[:256]


def named_type(body: bytes) -> str:
    """The `type` of a JSON request that is otherwise wrong, or "unknown"."""
    try:
        kind = msgspec.json.decode(body.removeprefix(BOM_UTF8), type=_Typed).type
    except (ValueError, RecursionError):
        return "unknown"
    return kind if kind in _TYPES else "unknown"


def _plainly(message: str) -> str:
    if "matching regex" in message and message.endswith(".job_id`"):
        message += f". {NO_DOT_IN_ID}"
    for pattern, meaning in PATTERN_MEANINGS.items():
        message = message.replace(f"`str` matching regex {pattern!r}", meaning)
    if _BARE_NUMBER.search(message):
        message += ": give a unit, as in 8G or 90m, because schedulers differ on a bare number"
    # The message quotes unknown field names, which can be of any length.
    return message if len(message) < 1000 else f"{message[:500]}…{message[-300:]}"
