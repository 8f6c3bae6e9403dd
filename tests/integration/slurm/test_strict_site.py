"""Jobs on a Slurm whose controller fills up, and whose submit filter refuses or rewrites them."""

from functools import partial
from pathlib import Path

import pytest

from sandbox import Sandbox
from tests.support import GATE, QUICK, Rig, until

ROOM = 40


def _slurm(**options):
    return Sandbox.temporary({"slurm": {"accounting": False, "nodes": 1, **options}})


def _site(servers, cluster):
    table = cluster.cluster_config() | QUICK | {"poll_interval": 1, "submit_timeout": 10}
    return Rig(servers, {"slurm": table})


@pytest.fixture(scope="module")
def cluster():
    """It must remember ended jobs until a poll has seen them, because it has no accounting."""
    job_submit = Path(__file__).with_name("job_submit.lua").read_text()
    with _slurm(job_submit=job_submit) as box:
        yield box.slurm


@pytest.fixture(scope="module")
async def site(servers, cluster):
    async with _site(servers, cluster) as rig:
        yield rig


@pytest.fixture
def small_cluster():
    with _slurm(min_job_age=2, extra_conf=f"MaxJobCount={ROOM}") as box:
        yield box.slurm


@pytest.fixture
async def small_site(servers, small_cluster):
    async with _site(servers, small_cluster) as rig:
        yield rig


async def test_a_filter_that_refuses_in_the_words_of_a_limit_rejects_the_job(site):
    status = await site.run(name="spent")
    assert status.state == "rejected"
    assert "the allocation of this project is spent" in status.message


async def test_a_job_and_an_array_are_followed_after_a_filter_has_rewritten_them(site):
    job = await site.submit(GATE + "echo done; exit 3", name="rewritten")
    array = await site.submit(name="rewritten", array={"start": 1, "end": 2})
    await site.status_when(job, lambda status: status.record and status.record.native_state == "RUNNING")
    await site.open_gate(job)
    status = await site.end(job)
    assert (status.state, status.exit_code, await site.read(status)) == ("failed", 3, "done\n")
    assert (await site.end(array)).state == "completed"


async def test_jobs_wait_for_a_full_controller_and_then_run_once(small_site, small_cluster):
    site, account = small_site, small_cluster.account
    fill = "sbatch --hold --output=/dev/null --job-name=filler --wrap=true"
    account.run(f"while {fill} --test-only; do {fill}; done", check=True)
    # As at many sites, the real command is the child of a wrapper.
    with account.shim("sbatch", '"$REAL" "$@"; exit'):
        jobs = [await site.submit(f"echo {number} >>~/ran") for number in range(3)]
        for job in jobs:
            await site.status_when(job, lambda status: "controller is full" in (status.message or ""))
        account.run("scancel --name=filler", check=True)
        assert [(await site.end(job, 150)).state for job in jobs] == ["completed"] * 3
    assert sorted(account.run("cat ran").stdout.split()) == ["0", "1", "2"]


async def test_without_accounting_a_cancel_and_a_time_limit_are_told_from_success(site, cluster):
    script = "trap 'exit 0' TERM; echo >started; sleep 600 & wait"
    cancelled = await site.submit(script)
    late = await site.submit(script, resources={"walltime": "1h"})
    ids = {}
    for job in (cancelled, late):
        status = await site.status_when(job, lambda status: status.state == "running")
        await until(partial(site.read, status, "started"))
        ids[job] = status.native_id
    cluster.account.run(f"scancel {ids[cancelled]}", check=True)
    # The shortest limit is a minute, so the job's end is brought forward.
    cluster.admin("scontrol", "update", f"JobId={ids[late]}", "EndTime=now+2")
    ends = [await site.end(job, 120) for job in (cancelled, late)]
    assert [(end.state, end.reason, end.exit_code) for end in ends] == [
        ("cancelled", None, None),
        ("failed", "time_limit", None),
    ]


async def test_a_cancelled_job_that_exits_with_zero_and_loses_its_record_has_not_completed(site, cluster):
    with cluster.account.shim("mv", 'case $3 in */inbox/*) ;; *) exec "$REAL" "$@" ;; esac'):
        jobs = [await site.submit("trap 'exit 0' TERM; echo >started; sleep 600 & wait") for _ in range(2)]
        for job in jobs:
            status = await site.status_when(job, lambda status: status.state == "running")
            await until(partial(site.read, status, "started"))
        await site.client.cancel(jobs[0])
        cluster.account.run(f"scancel {status.native_id}", check=True)
        assert [(await site.end(job)).state for job in jobs] == ["cancelled"] * 2
