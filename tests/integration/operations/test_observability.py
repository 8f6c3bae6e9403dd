"""Probes, metrics, logs and traces of one real worker."""

import asyncio
import json
import math
import os
import secrets
from contextlib import AsyncExitStack
from types import SimpleNamespace
from urllib.parse import urlsplit

import aiohttp
import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from sandbox import ports
from sandbox.relay import Relay
from tests.support import GATE, Rig, until


async def collector(stack, spans):
    """Takes OTLP over HTTP, and returns its URL."""

    async def receive(request):
        batch = ExportTraceServiceRequest.FromString(await request.read())
        spans.extend(
            span for one in batch.resource_spans for scope in one.scope_spans for span in scope.spans
        )
        return web.Response()

    app = web.Application()
    app.add_routes([web.post("/v1/traces", receive)])
    await (runner := web.AppRunner(app)).setup()
    stack.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, ports.HOST, port := ports.reserve()).start()
    return f"http://{ports.HOST}:{port}"


@pytest.fixture(scope="module")
async def world(servers):
    async with AsyncExitStack() as stack:
        urls = {"RabbitMQ": servers.amqp_url, "the database": servers.new_postgres_url()}
        relays = {name: stack.enter_context(Relay(urlsplit(url).port)) for name, url in urls.items()}
        listen, spans = f"{ports.HOST}:{ports.reserve()}", []
        rig = Rig(
            servers,
            {"alpha": servers.table("slurm"), "dead": servers.table("slurm", port=ports.reserve())},
            workers=0,
            database=relays["the database"].through(urls["the database"]),
            amqp_url=relays["RabbitMQ"].through(urls["RabbitMQ"]),
            http_listen=listen,
        )
        otel = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": await collector(stack, spans),
            "OTEL_EXPORTER_OTLP_TIMEOUT": "60",  # The collector waits whenever this process is busy.
            "OTEL_BSP_SCHEDULE_DELAY": "200",
        }
        r = await stack.enter_async_context(rig)
        await r.start_worker(os.environ | otel)
        http = await stack.enter_async_context(aiohttp.ClientSession(f"http://{listen}"))
        yield SimpleNamespace(r=r, relays=relays, http=http, spans=spans)


async def get(world, path):
    async with world.http.get(path) as response:
        return response.status, await response.text()


async def scrape(world):
    """Values by name, less the prefix, and label values in the order of the labels' names."""
    return {
        (
            sample.name.removeprefix("hpc_broker_"),
            *(value for _, value in sorted(sample.labels.items())),
        ): sample.value
        for family in text_string_to_metric_families((await get(world, "/metrics"))[1])
        for sample in family.samples
    }


async def shows(world, wanted):
    seen = {}

    async def check():
        found = await scrape(world)
        seen.update({key: found.get(key) for key in wanted})
        return seen == wanted and found

    try:
        return await until(check, "the metrics", interval=0.2)
    except AssertionError:
        assert seen == wanted
        raise


def trace():
    return f"00-{secrets.token_hex(16)}-{secrets.token_hex(8)}-01"


async def test_metrics_and_logs_tell_what_happened(world):
    r = world.r
    done, failed, held, stuck = [
        await r.submit(),
        await r.submit("exit 3"),
        await r.submit(hold=True),
        await r.submit(cluster="dead"),
    ]
    await r.publish("default.submit", b"{")
    found = await shows(
        world,
        {
            ("jobs_ended_total", "alpha", "completed", "default"): 1,
            ("jobs_ended_total", "alpha", "failed", "default"): 1,
            ("jobs_ended_total", "alpha", "lost", "default"): 0,
            ("jobs", "alpha", "held", "default"): 1,
            ("jobs", "alpha", "running", "default"): 0,
            ("jobs", "dead", "accepted", "default"): 1,
            ("jobs_in_doubt", "alpha"): 0,
            ("site_up", "alpha", "alpha"): 1,
            ("site_up", "dead", "dead"): 0,
            ("scheduler_calls_total", "submit", "alpha"): 3,
            ("submit_seconds_count", "alpha"): 3,
            ("requests_total", "ok", "default", "submit"): 4,
            ("requests_total", "invalid", "default", "submit"): 1,
            ("request_seconds_count", "submit"): 5,
            ("dead_letters",): 1,
            ("queue_depth", "submit"): 0,
            ("outbox_backlog",): 0,
            ("ready",): 1,
        },
    )
    assert not {done, failed, held, stuck} & {part for key in found for part in key}
    assert await get(world, "/readyz") == (200, "ok\n")  # a dead site is no reason to stop taking requests
    (entry,) = r.worker.entries("job failed")
    assert (entry["job"], entry["tenant"], entry["cluster"], entry["level"]) == (
        failed,
        "default",
        "alpha",
        "info",
    )
    *whole_lines, _ = r.worker.log.split("\n")
    assert all("event" in json.loads(line) for line in whole_lines)
    for job_id in (held, stuck):
        await r.client.cancel(job_id)
        await r.end(job_id)


async def test_a_job_in_doubt_is_counted(world, servers):
    with servers.account("slurm").shim("sbatch", "echo 'something new' >&2; exit 1"):
        job_id = await world.r.submit()
        await shows(world, {("jobs_in_doubt", "alpha"): 1})
        await world.r.client.cancel(job_id)
        await shows(world, {("jobs_in_doubt", "alpha"): 0})


async def test_events_that_rabbitmq_refuses_show_as_a_backlog(world):
    r = world.r
    full = await r.channel.declare_queue(
        exclusive=True, arguments={"x-max-length": 0, "x-overflow": "reject-publish"}
    )
    await full.bind(r.names.events, "*.job.*.*.blocked")
    await r.submit(job_id="blocked", cluster="dead")
    await r.client.cancel("blocked")
    assert (await shows(world, {("outbox_backlog",): 2}))["outbox_age_seconds",] > 0
    await full.delete(if_unused=False, if_empty=False)
    await shows(world, {("outbox_backlog",): 0, ("outbox_age_seconds",): 0})


async def test_each_event_carries_the_trace_of_the_request_that_caused_it(world):
    r, client = world.r, world.r.client
    traces = {
        name: trace() for name in ("submit", "hold", "update", "release", "refusal", "cancel", "one task")
    }
    names = {value: name for name, value in traces.items()}

    def control(name, kind, job_id, **fields):
        return client.request({"type": kind, "job_id": job_id, **fields}, traceparent=traces[name])

    def carried(job_id, kind="job"):
        found = {m.message_id: m for m in r.events.messages if m.headers.get("ce-subject") == job_id}
        return [
            (event.get("state", event["type"]), names.get(message.headers.get("traceparent")))
            for message in found.values()
            if (event := json.loads(message.body))["type"] in (f"{kind}.state", "job.updated", "refused")
        ]

    job = {"cluster": "alpha", "script": f"#SBATCH --begin=now+600\n{GATE}"}
    await client.submit("traced", job, traceparent=traces["submit"])
    await client.submit("array", job | {"array": {"start": 0, "end": 1}}, traceparent=traces["submit"])
    await client.submit("broken", {"cluster": "alpha", "script": "false"}, traceparent=(broken := trace()))
    for job_id in ("traced", "array"):
        await r.events.reaches(job_id, "queued")
    await control("hold", "hold", "traced")
    await control("update", "update", "traced", changes={"resources": {"walltime": "5m"}})
    await control("release", "release", "traced")
    await control("refusal", "signal", "traced", signal="USR1")
    await r.events.first(type="refused", job_id="traced")
    await control("cancel", "cancel", "traced")
    await control("one task", "cancel", "array", indexes=[1])
    await r.events.end("array", index=1)
    await control("cancel", "cancel", "array")
    await asyncio.gather(*map(r.events.end, ("traced", "array", "broken")))
    assert carried("traced") == [
        ("accepted", "submit"),
        ("queued", "submit"),
        ("held", "hold"),
        ("job.updated", "update"),
        ("queued", "release"),
        ("refused", "refusal"),
        ("cancelled", "cancel"),
    ]
    assert carried("array", "task")[-2:] == [("cancelled", "one task"), ("cancelled", "cancel")]

    def spans_of(traceparent, count):
        _, trace_id, parent, _ = traceparent.split("-")
        found = [s for s in world.spans if (s.trace_id.hex(), s.parent_span_id.hex()) == (trace_id, parent)]
        return len(found) == count and sorted(found, key=lambda span: span.start_time_unix_nano)

    request, *states = await until(lambda: spans_of(broken, 4), "the spans")
    assert [span.name for span in (request, *states)] == [
        "request submit",
        "job accepted",
        "job queued",
        "job running",
    ]
    assert [span.end_time_unix_nano for span in states[:-1]] == [
        span.start_time_unix_nano for span in states[1:]
    ]
    assert [span.status.message for span in states] == ["", "", "failed"]
    assert {pair.key: pair.value.string_value for pair in request.attributes} == {
        "hpc.tenant": "default",
        "hpc.job": "broken",
    }


@pytest.mark.parametrize("away", ["RabbitMQ", "the database"])
async def test_a_worker_is_alive_but_not_ready_while_a_server_is_away(world, away):
    async def says(answer):
        return await get(world, "/readyz") == answer

    world.relays[away].refuse()
    world.relays[away].cut()
    await until(lambda: says((503, f"waiting for {away}\n")), "it not to be ready")
    assert await get(world, "/healthz") == (200, "ok\n")
    found = await scrape(world)
    assert found["ready",] == 0
    assert math.isnan(found["dead_letters" if away == "RabbitMQ" else "outbox_backlog",])
    world.relays[away].accept()
    await until(lambda: says((200, "ok\n")), "it to be ready again")
