"""One JSON Schema for each family of messages, in draft 7: AsyncAPI's dialect, and the most widely read."""

from typing import Any, NamedTuple, get_args

import msgspec

from broker.messages.events import Event
from broker.messages.replies import Reply
from broker.messages.requests import Request

from . import rules

Schema = dict[str, Any]
Kind = type[msgspec.Struct]


class Family(NamedTuple):
    name: str
    kinds: tuple[Kind, ...]
    description: str

    @property
    def file(self) -> str:
        return f"{self.name}.schema.json"


REQUESTS = Family(
    "request",
    get_args(Request),
    "What a producer sends. The broker also checks that no range ends below its start, the upper limits of "
    "sizes, durations and dates, limits in bytes, and the padding of base64.",
)
REPLIES = Family("reply", get_args(Reply), "What the broker answers. Ignore unknown fields and types.")
EVENTS = Family("event", get_args(Event), "What the broker announces. Ignore unknown fields and types.")
FAMILIES = (REQUESTS, REPLIES, EVENTS)


def tag(kind: Kind) -> str:
    return str(kind.__struct_config__.tag)


def document(family: Family) -> Schema:
    choices, definitions = msgspec.json.schema_components(
        family.kinds, ref_template="#/definitions/{name}", schema_hook=_anything
    )
    for kind in family.kinds:
        definitions[kind.__name__]["properties"]["type"] = {
            "description": f"Which {family.name} this is.",
            "type": "string",
            "const": tag(kind),
        }
    if family is REQUESTS:
        for name, conditions in rules.BY_STRUCT.items():
            definitions[name]["allOf"] = conditions
    else:
        for definition in definitions.values():
            _as_sent_by_the_broker(definition)
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": f"hpc-broker {family.name}",
        "description": family.description,
        "oneOf": list(choices),
        "definitions": portable(definitions),
    }


def _anything(kind: type) -> Schema:
    if kind is not object:
        raise NotImplementedError
    return {"description": "Any value."}


def _as_sent_by_the_broker(definition: Schema) -> None:
    """A later release may add fields, and an optional field is left out rather than null."""
    definition.pop("additionalProperties", None)
    for field in definition.get("properties", {}).values():
        if field.get("default", ...) is None:
            del field["default"]
            if "anyOf" not in field:
                continue  # It may be any value.
            field["anyOf"].remove({"type": "null"})
            if len(field["anyOf"]) == 1:
                field.update(field.pop("anyOf")[0])


def portable(value: Any) -> Any:
    if isinstance(value, list):
        return [portable(item) for item in value]
    if not isinstance(value, dict):
        return value
    schema = {key: portable(item) for key, item in value.items()}
    if isinstance(pattern := schema.get("pattern"), str):
        # Only Python's `$` needs this help, and the engines of Go and Rust have no lookahead.
        schema["pattern"] = pattern.removesuffix(r"(?!\n)")
    if schema.get("format") == "date-time":
        schema["pattern"] = rules.TIME  # Most validators take `format` for a mere note.
    if isinstance(choices := schema.get("enum"), list) and all(isinstance(item, str) for item in choices):
        schema["type"] = "string"  # Without it, code generators take the enum for any value.
    return schema
