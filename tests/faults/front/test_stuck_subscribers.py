"""A subscriber's queue holds up its own tenant at most."""

import asyncio
import sqlite3
from collections import Counter

from broker.consumers.refusals import RefusalPolicy
from tests.faults.front.tenants import IDLE_JOB, metric, quiet_tenant_is_served, two_tenants
from tests.support import EventLog, until


async def test_a_quorum_queue_that_confirms_nothing_stalls_only_its_tenant(servers):
    async def stalled_is(value):
        return await metric(r, 'events_stalled{tenant="noisy"}') == value

    rabbitmq = servers.box.rabbitmq
    async with two_tenants(servers) as r:
        name, arguments = f"{r.names.tenant_prefix('noisy')}stuck", {"x-queue-type": "quorum"}
        queue = await r.channel.declare_queue(name, durable=True, arguments=arguments)
        await queue.bind(r.names.events, "noisy.#")
        await r.noisy.submit("before", IDLE_JOB)
        await r.events.reaches("before", "waiting", tenant="noisy")
        # Like a queue that has lost its majority, a suspended one takes messages and confirms none.
        await asyncio.to_thread(rabbitmq.evaluate, f"sys:suspend('%2F_{name}')")
        try:
            jobs = {f"job-{number}": IDLE_JOB for number in range(600)}
            await r.noisy.submit_many(jobs)
            await until(lambda: stalled_is(1), "the stall to be counted", interval=0.3)
            entries = r.worker.entries("RabbitMQ does not confirm events")
            assert ("noisy", True) in [(entry["tenant"], "majority" in entry["cause"]) for entry in entries]
            await quiet_tenant_is_served(r)
        finally:
            await asyncio.to_thread(rabbitmq.evaluate, f"sys:resume('%2F_{name}')")
        own = EventLog()
        tag = await queue.consume(own.deliver, no_ack=True)
        for log in (own, r.events):
            await until(lambda log=log: len(log.matching(tenant="noisy", state="waiting")) == 601)
        await until(lambda: stalled_is(0), "the stall to be over", interval=0.3)
        await queue.cancel(tag)
        await queue.delete(if_unused=False, if_empty=False)


async def test_a_queue_that_stays_full_is_passed_over_and_catches_up_from_the_history(servers):
    async with two_tenants(servers, subscriber_timeout=4) as r:
        arguments = {"x-max-length": 0, "x-overflow": "reject-publish"}
        await (await r.channel.declare_queue(exclusive=True, arguments=arguments)).bind(
            r.names.events, "noisy.#"
        )
        await r.noisy.submit_many({f"job-{number}": IDLE_JOB for number in range(20)})
        await quiet_tenant_is_served(r)

        await until(lambda: len(r.events.matching(tenant="noisy", state="waiting")) == 20)
        assert max(Counter(message.headers["ce-id"] for message in r.events.messages).values()) <= 3
        # It is logged again if a busy machine leaves 4 s between two batches.
        entry, *_ = await until(
            lambda: r.worker.entries("a subscriber's queue stays full, and now misses events")
        )
        assert entry["tenant"] == "noisy"
        assert await metric(r, 'events_refused_total{tenant="noisy"}') > 0
        assert await metric(r, 'events_skipped_total{tenant="noisy"}') > 0
        assert len((await r.noisy.request({"type": "history"})).events) == 40


async def test_a_long_backlog_does_not_delay_another_tenants_events(servers):
    async with two_tenants(servers) as r:
        await r.noisy.submit_many({f"job-{number}": IDLE_JOB for number in range(1000)})
        await until(lambda: len(r.events.matching(state="waiting")) == 1000)
        await quiet_tenant_is_served(r)
        await r.worker.stop()
        # Every event is marked as unpublished again, and the quiet tenant's are the newest of them.
        with sqlite3.connect(r.dir / "broker.db") as db:
            db.execute("UPDATE events SET sent = NULL")
        start = len(r.events.messages)
        await r.start_worker()
        await until(lambda: len(r.events.messages) >= start + 2002)
        tenants = [message.routing_key.partition(".")[0] for message in r.events.messages[start:]]
        assert tenants.index("quiet") < 1500


def test_retries_back_off_steeply_until_the_timeout():
    policy, times = RefusalPolicy(60), [0]
    while policy.take_retry(times[-1]) and not policy.skips(times[-1]):
        policy.refused(times[-1])
        times.append(policy.retry_at)
    assert times == [0, 1, 5, 21, 51, 60]

    assert policy.skipped(60)
    assert not policy.skipped(60), "only the first skip is logged"
    policy.caught_up()
    assert policy.skips(119)
    assert not policy.skips(120), "after a quiet spell, a full queue is waited for again"
