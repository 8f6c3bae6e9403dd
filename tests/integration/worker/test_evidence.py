"""No invented results, and few questions."""

import asyncio
import time

import pytest

from sandbox import Sandbox
from tests.support import GATE, QUICK, until

COUNT = "echo >>~/polls"


def polls(account):
    file = account.home / "polls"
    return len(file.read_text()) if file.exists() else 0


async def test_failed_empty_and_cut_off_polls_change_nothing(rig, servers):
    account = servers.account("slurm")
    r = await rig({"slurm": servers.table("slurm", poll_interval=0.3, grace_period=0.5)})
    running, held = await r.submit(GATE), await r.submit(hold=True)
    await r.events.reaches(running, "running")
    await r.events.reaches(held, "held")
    faults = [
        "exit 0",
        "echo 'slurm_load_jobs error: Socket timed out' >&2; exit 1",
        '"$REAL" "$@" | head -c 420',
        '"$REAL" "$@" | head -n 1; kill -9 $$',
    ]
    for fault in faults:
        with account.shim("squeue", f"{COUNT}; {fault}"):
            enough = polls(account) + 5
            await until(lambda: polls(account) >= enough)  # noqa: B023

    assert (r.events.states(running)[-1], r.events.states(held)[-1]) == ("running", "held")
    await r.open_gate(running)
    await r.client.release(held)
    assert [(await r.end(job_id)).state for job_id in (running, held)] == ["completed"] * 2


async def test_a_requeue_is_a_new_attempt_of_the_same_job(rig):
    r = await rig()
    job_id = await r.submit(f"echo $SLURM_JOB_ID; echo >started; {GATE}")
    await r.events.reaches(job_id, "running")
    status = await r.client.get(job_id)
    await until(lambda: r.read(status, "started"))
    await r.sh(f"scontrol requeue {status.native_id}")
    await r.events.reaches(job_id, "running", after=3)
    await r.open_gate(job_id)
    end = await r.end(job_id)

    assert [(event["state"], event["attempt"]) for event in r.events.changes(job_id)[2:]] == [
        ("running", 1), ("queued", 2), ("running", 2), ("completed", 2),
    ]  # fmt: skip
    assert await r.read(end) == f"{status.native_id}\n" * 2


async def test_by_default_queries_stay_within_twelve_a_minute_however_many_jobs_end(rig, servers):
    account = servers.account("slurm", "-budget")  # Nothing else may run commands as this login.
    shim = f'{COUNT}; exec "$REAL" "$@"'
    with account.shim("squeue", shim), account.shim("sacct", shim):
        before, began = polls(account), time.monotonic()
        r = await rig({"slurm": servers.cluster("slurm").cluster_config(account)})
        ends = await asyncio.gather(*(r.run(f"sleep {n / 2}") for n in range(30)))
        calls, minutes = polls(account) - before, (time.monotonic() - began) / 60

    assert {end.state for end in ends} == {"completed"}
    assert calls <= 8 + 12 * minutes + 1


@pytest.fixture(scope="module")
def forgetful():
    """A Slurm with no accounting, which forgets a job two seconds after its end."""
    with Sandbox.temporary({"slurm": {"accounting": False, "nodes": 1, "min_job_age": 2}}) as box:
        yield box.slurm


async def test_jobs_that_slurm_forgot_while_the_worker_was_down_get_their_true_result(rig, forgetful):
    r = await rig({"slurm": forgetful.cluster_config() | QUICK | {"poll_interval": 1}})
    scripts = {
        "fine": GATE,
        "failed": f"{GATE}exit 3",
        "stopped": f"trap 'exit 0' TERM; {GATE}",
        "killed": GATE,
    }
    for name, script in scripts.items():
        await r.submit(script.replace(GATE, f"echo >started; {GATE}"), name)
    await r.submit(job_id="removed", hold=True)
    for name in scripts:
        await r.events.reaches(name, "running")
    await r.events.reaches("removed", "held")
    jobs = {job.job_id: job for job in await r.client.list()}
    for name in scripts:
        await until(lambda: r.read(jobs[name], "started"))  # noqa: B023
    assert await r.worker.stop() == 0

    await r.sh(f"touch {jobs['fine'].workdir}/go {jobs['failed'].workdir}/go")
    await r.sh(f"scancel {jobs['stopped'].native_id} {jobs['removed'].native_id}")
    await r.sh(f"scancel --full --signal=KILL {jobs['killed'].native_id}")
    await until(lambda: not forgetful.admin("squeue", "-h", "-t", "all").stdout, "Slurm to forget", 150, 1)
    await r.start_worker()
    ends = {name: await r.end(name) for name in jobs}

    assert {name: (end.state, end.exit_code) for name, end in ends.items() if name != "killed"} == {
        "fine": ("completed", 0),
        "failed": ("failed", 3),
        "stopped": ("failed", None),
        "removed": ("lost", None),
    }
    # The wrapper may or may not get to write a record before it is killed too.
    assert ends["killed"].state in ("lost", "failed")
    assert ends["fine"].usage is None
