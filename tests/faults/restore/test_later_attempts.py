"""Moves between two real schedulers, and restores that lose a job's retries and moves."""

import asyncio

import pytest

from broker import Refusal
from tests.faults.restore.backups import back_up, lose_journal, restore
from tests.support import until

pytestmark = pytest.mark.slow

FAILS_ONCE = "$((HPC_ATTEMPT == 1 && ${HPC_ARRAY_INDEX:-1} == 1 ? 75 : 0))"
ON_75 = {"exit_codes": [75]}


async def test_a_job_moves_with_its_inputs_and_dependants_unless_it_has_started(sites):
    async with sites() as r:
        script = r.script().replace("exit 0", "cat in.txt")
        await r.submit(script, "job", hold=True, inputs=[{"path": "in.txt", "text": "staged"}])
        await r.job("array", hold=True, array={"start": 1, "end": 2}, cluster="beta")
        await r.job("child", after=[{"job_id": "job"}])
        await r.job("started", gated=True)
        old = await r.events.reaches("job", "held")
        await r.events.reaches("array", "held")
        await r.events.reaches("started", "running")

        with pytest.raises(Refusal, match="no cluster 'gamma'"):
            await r.client.update("job", {"cluster": "gamma"})
        with pytest.raises(Refusal, match="has started"):
            await r.client.update("started", {"cluster": "beta"})
        # The child comes first, because it starts as soon as its parent has run.
        for job_id, cluster in (("child", "beta"), ("job", "beta"), ("array", "alpha")):
            await r.client.update(job_id, {"cluster": cluster})
            await r.client.release(job_id)
        r.release("started")
        ends = await asyncio.gather(*map(r.end, ("job", "array", "child")))

        assert [(end.state, end.cluster, end.attempt) for end in ends] == [
            ("completed", cluster, 1) for cluster in ("beta", "alpha", "beta")
        ]
        assert r.events.states("job")[:5] == ["accepted", "staging", "held", "waiting", "staging"]
        assert (await r.client.logs("job")).text == "staged"
        assert (r.runs("job"), r.runs("array")) == (1, 2)

        async def removed():
            return old["native_id"] not in (await r.sh("squeue -h -o %i")).split()

        await until(removed, "the old scheduler to lose the job")


async def test_a_job_that_waits_too_long_moves_and_a_retry_may_go_elsewhere(sites):
    async with sites() as r:
        stuck = {"cluster": None, "prefer": {"name": "alpha"}}
        await r.client.drain("beta")  # A preference alone would not do while other tests keep alpha full.
        await r.job("again", code=FAILS_ONCE, hold=True, retry=ON_75 | {"elsewhere": True}, **stuck)
        await r.job("waits", gated=True, hold=True, max_queue_time="2s", **stuck)
        held = await r.events.reaches("waits", "held")
        assert held["cluster"] == "alpha"
        await r.events.reaches("again", "held")
        await r.client.resume("beta")
        await r.client.release("again")
        # Slurm now keeps the job queued, for a reason that the broker cannot know.
        await r.sh(f"scontrol update job {held['native_id']} StartTime=now+1hour")
        again = await r.end("again", 120)
        await r.client.drain("alpha")  # Otherwise the job would come back if beta took 2 s to start it.
        await r.client.release("waits")
        r.release("waits")
        moved = await r.end("waits", 120)

        assert (moved.state, moved.cluster, r.runs("waits")) == ("completed", "beta", 1)
        assert "waited too long on alpha" in moved.placement
        assert (again.state, len(again.attempts), r.runs("again")) == ("completed", 2, 2)
        assert [one.cluster for one in again.attempts] == ["alpha", "beta"]
        assert (await r.client.logs("again", attempt=1)).end


@pytest.mark.parametrize("journal", ["kept", pytest.param("lost", marks=pytest.mark.extended)])
async def test_a_restore_runs_no_attempt_twice(sites, journal):
    async with sites() as r:
        second_waits = f'[ "$HPC_ATTEMPT" = 1 ] || {{\n{r.script(gated=True).split(chr(10), 2)[2]}}}\n'
        script = r.script(code=FAILS_ONCE).replace("exit ", second_waits + "exit ")
        await r.submit(script, "job", hold=True, retry=ON_75)
        await r.submit(script, "array", hold=True, retry=ON_75, array={"start": 1, "end": 2}, cluster="beta")
        await r.job("ended", code=FAILS_ONCE, hold=True, retry=ON_75)
        await r.job("moved", gated=True, hold=True)
        names = ("job", "array", "ended", "moved")
        for job_id in names:
            await r.events.reaches(job_id, "held")
        backup = await back_up(r)

        await r.client.update("moved", {"cluster": "beta"})
        for job_id in names:
            await r.client.release(job_id)
        await r.events.end("ended")
        await until(lambda: [r.runs(job_id) for job_id in names] == [2, 3, 2, 1], "the later attempts")
        await r.worker.stop()
        await restore(r, backup)
        if journal == "lost":
            await lose_journal(r)
            r.events.check = lambda: None  # Without the journal, `seq` may skip numbers.
        await r.start_worker()
        r.release(*names)
        ends = await r.client.wait_many(names, timeout=90)

        assert [(end.state, end.cluster) for end in ends] == [
            ("completed", cluster) for cluster in ("alpha", "beta", "alpha", "beta")
        ]
        assert [r.runs(job_id) for job_id in names] == [2, 3, 2, 1]
        assert [[one.attempt for one in end.attempts] for end in ends] == [[1, 2], [], [1, 2], []]
