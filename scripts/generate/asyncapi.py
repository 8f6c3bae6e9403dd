"""The AsyncAPI document: where each message goes, as the broker sees it. Payloads are the JSON Schemas."""

import re
from importlib.metadata import version
from typing import Any

import msgspec

from broker.amqp import codec
from broker.amqp.topology import Names
from broker.config import Config
from broker.messages import events, replies, requests
from broker.messages.states import State

from . import samples
from .json_schema import EVENTS, FAMILIES, REPLIES, REQUESTS, Family, Kind, Schema, tag

_NAMES = Names(Config().namespace)

# The replies to each request, besides `error`, which can answer any of them.
ANSWERS: dict[Kind, tuple[Kind, ...]] = {
    requests.Submit: (replies.JobStatus,),
    requests.Cancel: (replies.JobStatus, replies.Jobs),
    requests.Hold: (replies.JobStatus,),
    requests.Release: (replies.JobStatus,),
    requests.Signal: (replies.JobStatus,),
    requests.Update: (replies.JobStatus,),
    requests.Rerun: (replies.Jobs,),
    requests.Get: (replies.JobStatus,),
    requests.List: (replies.Jobs,),
    requests.History: (replies.Events,),
    requests.SumUsage: (replies.UsageReport,),
    requests.Logs: (replies.Log,),
    requests.Fetch: (replies.Files,),
    requests.ListClusters: (replies.Clusters,),
    requests.ListNodes: (replies.Nodes,),
    requests.Explain: (replies.Explanation,),
    requests.CountJobs: (replies.JobCount,),
    requests.Bulk: (replies.BulkResult,),
    requests.Drain: (replies.Clusters,),
    requests.Pause: (replies.Tenants,),
    requests.Resume: (replies.Clusters, replies.Tenants),
    requests.ListTenants: (replies.Tenants,),
    requests.ReadAudit: (replies.Audit,),
}

_DESCRIPTION = f"""\
Runs jobs on Slurm, PBS, Torque and Grid Engine clusters, and announces each change of their state.

Publish requests to the topic exchange `{_NAMES.requests}`, persistently and with confirms.
Bind a queue of your own to the topic exchange `{_NAMES.events}`.
`{_NAMES.namespace}` is the default `namespace`, which an operator may change.
A request and its reply are MessagePack instead of JSON when `content_type` is `{codec.MSGPACK}`.
"""

_PARAMETERS: dict[str, Schema] = {
    "tenant": {"description": "The tenant; `default` unless the operator has configured others."},
    "state": {"description": "The state entered.", "enum": [state.value for state in State]},
    "cluster": {"description": f"The cluster, or `{events.NOBODY}` for a job that has none yet."},
    "job_id": {"description": "The producer's id for the job."},
}

_PROPERTY = "The AMQP property, not a header"
_CORRELATION_ID = f"{_PROPERTY}: repeated from a request onto its reply."
_HEADERS = {
    REQUESTS: {
        "reply_to": f"{_PROPERTY}: the queue that takes the reply. Without it there is none.",
        "correlation_id": _CORRELATION_ID,
        "user_id": f"{_PROPERTY}: the RabbitMQ login. Required where tenants are configured.",
        "traceparent": "A W3C trace context, carried onto the events that the request causes.",
        "tracestate": "Goes with `traceparent`. Entries beyond 512 characters are dropped.",
    },
    REPLIES: {"correlation_id": _CORRELATION_ID},
    EVENTS: {
        "ce-specversion": "The version of CloudEvents, whose RabbitMQ binding these headers follow.",
        "ce-id": "Names the event, and is the same on a repeat.",
        "ce-source": "`/<namespace>/<tenant>`, with `_` as the tenant of operators' events.",
        "ce-type": "The event's type.",
        "ce-time": "The event's `time`.",
        "ce-subject": "The job or cluster that the event is about.",
        "traceparent": "The W3C trace context of the control that caused it, or else of the job's submit.",
        "ce-traceparent": "The same, as the CloudEvents extension for tracing.",
        "tracestate": "The `tracestate` that came with that `traceparent`.",
        "ce-tracestate": "The same, as the CloudEvents extension for tracing.",
        "hpc-request": "On a job's first event, for the broker's own use after a restore. Ignore it.",
    },
}
_ALWAYS_SENT = ["ce-specversion", "ce-id", "ce-source", "ce-type", "ce-time"]


def document() -> Schema:
    channels = {_key(REQUESTS, kind): _request_channel(kind) for kind in REQUESTS.kinds}
    channels["replies"] = {
        "address": None,
        "description": "The queue that the request names in `reply_to`.",
        "messages": {
            tag(kind): _ref("components", "messages", _key(REPLIES, kind)) for kind in REPLIES.kinds
        },
        "bindings": {"amqp": {"is": "queue", "queue": {"exclusive": True}}},
    }
    channels |= {_key(EVENTS, kind): _event_channel(kind) for kind in EVENTS.kinds}
    operations = {_key(REQUESTS, kind): _receive(kind) for kind in REQUESTS.kinds}
    operations |= {_key(EVENTS, kind): _operation("send", EVENTS, kind) for kind in EVENTS.kinds}
    return {
        "asyncapi": "3.0.0",
        "info": {"title": "hpc-broker", "version": version("hpc-broker"), "description": _DESCRIPTION},
        "defaultContentType": codec.JSON,
        "servers": {"rabbitmq": {"host": "localhost:5672", "protocol": "amqp", "protocolVersion": "0.9.1"}},
        "channels": channels,
        "operations": operations,
        "components": {
            "parameters": _PARAMETERS,
            "messageTraits": {family.name: _trait(family) for family in FAMILIES},
            "messages": {
                _key(family, kind): _message(family, kind) for family in FAMILIES for kind in family.kinds
            },
        },
    }


def _key(family: Family, kind: Kind) -> str:
    return f"{family.name}.{tag(kind)}"


def _ref(*path: str) -> Schema:
    return {"$ref": "/".join(("#", *path))}


def _summary(kind: Kind) -> str:
    return " ".join((kind.__doc__ or "").split())


def _request_channel(kind: Kind) -> Schema:
    return _channel(REQUESTS, kind, _NAMES.requests, f"{{tenant}}.{tag(kind)}")


def _event_channel(kind: Kind) -> Schema:
    # The address comes from the broker's own routing, applied to an event whose fields are placeholders.
    blanks = {name: f"{{{name}}}" for name in _PARAMETERS if name in kind.__struct_fields__}
    event: Any = msgspec.structs.replace(samples.of(kind)[tag(kind)], **blanks)
    return _channel(EVENTS, kind, _NAMES.events, events.routing_key(event))


def _channel(family: Family, kind: Kind, exchange: str, address: str) -> Schema:
    channel: Schema = {"address": address}
    if names := re.findall(r"\{(\w+)\}", address):
        channel["parameters"] = {name: _ref("components", "parameters", name) for name in names}
    channel["messages"] = {tag(kind): _ref("components", "messages", _key(family, kind))}
    topic = {"name": exchange, "type": "topic", "durable": True}
    channel["bindings"] = {"amqp": {"is": "routingKey", "exchange": topic}}
    return channel


def _operation(action: str, family: Family, kind: Kind) -> Schema:
    return {
        "action": action,
        "summary": _summary(kind),
        "channel": _ref("channels", _key(family, kind)),
        "bindings": {"amqp": {"deliveryMode": 2}},
    }


def _receive(kind: Kind) -> Schema:
    answers: list[Kind] = [*ANSWERS[kind], replies.Error]
    reply = {
        "address": {"location": "$message.header#/reply_to"},
        "channel": _ref("channels", "replies"),
        "messages": [_ref("channels", "replies", "messages", tag(answer)) for answer in answers],
    }
    return _operation("receive", REQUESTS, kind) | {"reply": reply}


def _trait(family: Family) -> Schema:
    fields = {name: {"type": "string", "description": text} for name, text in _HEADERS[family].items()}
    headers = {"type": "object", "properties": fields}
    if family is EVENTS:
        return {"headers": headers | {"required": _ALWAYS_SENT}}
    return {"headers": headers, "correlationId": {"location": "$message.header#/correlation_id"}}


def _message(family: Family, kind: Kind) -> Schema:
    return {
        "name": tag(kind),
        "summary": _summary(kind),
        "traits": [_ref("components", "messageTraits", family.name)],
        "payload": {"$ref": f"{family.file}#/definitions/{kind.__name__}"},
        "examples": [
            {"name": name, "payload": msgspec.to_builtins(sample)}
            for name, sample in samples.of(kind).items()
        ],
    }
