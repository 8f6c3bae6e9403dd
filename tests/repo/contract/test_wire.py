"""What a real worker sends is what schemas/ says, as a client in another language would find."""

import json
import re
from datetime import datetime

import jsonschema
import msgspec
import yaml
from cloudevents.core.bindings.rabbitmq import RabbitMQMessage, from_rabbitmq_event

from scripts.generate import FOLDER
from tests.support import GATE, until

ASYNCAPI = yaml.safe_load((FOLDER / "asyncapi.yaml").read_text())
TRACEPARENT = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"


def closed(family):
    """The schemas let readers ignore unknown fields. This worker must send none."""
    schema = json.loads((FOLDER / f"{family}.schema.json").read_text())
    for definition in schema["definitions"].values():
        definition["additionalProperties"] = False
    return jsonschema.Draft7Validator(schema)


REQUEST, REPLY, EVENT = closed("request"), closed("reply"), closed("event")


def check_event(message, namespace):
    body = json.loads(message.body)
    EVENT.validate(body)

    channel = ASYNCAPI["channels"][f"event.{body['type']}"]
    assert message.routing_key == channel["address"].format(**{"cluster": "_", **body})
    assert message.exchange == re.sub("^hpc", namespace, channel["bindings"]["amqp"]["exchange"]["name"])
    headers = ASYNCAPI["components"]["messageTraits"]["event"]["headers"]
    jsonschema.validate(message.headers, headers | {"additionalProperties": False})

    event = from_rabbitmq_event(RabbitMQMessage(message.headers, message.content_type, message.body))
    assert event.get_data() == body
    assert event.get_type() == body["type"]
    assert event.get_time() == datetime.fromisoformat(body["time"])
    assert event.get_source() == f"/{namespace}/{body.get('tenant', '_')}"
    assert event.get_subject() == body.get("job_id", body.get("cluster"))
    if body["type"] == "job.state" and body["job_id"] == "run":
        assert event.get_extension("traceparent") == TRACEPARENT
        assert event.get_extension("tracestate") == message.headers["tracestate"] == "a=1, b=x y"


async def test_real_replies_and_events_fit_the_contract(rig, tmp_path):
    rig = await rig(stores={"local": {"url": tmp_path.as_uri()}})
    asked = set()

    async def ask(kind, headers=None, **fields):
        request = {"type": kind, **fields}
        REQUEST.validate(request)
        message = await rig.ask(f"default.{kind}", request, correlation_id="c-1", headers=headers)
        assert message.correlation_id == "c-1"
        REPLY.validate(reply := json.loads(message.body))
        answers = ASYNCAPI["operations"][f"request.{kind}"]["reply"]["messages"]
        assert reply["type"] in [answer["$ref"].rpartition("/")[2] for answer in answers]
        if reply["type"] != "error":
            asked.add(kind)
        return reply

    job = {"cluster": "slurm", "labels": {"study": "x"}, "resources": {"walltime": "10m"}}
    script = f"trap 'echo ouch >&2; exit 3' USR1\necho ready\n{GATE}"
    await ask(
        "submit",
        {"traceparent": TRACEPARENT, "tracestate": "a=1, b=x y"},
        job_id="run",
        job=job | {"script": script, "hold": True},
    )
    await ask(
        "submit",
        job_id="sweep",
        job=job
        | {
            "script": "echo [1] >$HPC_RESULT",
            "array": {"end": 1},
            "outputs": [{"glob": "*.out", "store": "local"}],
        },
    )
    await ask("submit", job_id="later", job=job | {"script": "true", "start_at": "2100-01-01T00:00:00Z"})
    assert (await ask("submit", job_id="run", job={"script": "false"}))["code"] == "conflict"

    await rig.events.reaches("run", "held")
    await ask("update", job_id="run", changes={"resources": {"walltime": "5m"}})
    await ask("release", job_id="run")
    await ask("hold", job_id="later")
    await ask("explain", job_id="later")
    await ask("cancel", job_id="later")
    await rig.events.reaches("run", "running")

    async def trap_is_set():
        return (await ask("logs", job_id="run")).get("text")

    await until(trap_is_set, interval=0.3)
    await ask("signal", job_id="run", signal="USR1")
    assert (await rig.events.end("run"))["exit_code"] == 3
    for job_id in ("sweep", "later"):
        await rig.events.end(job_id)

    await ask("rerun", job_id="later")
    await ask("fetch", job_id="sweep")
    await ask("drain", cluster="slurm", reason="a test")
    await ask("pause", tenant="default")
    await ask("resume", tenant="default")
    await ask("count", filter={"states": ["failed"]})
    await ask("bulk", action="hold", filter={})
    for kind in ("list", "history", "usage", "clusters", "tenants", "audit"):
        await ask(kind)
    await ask("cancel", labels={"study": "x"})
    await ask("nodes", cluster="slurm")
    status = await ask("get", job_id="run")
    assert {f"request.{kind}" for kind in asked} == {k for k in ASYNCAPI["operations"] if "request." in k}

    packed = msgspec.msgpack.encode({"type": "get", "job_id": "run"})
    reply = await rig.ask("default.get", packed, content_type="application/msgpack")
    REPLY.validate(unpacked := msgspec.msgpack.decode(reply.body))
    assert unpacked["time"] == status["time"]

    for message in rig.events.messages:
        check_event(message, rig.names.namespace)
    assert {"job.state", "task.state", "job.updated", "refused"} <= {e["type"] for e in rig.events.all}
