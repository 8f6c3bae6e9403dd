"""The OpenAPI document, made from the table in broker/web/routes.py and the messages' JSON Schemas."""

import json
import re
from importlib.metadata import version
from typing import Any

import msgspec

from broker.messages import http, requests
from broker.messages.selection import Selection
from broker.web.routes import PREFIX, ROUTES, STATUSES, Route
from broker.web.streams import EVENT_ID

from . import json_schema
from .asyncapi import ANSWERS
from .json_schema import EVENTS, REPLIES, REQUESTS, Family, Kind, Schema, tag

_OPTIONS: dict[Kind, Kind] = {requests.Get: http.GetOptions, requests.Logs: http.LogsOptions}
_HTTP_REPLIES = Family("reply", (*REPLIES.kinds, *EVENTS.kinds), "")
_ERRORS = {
    **{
        status: " or ".join(f"`{c}`" for c in STATUSES if STATUSES[c] == status)
        for status in STATUSES.values()
    },
    408: "The body did not arrive in time",
    413: "The body is too large",
    429: "There are too many open streams",
}
_TENANT = {
    "name": "tenant",
    "in": "query",
    "description": "For an operator, or a JWT with several tenants: the tenant that the call is for.",
    "schema": {"type": "string"},
}
_LAST_EVENT_ID = [
    {
        "name": name,
        "in": where,
        "description": "Resume a stream after the event with this id.",
        "schema": {"type": "string", "pattern": f"^({EVENT_ID})?$"},
    }
    for name, where in (("Last-Event-ID", "header"), ("last_event_id", "query"))
]
_EVENT_STREAM = {"text/event-stream": {"schema": {"type": "string"}}}


def document() -> Schema:
    schemas = _schemas()
    paths: dict[str, Schema] = {}
    for method, path, operation in (
        *((route.method, route.path, _routed(route, schemas)) for route in ROUTES),
        *_others(schemas),
    ):
        operation["parameters"].append({"$ref": "#/components/parameters/tenant"})
        operation["responses"] |= {str(n): {"$ref": f"#/components/responses/{n}"} for n in sorted(_ERRORS)}
        paths.setdefault(PREFIX + path, {})[method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "hpc-broker",
            "version": version("hpc-broker"),
            "description": "Runs jobs on Slurm, PBS, Torque and Grid Engine clusters.",
        },
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "parameters": {"tenant": _TENANT},
            "responses": {str(n): _response(f"{_ERRORS[n]}.", _ref("Error")) for n in sorted(_ERRORS)},
            "schemas": schemas,
        },
    }


def _schemas() -> Schema:
    """A struct that both sides send has a looser schema in replies, whose name ends in `Sent`."""
    taken = json_schema.document(REQUESTS)["definitions"]
    sent = json_schema.document(_HTTP_REPLIES)["definitions"]
    renamed = {name: f"{name}Sent" for name in sent if name in taken}
    sent = {renamed.get(name, name): schema for name, schema in _relinked(sent, renamed).items()}
    own = {kind.__name__: _inline(kind) for kind in (http.Identity, http.Results)}
    return {**_relinked(taken, {}), **sent, **own}


def _relinked(schemas: Schema, renamed: dict[str, str]) -> Schema:
    def link(found: re.Match[str]) -> str:
        return f"#/components/schemas/{renamed.get(found[1], found[1])}"

    return dict(json.loads(re.sub(r"#/definitions/(\w+)", link, json.dumps(schemas))))


def _inline(kind: Kind) -> Schema:
    _, found = msgspec.json.schema_components(
        [kind], ref_template="#/components/schemas/{name}", schema_hook=lambda _: {}
    )
    return dict(json_schema.portable(found[kind.__name__]))


def _routed(route: Route, schemas: Schema) -> Schema:
    schema, in_path = schemas[route.request.__name__], re.findall(r"\{(\w+)\}", route.path)
    # These fields are alternatives to `job_id`, so a route for one job has no use for them.
    unused = {"labels", "job"} - {route.body_field} if "job_id" in in_path else set()
    if route.request is requests.Resume:
        unused = {"cluster", "tenant"} - {*in_path}
    fields = {name: field for name, field in schema["properties"].items() if name not in {"type", *unused}}
    parameters = [_parameter(name, fields.pop(name), "path") for name in in_path]
    several = sum(other.request is route.request for other in ROUTES) > 1
    name = tag(route.request) + (f"_{in_path[0].removesuffix('_id')}" if several and in_path else "")
    answer = _response("The reply.", _one_of(ANSWERS[route.request]))
    operation = _operation(name, schema["description"], parameters, answer)
    if route.method == "GET":
        if route.request in _OPTIONS:
            fields |= _inline(_OPTIONS[route.request])["properties"]
        parameters += [_parameter(name, field) for name, field in fields.items()]
    elif route.body_field:
        operation["requestBody"] = _body(fields[route.body_field])
    else:
        body = _object(fields, [name for name in schema["required"] if name in fields])
        rules = {"allOf": schema["allOf"]} if "allOf" in schema and not in_path else {}
        operation["requestBody"] = _body(body | rules, required=bool(body["required"] or rules))
    if route.request is requests.Submit:
        operation["responses"] = {
            "200": _response("The same job was there already.", _ref("JobStatus")),
            "201": _response("The job is new.", _ref("JobStatus")),
        }
    if route.request is requests.Logs:
        parameters += _LAST_EVENT_ID
        answer["content"] |= _EVENT_STREAM
    return operation


def _others(schemas: Schema) -> list[tuple[str, str, Schema]]:
    submit, fetch = schemas["Submit"], schemas["Fetch"]["properties"]
    entries = {"type": "array", "maxItems": http.MAX_BATCH, "items": submit | {"required": ["job_id", "job"]}}
    batch = _operation("submit_many", "Submit many jobs.", [], _response("The results.", _ref("Results")))
    batch["requestBody"] = _body(_object({"jobs": entries}, ["jobs"]))
    reply = _response("The reply.", _one_of(REPLIES.kinds))
    request = _operation("request", "Send any request, in the form that it has over AMQP.", [], reply)
    request["requestBody"] = _body(_one_of(REQUESTS.kinds))
    request["responses"]["201"] = _response("A submit has made a new job.", _ref("JobStatus"))
    filters = [_parameter(name, field) for name, field in _inline(Selection)["properties"].items()]
    stream = {"description": "Each `data` is an event, as in event.schema.json.", "content": _EVENT_STREAM}
    events = _operation("events", "Follow events.", filters + _LAST_EVENT_ID, stream)
    file = [_parameter(name, fetch[name], "path") for name in ("job_id", "path")]
    content = {"description": "The file.", "content": {"application/octet-stream": {}}}
    download = _operation("download", "Download one of a finished job's outputs.", file, content)
    identity = _operation(
        "identity", "Ask who the token stands for.", [], _response("Who.", _ref("Identity"))
    )
    return [
        ("POST", "/jobs", batch),
        ("POST", "/requests", request),
        ("GET", "/events", events),
        ("GET", "/jobs/{job_id}/outputs/{path}", download),
        ("GET", "/identity", identity),
    ]


def _parameter(name: str, field: Schema, where: str = "query") -> Schema:
    schema = {key: value for key, value in field.items() if key not in ("description", "default", "anyOf")}
    schema |= next((choice for choice in field.get("anyOf", []) if choice != {"type": "null"}), {})
    description = field["description"]
    if schema.get("type") == "object":
        schema = {"type": "array", "items": {"type": "string", "pattern": "^[^=]+="}}
        description += " Give KEY=VALUE, once for each."
    elif field.get("default") not in (None, []):
        schema["default"] = field["default"]
    required = where == "path"
    return {"name": name, "in": where, "required": required, "description": description, "schema": schema}


def _operation(name: str, summary: str, parameters: list[Any], answer: Schema) -> Schema:
    return {"operationId": name, "summary": summary, "parameters": parameters, "responses": {"200": answer}}


def _object(fields: Schema, required: list[str]) -> Schema:
    return {"type": "object", "properties": fields, "required": required, "additionalProperties": False}


def _body(schema: Schema, required: bool = True) -> Schema:
    return {"required": required, "content": {"application/json": {"schema": schema}}}


def _response(description: str, schema: Schema) -> Schema:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _one_of(kinds: tuple[Kind, ...]) -> Schema:
    choices = [_ref(kind.__name__) for kind in kinds]
    return {"oneOf": choices} if choices[1:] else choices[0]
