"""Jobs in pools, on real Slurm. Each test that disturbs an allocation has a pool of its own."""

import asyncio
import re

import aiohttp
import pytest

from broker import Refusal
from sandbox import ports
from tests.support.commands import command
from tests.support.rig import GATE, Rig
from tests.support.waiting import until

pytestmark = pytest.mark.side_by_side("rig")

NOTE_ALLOCATION = 'echo "$SLURM_JOB_ID" >allocation\n'
ONE = {"cpus": 1, "walltime": "20m", "idle_timeout": 3}
POOLS = {
    "small": {"cpus": 4, "memory": "400M", "walltime": "1h", "take_jobs_under": "2m", "idle_timeout": 60},
    **dict.fromkeys(("single", "cancelled", "requeued", "idle"), ONE),
    "broken": ONE | {"queue": "no-such-queue"},
}


@pytest.fixture(scope="module")
async def rig(servers):
    clusters = {"alpha": servers.table("slurm", pools=POOLS)}
    async with Rig(servers, clusters, http_listen=f"{ports.HOST}:{ports.reserve()}") as rig:
        yield rig


async def pool_when(rig, name, condition):
    async def check():
        (pool,) = (one for one in (await rig.client.clusters())[0].pools if one.name == name)
        return condition(pool) and pool

    return await until(check, f"the pool {name}", 120, 0.3)


async def allocation_of(rig, job_id):
    """The id that the script has noted. A job can start before the broker has heard that from sbatch."""
    await rig.events.reaches(job_id, "running", timeout=120)
    status = await rig.client.get(job_id)
    return (await until(lambda: rig.read(status, "allocation"), "the script to begin")).strip()


async def test_a_job_keeps_all_that_is_its_own(rig):
    script = 'echo "$WORD $1"; echo oops >&2; echo \'{"n": 1}\' >"$HPC_RESULT"; exit 3'
    status = await rig.run(script, 120, pool="small", env={"WORD": "hello"}, args=["world"])
    assert (status.state, status.exit_code, status.reason) == ("failed", 3, "exit_code")
    assert (status.result, status.stderr_tail, status.pool) == ({"n": 1}, "oops\n", "small")
    assert rig.events.states(status.job_id) == ["accepted", "queued", "running", "failed"]
    assert (await rig.client.logs(status.job_id)).text == "hello world\n"
    assert status.usage.allocated_cpus == 1
    assert "pool-small" in await rig.sh(f"scontrol show job {status.native_id}")
    assert {event["tenant"] for event in rig.events.all if "tenant" in event} == {"default"}


async def test_an_array_runs_task_by_task_and_retries_only_what_failed(rig):
    script = 'echo "$SLURM_ARRAY_TASK_ID" >>ran; [ "$HPC_ARRAY_INDEX.$HPC_ATTEMPT" != 7.1 ] || exit 75'
    array, retry = {"start": 1, "end": 40, "max_running": 3}, {"max": 1, "exit_codes": [75]}
    status = await rig.run(script, 120, pool="small", array=array, retry=retry)
    assert (status.state, status.tasks) == ("completed", {"completed": 40})
    assert sorted(map(int, (await rig.read(status, "ran")).split())) == sorted([*range(1, 41), 7])
    child = await rig.run(pool="small", after=[{"job_id": status.job_id}])
    assert child.state == "completed"


async def test_short_jobs_that_fit_are_taken_unasked(rig):
    short, long = {"walltime": "1m"}, {"walltime": "3m"}
    jobs = [
        rig.run(timeout=120, resources=short),
        rig.run("#SBATCH --time=1 --mem=100M\ntrue", 120),
        rig.run(timeout=120, resources=long),
        rig.run("#SBATCH --comment=mine\ntrue", 120, resources=short),
    ]
    ends = await asyncio.gather(*jobs)
    assert [one.state for one in ends] == ["completed"] * 4
    assert [one.pool for one in ends] == ["small", "small", None, None]


async def test_what_a_pool_cannot_give_is_refused_at_once(rig):
    with pytest.raises(Refusal, match="nodes: the pool small"):
        await rig.submit(pool="small", resources={"nodes": 2})


async def test_a_job_is_stopped_at_its_walltime(rig):
    status = await rig.run("sleep 600", 120, pool="small", resources={"walltime": "1s"})
    assert (status.state, status.reason) == ("failed", "time_limit")


async def test_jobs_behind_a_running_one_can_be_held_updated_and_cancelled(rig):
    first = await rig.submit(f"trap 'touch go' USR1; touch ready\n{GATE}", pool="single")
    await rig.events.reaches(first, "running", timeout=120)
    held, cancelled = [await rig.submit("touch ran", pool="single") for _ in range(2)]
    await rig.events.reaches(cancelled, "queued")
    await rig.client.hold(held)
    await rig.client.update(held, {"resources": {"walltime": "7m"}})
    await rig.client.cancel(cancelled)
    await rig.events.first(type="job.updated", job_id=held)
    assert (await rig.end(cancelled)).state == "cancelled"
    workdir = (await rig.client.get(first)).workdir
    await until(lambda: rig.sh(f"ls {workdir} | grep ready || :"), "the trap")
    await rig.client.signal(first, "USR1")
    assert (await rig.end(first)).state == "completed"
    assert rig.events.states(held) == ["accepted", "queued", "held"]
    await rig.client.release(held)
    status = await rig.end(held, 120)
    assert (status.state, status.record.walltime_seconds) == ("completed", 420)
    assert await rig.sh(f"ls {(await rig.client.get(cancelled)).workdir}") == ""
    running = await rig.submit(GATE, pool="single")
    await rig.events.reaches(running, "running", timeout=120)
    await rig.client.cancel(running)
    assert (await rig.end(running)).state == "cancelled"


async def test_a_cancelled_allocation_ends_its_running_job_and_the_next_runs_elsewhere(rig):
    running = await rig.submit(f"trap 'exit 0' TERM\n{NOTE_ALLOCATION}{GATE}", pool="cancelled")
    native_id = await allocation_of(rig, running)
    waiting = await rig.submit(pool="cancelled")
    await rig.events.reaches(waiting, "queued")
    await rig.sh(f"scancel {native_id}")
    stopped = await rig.end(running, 120)
    assert (stopped.state, stopped.native_id) == ("cancelled", native_id)
    status = await rig.end(waiting, 120)
    assert (status.state, status.attempt) == ("completed", 1)
    assert status.native_id != native_id


async def test_a_requeued_allocation_runs_nothing_twice_and_its_job_follows_its_retry(rig):
    script = f'echo "$HPC_ATTEMPT" >>ran; [ "$HPC_ATTEMPT" = 1 ] || exit 0\n{NOTE_ALLOCATION}{GATE}'
    job = await rig.submit(script, pool="requeued", retry={"max": 1})
    native_id = await allocation_of(rig, job)
    await rig.sh(f"scontrol update job={native_id} requeue=1 && scontrol requeue {native_id}")
    status = await rig.end(job, 120)
    assert [(one.state, one.reason) for one in status.attempts] == [
        ("failed", "preempted"),
        ("completed", None),
    ]
    assert await rig.read(status, "ran") == "1\n2\n"


async def test_an_idle_allocation_leaves_and_usage_shows_what_it_held(rig):
    assert (await rig.run(timeout=120, pool="idle")).state == "completed"

    async def reported():
        return [one for one in await rig.client.pool_usage() if one.pool == "idle"]

    (used,) = await until(reported, "the pool's usage", 120, 0.5)
    assert 0 < used.idle_core_hours <= used.core_hours
    await pool_when(rig, "idle", lambda pool: pool.running_allocations == pool.queued_allocations == 0)


async def test_a_pool_whose_allocations_are_refused_says_why(rig):
    job = await rig.submit(pool="broken")
    pool = await pool_when(rig, "broken", lambda pool: pool.problem)
    assert ("partition" in pool.problem.lower(), pool.waiting_jobs) == (True, 1)
    assert "partition" in (await rig.client.explain(job)).message.lower()
    async with aiohttp.request("GET", f"http://{rig.settings['http_listen']}/metrics") as response:
        assert 'hpc_broker_pool_problem{pool="broken",site="alpha"} 1.0' in await response.text()
    await rig.client.cancel(job)
    assert (await rig.end(job)).state == "cancelled"


async def test_the_command_line_sends_jobs_to_a_pool_and_shows_it(rig, tmp_path):
    """`command` takes over the standard streams, so `tmp_path` also serves to make this test run alone."""
    (script := tmp_path / "job.sh").write_text("true\n")
    done = await command(rig.config_file, "submit", str(script), "--pool", "idle", "--id", "cli", "--wait")
    assert done.status == 0, done
    assert re.search(r"pool +idle", (await command(rig.config_file, "status", "cli")).out)
    assert re.search(r"alpha +small +\d/1", (await command(rig.config_file, "clusters")).out)
    await until(rig.client.pool_usage, "a pool's usage", 120, 0.5)
    assert "IDLE CORE-HOURS" in (await command(rig.config_file, "usage")).out
