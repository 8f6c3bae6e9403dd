"""A subscriber whose queue is full delays the events that it is bound to, and no others."""

import pytest

from tests.faults.bench import Bench
from tests.support import EventLog, until

# With RabbitMQ delayed by DELAY, the relay cannot publish so many refused events between two retries.
HELD_UP = 2500
DELAY = 0.25


@pytest.mark.timeout(480)
async def test_a_full_queue_delays_only_its_own_jobs(servers):
    async with Bench(
        servers, ("free", "watched", "flooded"), database="sqlite", subscriber_timeout=600
    ) as bench:
        bench.wires["flooded"].refuse()  # its jobs cost the scheduler nothing
        bench.wires["flooded"].cut()
        queue = await bench.channel.declare_queue(
            exclusive=True, arguments={"x-max-length": 1, "x-overflow": "reject-publish"}
        )
        for cluster in ("watched", "flooded"):
            await queue.bind(bench.names.events, f"default.job.*.{cluster}.*")
        watched = await bench.job(cluster="watched")
        await bench.status_when(watched, lambda status: status.state == "completed")
        await bench.events.reaches(watched, "queued")
        assert bench.events.states(watched) == ["accepted", "queued"]

        job = {"cluster": "flooded", "script": "true"}
        await bench.client.submit_many({f"flood-{number}": job for number in range(HELD_UP)})
        bench.wires["rabbitmq"].delay = DELAY
        await bench.ran_once(await bench.job(cluster="free"))
        bench.wires["rabbitmq"].delay = 0
        assert bench.events.states(watched) == ["accepted", "queued"]

        # The subscriber catches up, and has missed nothing.
        await queue.unbind(bench.names.events, "default.job.*.flooded.*")
        own = EventLog()
        await queue.consume(own.deliver, no_ack=True)
        await own.reaches(watched, "completed")
        assert own.states(watched) == ["accepted", "queued", "running", "completed"]
        await until(lambda: len(bench.events.matching(cluster="flooded", seq=1)) == HELD_UP)
        await queue.delete(if_unused=False, if_empty=False)
