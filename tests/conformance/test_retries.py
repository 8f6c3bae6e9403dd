"""Retries and reruns, on every scheduler."""

import asyncio

import pytest

from broker import Refusal
from tests.support import GATE

NOTE = 'echo "$HPC_ATTEMPT" >>"runs$HPC_ARRAY_INDEX"; echo "attempt $HPC_ATTEMPT"\n'
ON_75 = {"max": 2, "exit_codes": [75]}


async def test_a_job_is_retried_only_as_it_asks_and_has_one_final_state(site):
    mended = await site.submit(
        NOTE + GATE + "exit $((HPC_ATTEMPT < 3 ? 75 : 0))", retry=ON_75, env={"KEY": "secret"}
    )
    child = await site.submit(after=[{"job_id": mended}])
    followed = asyncio.create_task(_follow_from_the_first_attempt(site, mended))
    spent, bug = await asyncio.gather(
        site.run(NOTE + "exit 75", 120, retry=ON_75 | {"max": 1}), site.run(NOTE + "exit 1", retry=ON_75)
    )
    end = await site.end(mended, 120)

    assert (end.state, end.attempt, await site.read(end, "runs")) == ("completed", 3, "1\n2\n3\n")
    assert [(one.attempt, one.state, one.exit_code) for one in end.attempts] == [
        (1, "failed", 75),
        (2, "failed", 75),
        (3, "completed", 0),
    ]
    steps = [event for event in site.events.changes(mended) if event["state"] == "waiting"]
    assert [(one["attempt"], one["reason"], one["exit_code"]) for one in steps] == [
        (2, "exit_code", 75),
        (3, "exit_code", 75),
    ]
    logs = [await site.client.logs(mended, attempt=number) for number in (1, 2, 3, None)]
    assert [(log.text, log.end) for log in logs] == [(f"attempt {n}\n", True) for n in (1, 2, 3, 3)]
    assert await followed == "attempt 1\nattempt 2\nattempt 3\n"
    assert (await site.client.get(mended, request=True)).request["env"] == {"KEY": None}
    assert (await site.end(child)).state == "completed"
    assert (spent.state, spent.attempt, spent.exit_code) == ("failed", 2, 75)
    assert "its one retry" in spent.message
    assert (bug.state, bug.attempt, await site.read(bug, "runs")) == ("failed", 1, "1\n")


async def _follow_from_the_first_attempt(site, job_id):
    pieces = site.client.follow(job_id, interval=0.1)
    first = await anext(pieces)
    await site.open_gate(job_id)
    return first.text + "".join([piece.text async for piece in pieces])


async def test_an_array_is_retried_and_rerun_task_by_task(site):
    codes = "[25].1.sweep) exit 75 ;; 3.1.sweep) exit 1 ;;"
    script = f"{NOTE}case $HPC_ARRAY_INDEX.$HPC_ATTEMPT.$HPC_JOB_ID in {codes} esac"
    labels = {"run": "sweep"}
    await site.submit(script, "sweep", array={"start": 1, "end": 5}, retry=ON_75, labels=labels)
    await site.submit("true", "sum", after=[{"job_id": "sweep"}])
    await site.submit("true", "plot", after=[{"job_id": "sum"}])
    end = await site.end("sweep", 120)

    assert end.tasks == {"completed": 4, "failed": 1}
    assert await site.sh(f"cd {end.workdir}; cat runs[1-5] | xargs") == "1 1 2 1 1 1 2\n"
    assert (await site.client.logs("sweep", index=5, attempt=1)).text == "attempt 1\n"

    made = await site.client.rerun(labels=labels, request_id="once")
    again = await site.client.rerun(labels=labels, request_id="once")
    assert [job.job_id for job in made.jobs] == ["plot-rerun1", "sum-rerun1", "sweep-rerun1"]
    assert [job.job_id for job in again.jobs] == [job.job_id for job in made.jobs]
    assert (await site.end("plot-rerun1", 120)).state == "completed"
    new, old = await site.client.get("sweep-rerun1"), await site.client.get("sweep")
    assert (new.tasks, new.rerun_of) == ({"completed": 1}, "sweep")
    assert (old.state, old.rerun_as) == ("failed", "sweep-rerun1")
    assert await site.sh(f"cd {new.workdir}; ls runs*") == "runs3\n"
    with pytest.raises(Refusal, match="already been rerun"):
        await site.client.rerun("sweep")
