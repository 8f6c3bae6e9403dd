"""Each field of `update`, before the job is in Slurm and after."""

import asyncio

from tests.integration.slurm.shown import shown
from tests.support import GATE, until

REQUEST = {"resources": {"walltime": "20m", "memory": "1G"}, "slurm": {"licenses": {"matlab": 1}}}
UNCHANGED = {
    "Partition": "batch",
    "QOS": "normal",
    "TimeLimit": "00:20:00",
    "NumTasks": "1",
    "NumNodes": "1",
    "CPUs/Task": "1",
    "NtasksPerN:B:S:C": "0:0:*:*",
    "MinMemoryNode": "1G",
    "Licenses": "matlab:1",
}


def needs(**resources):
    return {"resources": resources}


# A change, what it alters, and the refusal that it meets once Slurm has the job.
CHANGES = [
    ({"queue": "short"}, {"Partition": "short"}, None),
    ({"qos": "high"}, {"QOS": "high"}, None),
    (needs(walltime="10m"), {"TimeLimit": "00:10:00"}, None),
    (needs(tasks=3), {"NumTasks": "3"}, None),
    (needs(nodes=2), {"NumNodes": "2", "NumTasks": "2"}, None),
    (needs(max_nodes=3), {"NumNodes": "1-3"}, None),
    (needs(nodes=2, max_nodes=3), {"NumNodes": "2-3", "NumTasks": "2"}, None),
    (needs(cpus_per_task=2), {"CPUs/Task": "2"}, None),
    (needs(memory="2G"), {"MinMemoryNode": "2G"}, None),
    (needs(tasks_per_node=1), {"NtasksPerN:B:S:C": "1:0:*:*"}, "Access/permission denied"),
    (needs(tasks_per_socket=2), {"NtasksPerN:B:S:C": "0:0:2:*"}, "tasks_per_socket"),
    (needs(tasks_per_core=1), {"NtasksPerN:B:S:C": "0:0:*:1"}, "tasks_per_core"),
]


async def altered(site, job_id):
    job = await shown(site, job_id)
    if job["NumNodes"] == f"1-{job['NumTasks']}":
        job["NumNodes"] = "1"  # Slurm 26.05 shows the number of tasks as the most nodes.
    return {key: job.get(key) for key, old in UNCHANGED.items() if job.get(key) != old}


async def refusal(site, job_id, changes):
    """Update the job, and return the words of the refusal if there is one."""
    request_id = f"{job_id}-{len(site.events.all)}"
    await site.client.update(job_id, changes, request_id=request_id)
    (event,) = await until(lambda: site.events.matching(request_id=request_id), "the outcome of the update")
    return event["message"] if event["type"] == "refused" else None


async def test_before_submission_every_field_can_change(site, account):
    # The shim stays to the end, because removing it during a call would leave that submission unconfirmed.
    free = account.home / f"free-{site.names.namespace}"
    busy = "sbatch: error: Batch job submission failed: Requested nodes are busy"
    with account.shim("sbatch", f'[ ! -e {free} ] || exec "$REAL" "$@"; echo "{busy}" >&2; exit 1'):
        jobs = [await site.submit(hold=True, **REQUEST) for _ in CHANGES]
        for job_id in jobs:
            await site.events.reaches(job_id, "waiting")
        refusals = await asyncio.gather(
            *(refusal(site, job, row[0]) for job, row in zip(jobs, CHANGES, strict=True))
        )
        free.touch()
        found = [await altered(site, job_id) for job_id in jobs]

    assert refusals == [None] * len(CHANGES)
    assert found == [effect for _, effect, _ in CHANGES]


async def test_a_waiting_job_changes_as_far_as_slurm_allows(site):
    async def attempt(changes):
        job_id = await site.submit(hold=True, **REQUEST)
        assert await altered(site, job_id) == {}
        return await refusal(site, job_id, changes), await altered(site, job_id)

    results = await asyncio.gather(*(attempt(changes) for changes, _, _ in CHANGES))

    assert [found for _, found in results] == [{} if words else effect for _, effect, words in CHANGES]
    for (said, _), (_, _, words) in zip(results, CHANGES, strict=True):
        assert words in said if words else said is None


async def test_a_running_job_can_only_give_time_back(site):
    job_id = await site.submit(GATE, resources={"walltime": "20m"})
    await site.events.reaches(job_id, "running")

    assert "no longer pending" in await refusal(site, job_id, {"queue": "short"} | needs(walltime="5m"))
    assert "Access/permission denied" in await refusal(site, job_id, needs(walltime="25m"))
    assert (await shown(site, job_id))["TimeLimit"] == "00:20:00"
    assert await refusal(site, job_id, needs(walltime="10m")) is None
    assert (await shown(site, job_id))["TimeLimit"] == "00:10:00"


async def test_a_running_job_can_give_a_node_back(site):
    job_id = await site.submit(GATE, resources={"nodes": 2})
    await site.events.reaches(job_id, "running")

    assert await refusal(site, job_id, needs(nodes=3))
    assert await refusal(site, job_id, needs(nodes=1)) is None
    assert (await shown(site, job_id))["NumNodes"] == "1"
    await site.open_gate(job_id)
    assert (await site.end(job_id)).state == "completed"
    usage = (await site.events.first(type="job.usage", job_id=job_id))["usage"]
    assert usage["allocated_cpus"] == 1


async def test_an_updated_job_runs_as_if_it_had_been_submitted_so(site):
    script = "echo $SLURM_JOB_CPUS_PER_NODE; srun printenv SLURMD_NODENAME | sort | uniq -c | cut -c-8"
    # The request, the change, and then the CPUs and each node's number of tasks.
    cases = [
        ({}, {"tasks": 3}, "3 3"),
        ({"nodes": 1, "tasks": 4}, {"tasks": 2}, "2 2"),
        ({"nodes": 1, "tasks": 1}, {"nodes": 2, "tasks": 2}, "1(x2) 1 1"),
        ({"nodes": 2}, {"nodes": 1}, "1 1"),
        ({"tasks": 2, "cpus_per_task": 8}, {"tasks": 1}, "8 1"),
        ({"nodes": 1, "tasks_per_node": 2}, {"nodes": 2}, "2(x2) 2 2"),
        ({"nodes": 1, "tasks": 2, "cpus_per_task": 4}, {"cpus_per_task": 1}, "2 2"),
        ({"nodes": 2, "tasks_per_node": 2}, {"cpus_per_task": 3}, "6(x2) 2 2"),
    ]

    async def outcome(request, change):
        job_id = await site.submit(script, hold=True, resources=request)
        await site.events.reaches(job_id, "held")
        assert await refusal(site, job_id, needs(**change)) is None
        await site.client.release(job_id)
        return " ".join((await site.read(await site.end(job_id))).split())

    found = await asyncio.gather(*(outcome(request, change) for request, change, _ in cases))
    assert found == [expected for _, _, expected in cases]
