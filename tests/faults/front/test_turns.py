"""One tenant's many submits do not all go before another tenant's few."""

import asyncio
import json

import aio_pika
from more_itertools import chunked

from broker.amqp import connection, topology
from broker.consumers.batch_consumer import BATCH, BATCH_BYTES, BatchConsumer
from sandbox import ports
from tests.faults.front.tenants import IDLE_JOB, quiet_tenant_is_served, ready, two_tenants
from tests.support import until

# It notes each of the noisy tenant's submissions, and keeps it waiting until the test lets it go.
SLOW_FOR_NOISY = """
case $PWD in */noisy/*) echo >>~/begun; while [ ! -e ~/go ]; do sleep 0.2; done ;; esac
exec "$REAL" "$@"
"""


async def in_hand(amqp, queue, number, **options):
    """A consumer to which so many messages have been delivered."""
    consumer = BatchConsumer(await connection.open_channel(amqp, confirms=False), **options)
    await consumer.consume(queue.name, 1000)
    await until(lambda: len(consumer._waiting) >= number, "the deliveries")
    return consumer


async def submit(r, tenant, job_id, **properties):
    request = {"type": "submit", "job_id": job_id, "job": IDLE_JOB}
    await r.publish(f"{tenant}.submit", request, user_id="sandbox", **properties)


def names(batch):
    return [delivery.message.routing_key for delivery in batch]


async def test_tenants_take_turns_in_a_batch_and_only_what_was_acknowledged_stays_away(servers):
    noisy, quiet = [f"noisy.{number}" for number in range(BATCH + 5)], ["quiet.0", "quiet.1"]
    async with connection.connect(servers.amqp_url, "producer") as producer:
        channel = await producer.channel()
        queue = await channel.declare_queue(durable=True, arguments={"x-expires": 600_000})
        exchange = await channel.declare_exchange(f"turns.{queue.name}", "fanout", auto_delete=True)
        await queue.bind(exchange)
        for key in (*noisy, *quiet):
            await exchange.publish(aio_pika.Message(bytes(BATCH_BYTES if key == noisy[-3] else 1)), key)

        async with connection.connect(servers.amqp_url, "first") as amqp:
            consumer = await in_hand(amqp, queue, len(noisy) + 2, take_turns=True)
            batch = await consumer.take(None)
            assert names(batch) == [noisy[0], quiet[0], noisy[1], quiet[1], *noisy[2 : BATCH - 2]]
            await consumer.acknowledge([delivery for delivery in batch if delivery is not batch[6]])
            assert names(await consumer.take(None)) == noisy[BATCH - 2 : -2]  # The large one ends it.
            await consumer._channel.close()

        async with connection.connect(servers.amqp_url, "second") as amqp:
            again = await in_hand(amqp, queue, 8)
            came_again = [*await again.take(None), *await again.take(0)]
            assert names(came_again) == [noisy[4], *noisy[BATCH - 2 :]]
            await again.acknowledge(came_again)
            await again._channel.close()
        assert (await queue.delete(if_unused=False, if_empty=False)).message_count == 0


async def test_a_submit_does_not_wait_behind_the_backlog_of_another_tenant(servers):
    async with two_tenants(servers) as r:
        await ready(r)
        r.worker.pause()
        for some in chunked(range(1500), 100):
            await asyncio.gather(*(submit(r, "noisy", f"j{number}") for number in some))
        await submit(r, "quiet", "last")
        r.worker.resume()
        await r.events.reaches("last", "accepted", tenant="quiet")
        await r.events.reaches("j600", "accepted", tenant="noisy")
        assert (await r.quiet.get("last")).accepted_at < (await r.noisy.get("j600")).accepted_at


async def test_a_submit_reaches_one_queue_and_is_answered_even_if_its_tenant_has_been_removed(servers):
    async with two_tenants(servers, workers=0) as r:
        common = await r.channel.get_queue(r.names.queue("submit"))
        await common.bind(r.names.requests, "*.submit")  # The first release left this binding.
        await r.start_worker()
        await ready(r)
        await r.worker.stop()
        replies = await r.channel.declare_queue(exclusive=True)
        for tenant in ("noisy", "quiet", "stranger"):
            await submit(r, tenant, "one", reply_to=replies.name, correlation_id=tenant)
        queues = [common.name, *map(r.names.submit_queue, ("noisy", "quiet"))]
        async with connection.connect(r.amqp_url, "counter") as amqp:
            for name in queues:
                queue = await (await amqp.channel()).declare_queue(name, passive=True)
                assert queue.declaration_result.message_count == 1

        await r.start_worker(tenants={"quiet": r.settings["tenants"]["quiet"]})
        answers = {}

        async def deliver(message):
            reply = json.loads(message.body)
            answers[message.correlation_id] = reply.get("code") or reply["state"]

        await replies.consume(deliver, no_ack=True)
        await until(lambda: len(answers) == 3, "the replies")
        assert answers == {"noisy": "forbidden", "quiet": "accepted", "stranger": "forbidden"}


async def test_a_worker_consumes_the_queues_of_tenants_that_it_did_not_make(servers):
    async with two_tenants(servers, workers=0) as r:
        # The database has no record of this queue, as after `store adopt`.
        await topology.declare_submit_queue(r.channel, r.names, "quiet")
        await r.start_worker(tenants={"quiet": r.settings["tenants"]["quiet"]})
        await quiet_tenant_is_served(r)

        await r.start_worker(http_listen=f"{ports.HOST}:{ports.reserve()}")

        async def both_consume():
            async with connection.connect(r.amqp_url, "counter") as amqp:
                return await topology.consumers(amqp, r.names.submit_queue("noisy")) == 2

        await until(both_consume, interval=0.5)


async def test_a_tenant_with_one_job_does_not_wait_for_the_batches_of_another(servers):
    account = servers.account("slurm", "-turns")
    begun, job = account.home / "begun", {"script": "true", "cluster": "slurm"}
    table = {"account": account, "submit_channels": 2, "submit_timeout": 300}
    with account.shim("sbatch", SLOW_FOR_NOISY):
        async with two_tenants(servers, table=table) as r:
            for number in (1, 2):
                await r.noisy.submit(f"slow{number}", job)
                await until(lambda n=number: begun.exists() and len(begun.read_text()) == n, "a batch")
            await r.noisy.submit("behind", job)
            await r.quiet.submit("one", job)
            await r.events.reaches("one", "queued", tenant="quiet")
            assert begun.read_text() == "\n\n"
            (account.home / "go").touch()
            await r.events.reaches("behind", "queued", tenant="noisy")
