"""One tenant's many submits do not all go before another tenant's few."""

import aio_pika

from broker.amqp import connection
from broker.consumers.batch_consumer import BATCH, BATCH_BYTES, BatchConsumer
from tests.faults.front.tenants import two_tenants
from tests.support import until

# It notes each of the noisy tenant's submissions, and keeps it waiting until the test lets it go.
SLOW_FOR_NOISY = """
case $PWD in */noisy/*) echo >>~/begun; while [ ! -e ~/go ]; do sleep 0.2; done ;; esac
exec "$REAL" "$@"
"""


async def in_hand(amqp, queue, number, **options):
    """A consumer to which so many messages have been delivered."""
    consumer = BatchConsumer(await connection.open_channel(amqp, confirms=False), queue.name, **options)
    await consumer.begin(1000)
    await until(lambda: len(consumer._waiting) >= number, "the deliveries")
    return consumer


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
