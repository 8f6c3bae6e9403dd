"""Each bad request gets its cause, and harms no other."""

import asyncio
import json

import msgspec
import pytest
from aiormq.exceptions import ChannelPreconditionFailed
from pamqp.commands import Basic

from tests.support import Rig, until


def submit(job_id="bad", **job):
    return {"type": "submit", "job_id": job_id, "job": {"script": "true", "cluster": "slurm", **job}}


UNREADABLE = [
    (b"\xff\xfe\x00", "cannot be read"),
    (b"", "cannot be read"),
    (b"[1]", "Expected `object`"),
    (submit(memroy="1G"), "unknown field `memroy`"),
    (submit(resources={"nodes": "two"}), "job.resources.nodes"),
    (submit(resources={"nodes": 10**30}), "job.resources.nodes"),
    (submit(resources={"walltime": "10:00"}), "walltime"),
    (submit(resources={"memory": 8}), "give a unit"),
    (submit(name="a\0b"), "without a NUL"),
    (submit(labels={"a": "\ud800"}), "cannot be read"),
    (submit("a\0b"), "job_id"),
    (submit("a.b"), "job_id"),
    (submit(env={"A B": "x"}), "variable name"),
    (submit(script="x" * (4 * 1024**2 + 1)), "4 MiB"),
    (b'{"job": ' + b"[" * 100_000, "nested too deeply"),
    ({"type": "get", "job_id": "x"}, "does not match"),
]


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
async def r(request, servers):
    async with Rig(servers, database=request.param) as rig:
        yield rig


async def dead_letters(r, count):
    queue, letters = await r.channel.get_queue(r.names.dead), []

    async def take():
        while letter := await queue.get(no_ack=True, fail=False):
            letters.append(letter)
        return len(letters) >= count

    await until(take, f"{count} dead letters")
    assert len(letters) == count
    return letters


async def test_unreadable_requests_are_answered_or_else_kept_and_their_batch_goes_on(r):
    replies = asyncio.Queue()
    queue = await r.channel.declare_queue(exclusive=True)
    await queue.consume(replies.put, no_ack=True)
    r.worker.pause()  # so that they come as one batch
    await r.publish("default.submit", submit("before"))
    for number, (body, _) in enumerate(UNREADABLE):
        await r.publish("default.submit", body, reply_to=queue.name, correlation_id=str(number))
        await r.publish("default.submit", body, correlation_id=str(number))
    await r.publish("default.submit", submit("behind"))
    r.worker.resume()

    for _ in UNREADABLE:
        reply = await asyncio.wait_for(replies.get(), 60)
        error, cause = json.loads(reply.body), UNREADABLE[int(reply.correlation_id)][1]
        assert (error["code"], cause in error["message"]) == ("invalid", True), (cause, error)
        assert (await r.events.first(type="refused", correlation_id=reply.correlation_id))[
            "code"
        ] == "invalid"
    for letter in await dead_letters(r, len(UNREADABLE)):
        assert UNREADABLE[int(letter.correlation_id)][1] in letter.headers["x-hpc-cause"]
    assert [(await r.end(job_id)).state for job_id in ("before", "behind")] == ["completed"] * 2


async def test_a_request_for_an_unknown_key_tenant_or_exchange_is_refused_or_kept(r):
    cases = [
        ("default.sumbit", None, "invalid", "default.sumbit"),
        ("submit", None, "forbidden", "default.submit"),
        ("physics.submit", None, "forbidden", "only the tenant `default`"),
        (r.names.queue("submit"), "", "forbidden", r.names.requests),
    ]
    for key, exchange, code, cause in cases:
        error = json.loads((await r.ask(key, submit(), exchange)).body)
        assert (error["code"], cause in error["message"]) == (code, True), error
        await r.publish(key, submit(), exchange)
        (letter,) = await dead_letters(r, 1)
        assert letter.headers["x-hpc-routing-key"] == key


async def test_a_request_is_kept_if_its_error_may_not_have_reached_its_sender(r):
    full = await r.channel.declare_queue(
        exclusive=True, arguments={"x-max-length": 0, "x-overflow": "reject-publish"}
    )
    addresses = [full.name, "no-such-queue", "amq.rabbitmq.reply-to.x"]
    for address in addresses:
        await r.publish("default.submit", b"{", reply_to=address)

    assert {letter.reply_to for letter in await dead_letters(r, 3)} == set(addresses)
    assert not r.worker.entries("interrupted")


async def test_readable_but_wrong_requests_are_refused_and_not_kept(r):
    cases = [
        (submit(cluster="nowhere"), "invalid", "`job.cluster`"),
        (submit(outputs=[{"glob": "*", "store": "nowhere"}]), "invalid", "`job.outputs`"),
        (submit(selector={"region": "moon"}), "invalid", "`job.selector`"),
        ({"type": "hold", "job_id": "nobody"}, "not_found", "nobody"),
        ({"type": "get", "job_id": "nobody"}, "not_found", "nobody"),
        ({"type": "list", "cursor": "[1e999,1]"}, "invalid", "`cursor`"),
        ({"type": "history", "cursor": "9" * 30}, "invalid", "`cursor`"),
    ]
    for request, code, cause in cases:
        error = json.loads((await r.ask(f"default.{request['type']}", request)).body)
        assert (error["code"], cause in error["message"]) == (code, True), error

    await dead_letters(r, 0)


class Raw(Basic.Properties):
    """Properties whose bytes are changed on their way out, into what no client library would send."""

    def marshal(self):
        return super().marshal().replace(*self.swap)


async def test_undecodable_properties_harm_neither_the_connection_nor_other_messages(r):
    channel = await (await r.connection.channel()).get_underlay_channel()
    cases = [
        ({"headers": {"t": "1234"}}, (b"S\0\0\0\x041234", b"T" + b"\x7f" * 8)),
        ({"correlation_id": "?" * 255, "reply_to": "?" * 255}, (b"??", b"\xff\xfe")),
        ({"headers": {"??": 1}}, (b"??", b"\xff\xfe")),
        ({"delivery_mode": 2, "priority": 99}, (b"\x02\x63", b"\x07\x63")),
    ]
    refused = {"odd-0": "`headers`", "odd-2": "`headers`", "odd-3": "`delivery_mode`"}
    for number, (fields, swap) in enumerate(cases):
        properties = Raw(message_id="m", **fields)
        properties.swap = swap
        body = json.dumps(submit(f"odd-{number}")).encode()
        route = {"exchange": r.names.requests, "routing_key": "default.submit"}
        try:
            await channel.basic_publish(body, properties=properties, **route)
        except ChannelPreconditionFailed:
            assert refused.pop(f"odd-{number}") == "`delivery_mode`"  # RabbitMQ 3.10 stops this one itself

    assert (await r.end("odd-1")).state == "completed"
    for job_id, cause in refused.items():
        assert cause in (await r.events.first(type="refused", job_id=job_id))["message"]
    await dead_letters(r, len(refused))
    assert not r.worker.entries("interrupted")


async def test_a_reply_address_that_leads_nowhere_harms_nothing(r):
    addresses = ["no-such-queue", "amq.rabbitmq.reply-to.x", "amq.rabbitmq.reply-to.g1hk.!!"]
    for number, address in enumerate(addresses):
        await r.publish("default.submit", submit(f"mute-{number}"), reply_to=address)
    assert [(await r.end(f"mute-{number}")).state for number in range(3)] == ["completed"] * 3
    assert not r.worker.entries("interrupted")


async def test_a_request_is_answered_through_direct_reply_to(r):
    replies, channel = asyncio.Queue(), await (await r.connection.channel()).get_underlay_channel()
    await channel.basic_consume("amq.rabbitmq.reply-to", replies.put, no_ack=True)
    for _ in range(2):
        properties = Basic.Properties(reply_to="amq.rabbitmq.reply-to")
        await channel.basic_publish(
            b'{"type": "list"}', exchange=r.names.requests, routing_key="default.list", properties=properties
        )
        assert json.loads((await asyncio.wait_for(replies.get(), 60)).body)["type"] == "jobs"


async def test_messagepack_is_answered_in_kind_and_json_may_have_a_bom(r):
    packed = await r.ask(
        "default.submit", msgspec.msgpack.encode(submit("packed")), content_type="application/msgpack"
    )
    marked = await r.ask("default.submit", b"\xef\xbb\xbf" + json.dumps(submit("packed")).encode())

    assert packed.content_type == "application/msgpack"
    assert msgspec.msgpack.decode(packed.body)["accepted_at"] == json.loads(marked.body)["accepted_at"]
    assert (await r.end("packed")).state == "completed"


async def test_a_script_at_the_limit_runs(r):
    script = "#" * (4 * 1024**2 - 20) + "\necho whole\n"

    assert await r.read(await r.run(script)) == "whole\n"
