"""Slurm's arrays: large ones, uneven ones, and tasks that vanish."""

import json

from tests.support import until


async def test_ten_thousand_tasks_cost_no_more_each_than_a_thousand(site, account):
    said = account.home / f"said-{site.names.namespace}"
    with account.shim("squeue", f'out=$("$REAL" "$@") || exit; printf "%s\\n" "$out" | tee -a {said}'):

        async def cost(size):
            before = site.worker.cpu_seconds()
            job_id = await site.submit(array={"end": size - 1}, hold=True)
            await site.status_when(job_id, lambda job: job.record and job.record.native_state)
            await site.client.cancel(job_id)
            return await site.end(job_id, 200), site.worker.cpu_seconds() - before

        _, small = await cost(1000)
        end, large = await cost(10_000)

    assert (end.state, end.tasks) == ("cancelled", {"cancelled": 10_000})
    assert site.events.states(end.job_id) == ["accepted", "held", "cancelled"]
    tasks = site.events.matching(type="task.state", job_id=end.job_id)
    assert sorted(event["index"] for event in tasks) == list(range(10_000))
    assert max(len(json.dumps(event)) for event in tasks) < 1000
    rows = [line for line in said.read_text().splitlines() if line.startswith(f"{end.native_id}\x1f")]
    assert rows and all("\x1f0-9999\x1f" in row for row in rows), "each poll has one row for all the tasks"
    assert large < 25 * small


async def test_an_uneven_array_runs_each_task_but_the_one_cancelled_by_hand(site):
    job_id = await site.submit('#SBATCH --array=1,2,7,40%3 --hold\necho "$HPC_ARRAY_INDEX" >>runs')
    await site.events.reaches(job_id, "held")
    native_id = (await site.client.get(job_id)).native_id
    # Accounting can lag by more than the short grace period of these tests.
    await until(lambda: site.sh(f"sacct --noheader --jobs={native_id}"), "accounting", interval=0.5)
    await site.sh(f"scancel {native_id}_7")
    await site.client.release(job_id)
    end = await site.end(job_id)

    assert (end.state, end.tasks) == ("cancelled", {"completed": 3, "cancelled": 1})
    assert site.events.states(job_id, 7)[-1] == "cancelled"
    assert sorted(map(int, (await site.read(end, "runs")).split())) == [1, 2, 40]

    (rerun,) = (await site.client.rerun(job_id)).jobs
    array = (await site.client.get(rerun.job_id, request=True)).request["array"]
    assert (array["indexes"], array["max_running"]) == ([7], 3)
