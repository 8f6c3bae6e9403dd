"""Jobs in a pool, through the death of their worker and a database that goes back in time."""

import asyncio

import pytest

from tests.faults.restore.backups import back_up, restore
from tests.support import until

pytestmark = pytest.mark.slow

POOLS = {"small": {"cpus": 2, "walltime": "1h", "idle_timeout": 120}}


async def test_a_restore_that_loses_the_allocation_and_every_assignment_runs_nothing_again(sites):
    async with sites(workers=0) as r:
        r.settings["clusters"] = {"alpha": r.settings["clusters"]["alpha"] | {"pools": POOLS}}
        await r.start_worker()
        jobs = {"done": False, "first": True, "second": True, "fed": False, "cancelled": False}
        for job_id, gated in jobs.items():
            await r.job(job_id, gated, pool="small", hold=True)
        await asyncio.gather(*(r.events.reaches(job_id, "held") for job_id in jobs))
        backup = await back_up(r)

        for job_id in jobs:
            await r.client.release(job_id)
            await r.events.reaches(
                job_id, "queued" if job_id in ("fed", "cancelled") else "running", timeout=120
            )
        native_id = (await r.events.end("done"))["native_id"]
        await until(lambda: r.runs("first") and r.runs("second"), "both slots to be in use")
        await r.worker.kill()
        await restore(r, backup)
        await r.start_worker()
        await r.client.cancel("cancelled")
        assert (await r.end("cancelled", 120)).state == "cancelled"

        # The runner goes on without a worker.
        await r.worker.kill()
        r.release("first", "second")
        await r.start_worker()
        ends = [await r.end(job_id, 120) for job_id in ("done", "first", "second", "fed")]
        assert [one.state for one in ends] == ["completed"] * 4
        assert [one.native_id for one in ends[:3]] == [native_id] * 3
        assert [r.runs(job_id) for job_id in jobs] == [1, 1, 1, 1, 0]
