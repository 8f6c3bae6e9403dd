"""One native array per request, with the same indexes everywhere."""

import asyncio

import pytest

from tests.support import GATE

pytestmark = pytest.mark.side_by_side("site")

LEDGER = 'echo "$HPC_ARRAY_INDEX" >>runs\n'
BY_DIRECTIVE = {
    "slurm": "#SBATCH --array=1-3",
    "sge": "#$ -t 1-3",
    "pbs": "#PBS -J 1-3",
    "torque": "#PBS -t 1-3",
}


async def runs(site, status):
    return sorted(map(int, (await site.read(status, "runs")).split()))


async def test_each_index_runs_once_with_its_own_events_and_output(site):
    shapes = [
        ({"start": 0, "end": 3}, [0, 1, 2, 3]),
        ({"start": 2, "end": 9, "step": 3}, [2, 5, 8]),
        ({"start": 0, "end": 0}, [0]),
        ({"start": 7, "end": 7}, [7]),
        ({"indexes": [12, 0, 5, 5]}, [0, 5, 12]),
    ]
    ends = await asyncio.gather(*(site.run(f'{LEDGER}echo "$HPC_ARRAY_INDEX"', array=a) for a, _ in shapes))

    for end, (_, indexes) in zip(ends, shapes, strict=True):
        assert site.events.states(end.job_id) == ["accepted", "queued", "running", "completed"]
        assert (end.tasks, await runs(site, end)) == ({"completed": len(indexes)}, indexes)
        for index in indexes:
            assert site.events.states(end.job_id, index) == ["running", "completed"]
            assert await site.read(await site.client.get(end.job_id, index=index)) == f"{index}\n"
        own = [event for event in site.events.matching(job_id=end.job_id) if "seq" in event]
        assert own[-1]["type"] == "job.state"


async def test_one_failed_task_fails_the_array(site):
    end = await site.run("echo oops >&2; exit $((HPC_ARRAY_INDEX == 1 ? 3 : 0))", array={"end": 2})
    task = await site.client.get(end.job_id, index=1)

    assert (end.state, end.tasks, end.stderr_tail) == ("failed", {"completed": 2, "failed": 1}, "oops\n")
    assert (task.state, task.exit_code, task.reason) == ("failed", 3, "exit_code")


async def test_the_throttle_holds_and_outlives_the_cancel_of_a_waiting_task(site):
    script = f"mkdir alone || exit 9\n{GATE}sleep 1; rmdir alone"
    job_id = await site.submit(script, array={"end": 3, "max_running": 1})
    await site.events.reaches(job_id, "running", index=0)
    await site.client.cancel(job_id, indexes=[1])
    await site.events.reaches(job_id, "cancelled", index=1)
    await site.open_gate(job_id)

    assert (await site.end(job_id, 120)).tasks == {"completed": 3, "cancelled": 1}


async def test_an_array_asked_for_by_a_directive_is_tracked(site):
    if site.scheduler not in BY_DIRECTIVE:
        pytest.skip("no directive for an array is known for this scheduler")
    end = await site.run(f"#!/bin/sh\n{BY_DIRECTIVE[site.scheduler]}\n{LEDGER}")

    assert (end.state, end.tasks, await runs(site, end)) == ("completed", {"completed": 3}, [1, 2, 3])


async def test_chosen_tasks_can_be_cancelled_before_and_while_they_run(site):
    job_id = await site.submit(
        f'{LEDGER}[ "$HPC_ARRAY_INDEX" != 0 ] || {{ {GATE} }}', array={"indexes": [0, 2, 3, 7]}, hold=True
    )
    await site.events.reaches(job_id, "held")
    await site.client.cancel(job_id, indexes=[9], request_id="none")
    await site.client.cancel(job_id, indexes=[2])
    await site.events.reaches(job_id, "cancelled", index=2)
    await site.client.release(job_id)
    await site.events.reaches(job_id, "running", index=0)
    await site.client.cancel(job_id, indexes=[0])
    end = await site.end(job_id)

    assert (end.state, end.tasks) == ("cancelled", {"cancelled": 2, "completed": 2})
    assert 2 not in await runs(site, end)
    assert "no task 9" in (await site.events.first(type="refused", request_id="none"))["message"]


async def test_cancelling_an_array_ends_every_task(site):
    job_id = await site.submit(GATE, array={"end": 4, "max_running": 2})
    await site.events.reaches(job_id, "running")
    await site.client.cancel(job_id)
    end = await site.end(job_id)

    assert (end.state, end.tasks) == ("cancelled", {"cancelled": 5})
    assert [site.events.states(job_id, index)[-1] for index in range(5)] == ["cancelled"] * 5
