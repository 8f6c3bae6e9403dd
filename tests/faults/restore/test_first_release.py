"""Databases and spools as the first release left them, made by its own workers."""

import asyncio
import os

import pytest

from broker.jobs.restoring import NOTICED
from sandbox import slurm_releases
from tests.faults.restore.backups import back_up, restore
from tests.support import until

AFTER = [{"job_id": "parent"}]


async def start_jobs(r, release):
    await r.start_worker(os.environ | {"PYTHONPATH": str(release), "PYTHONSAFEPATH": "1"})
    await r.job("parent", gated=True)
    await r.job("on-beta", gated=True, cluster="beta")
    await r.job("array", code=2, cluster=None, after=AFTER, array={"start": 1, "end": 2})
    for number in range(4):
        await r.job(f"child{number}", code=number % 2, cluster=None, after=AFTER)
    for job_id in ("parent", "on-beta"):
        await r.events.reaches(job_id, "running")
    assert not r.spool_files("alpha", "serial"), "this is not the first release"
    return {"parent": 1, "on-beta": 1, "array": 2} | {f"child{number}": 1 for number in range(4)}


async def ends(r, job_ids):
    statuses = [await r.status_when(job_id, lambda status: status.state.final) for job_id in job_ids]
    return [(one.job_id, one.state, one.exit_code, one.cluster, one.native_id, one.tasks) for one in statuses]


async def test_the_backup_from_before_an_upgrade_can_be_restored_after_it(sites, release, database):
    async with sites(database=database, workers=0) as r:
        runs = await start_jobs(r, release)
        await r.worker.stop()
        backup = await back_up(r)
        await r.start_worker()
        r.release("parent", "on-beta")
        await asyncio.gather(*map(r.events.end, runs))
        before = await ends(r, runs)
        assert not r.logged(NOTICED)
        await r.worker.stop()

        await restore(r, backup)
        await r.start_worker()
        await until(lambda: r.logged("every site has been reconciled"), "the spools to be read")
        assert await ends(r, runs) == before
        assert (await r.run("true", cluster=None)).state == "completed"
        assert {job_id: r.runs(job_id) for job_id in runs} == runs


@pytest.mark.skipif(slurm_releases.system_version() >= "23.02", reason="that release needs an older Slurm")
async def test_a_restore_is_noticed_although_the_first_release_did_the_lost_work(sites, release):
    async with sites(slurm="slurm-system", workers=0) as r:
        runs = await start_jobs(r, release)
        backup = await back_up(r)
        r.release("parent", "on-beta")
        await asyncio.gather(*map(r.events.end, runs))
        before = await ends(r, runs)

        def closed():
            return sum(len(r.spool_files(name, "jobs/*/closed")) for name in r.accounts) == len(runs)

        await until(closed, "the folders to be closed")
        await r.worker.stop()
        r.events.check()
        r.events.check = lambda: None  # That release kept no journal, so the ends are announced again.
        await restore(r, backup)
        await r.start_worker()
        assert await ends(r, runs) == before
        assert r.logged(NOTICED)
        assert {job_id: r.runs(job_id) for job_id in runs} == runs
