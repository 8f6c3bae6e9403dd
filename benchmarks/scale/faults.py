"""Cases in which something that belongs to one tenant hangs, fails or is full."""

import asyncio
from collections import Counter

from msgspec.json import encode

from benchmarks.scale.stage import LONG, pending, two_tenants
from sandbox.clustered import RabbitMQCluster
from sandbox.rabbitmq import RabbitMQ
from sandbox.slurm import Slurm
from tests.faults.front.tenants import metric
from tests.support import until

_WAITS = pending(after=[{"job_id": "never-submitted"}])


def _waiting_jobs(number, job=_WAITS):
    """Each gives the events `accepted` and `waiting`, and never reaches the scheduler."""
    return ((f"j{one}", job) for one in range(number))


async def hung_workdir(box, fraction):
    """One of 1,000 jobs has its `workdir` on a file system that hangs."""
    account, number = box.slurm.account, int(1000 * fraction)

    async def work():
        names = [f"j{one}" for one in range(number - 1)]
        names.insert(number // 2, "hung")
        await r.submit_all((name, pending(workdir=f"{account.home}/work/{name}")) for name in names)
        await r.until_seen("job.queued", number - 1)
        await r.until_seen("job.waiting", 1)

    with account.shim("mkdir", 'case "$*" in *hung*) exec sleep 100 ;; esac; exec "$REAL" "$@"'):
        async with two_tenants(box) as r:
            return await r.during(work())


async def hung_log(box, fraction):
    """400 `logs` requests ask for a file that hangs."""
    number = int(400 * fraction)
    hang = 'case $(readlink /proc/$$/fd/0) in */hung.log) exec sleep 100 ;; esac; exec "$REAL" "$@"'
    async with two_tenants(box) as r:
        await r.noisy.submit("hung", {"script": "echo hello", "cluster": "alpha", "stdout": "hung.log"})
        await r.until_seen("job.completed", 1)
        with box.slurm.account.shim("wc", hang):
            return await r.during(r.flood([{"type": "logs", "job_id": "hung"}] * number, number))


async def failing_sacct(box, fraction):
    """500 jobs end while `sacct` keeps failing. It lasts until the worker has let go of them all."""
    number = int(500 * fraction)

    async def work():
        await r.submit_all(_waiting_jobs(number, {"cluster": "alpha", "script": "true"}))
        await r.until_seen("job.completed", number)
        kept = "SELECT 1 FROM jobs WHERE tenant = 'a' AND phase != 'done' LIMIT 1"
        await until(lambda: not r.sql(kept), "the jobs to be let go", LONG, 1)

    failure = "echo 'sacct: error: Problem talking to the database: Connection refused' >&2; exit 1"
    slurm = await asyncio.to_thread(Slurm(box.dir / f"accounted-{fraction}", min_job_age=2).start)
    with slurm, slurm.account.shim("sacct", failure):
        async with two_tenants(box, slurm=slurm) as r:
            return await r.during(work())


async def full_queue(box, fraction):
    """A subscriber's queue is full and rejects the events of 10,000 jobs."""
    number = int(10_000 * fraction)

    async def work():
        await r.submit_all(_waiting_jobs(number))
        await r.until_seen("job.waiting", number)
        return {"copies of each event": r.seen.total() / (2 * number)}

    async with two_tenants(box) as r:
        arguments = {"x-max-length": 0, "x-overflow": "reject-publish"}
        await (await r.channel.declare_queue(exclusive=True, arguments=arguments)).bind(r.names.events, "a.#")
        return await r.during(work())


async def lost_majority(box, fraction):
    """On three nodes, a subscriber's quorum queue loses one of its two members, and gets 10,000 jobs' events.

    The broker's own queues have three members, and so keep their majority.
    """
    number, received = int(10_000 * fraction), set()

    async def work():
        await r.submit_all(_waiting_jobs(number))
        stalled = 'events_stalled{tenant="a"}'
        await until(lambda: metric(r, stalled), "the metric to name the tenant", LONG, 1)
        await asyncio.sleep(20)

    async def deliver(message):
        received.add(message.headers["ce-id"])

    with await asyncio.to_thread(RabbitMQCluster(box.dir / f"nodes-{fraction}").start) as cluster:
        first, *others = cluster.nodes
        async with two_tenants(box, direct_url=first.url) as r:
            name, arguments = "two-members", {"x-queue-type": "quorum", "x-quorum-initial-group-size": 2}
            queue = await r.channel.declare_queue(name, durable=True, arguments=arguments)
            await queue.bind(r.names.events, "a.#")
            member = next(node for node in others if node.evaluate(f"whereis('%2F_{name}')") != "undefined")
            await asyncio.to_thread(member.kill)
            figures = await r.during(work())
            await asyncio.to_thread(member.start)
            await queue.consume(deliver, no_ack=True)
            await until(lambda: len(received) == 2 * number, "every event to reach that queue", LONG, 0.5)
            return figures | {"events that it got once the node was back": len(received)}


async def oversized_events(box, fraction):
    """The events of 10,000 jobs are over RabbitMQ's `max_message_size`, which their requests just fit."""
    number, limit = int(10_000 * fraction), 20_000
    job = _WAITS | {"labels": {f"key-{one}": "x" * 500 for one in range(38)} | {"last": ""}}
    size = len(encode({"type": "submit", "job_id": f"j{number}", "job": job}))
    job["labels"]["last"] = "x" * (limit - size)

    async def work():
        await r.submit_all(_waiting_jobs(number, job))
        await r.until_seen("job.waiting", number)
        shortened = r.worker.log.count("an event was shortened")
        assert shortened >= number
        return {"events shortened": shortened}

    server = RabbitMQ(box.dir / "small-messages", extra_conf=f"max_message_size = {limit}")
    with await asyncio.to_thread(server.start):
        async with two_tenants(box, direct_url=server.url) as r:
            return await r.during(work())


async def memory_alarm(box, fraction):
    """RabbitMQ raises a memory alarm while 10,000 submits that want replies are queued.

    RabbitMQ takes nobody's requests during an alarm, so the quiet tenant's wait includes all of it.
    """
    number, replies = int(10_000 * fraction), Counter()

    def watermark(share):
        box.rabbitmq.evaluate(f"vm_memory_monitor:set_vm_memory_high_watermark({share})")

    async def deliver(_):
        replies["replies"] += 1

    async def work():
        r.worker.resume()
        stored = "SELECT count(*) FROM jobs WHERE tenant = 'a'"
        try:
            await until(lambda: r.sql(stored) == [(number,)], "the backlog to drain", LONG, 0.2)
        finally:
            watermark(0.4)
        await until(lambda: replies.total() >= number, "the replies", LONG, 0.1)
        await r.until_seen("job.waiting", number)
        return replies

    async with two_tenants(box) as r:
        queue = await r.channel.declare_queue(exclusive=True)
        await queue.consume(deliver, no_ack=True)
        r.worker.pause()
        await r.submit_all(_waiting_jobs(number), reply_to=queue.name)
        watermark(0.0001)
        await until(lambda: box.rabbitmq.evaluate("length(rabbit_alarm:get_alarms())") != "0")
        return await r.during(work())
