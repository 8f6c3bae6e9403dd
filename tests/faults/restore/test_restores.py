"""Restores of the database. Leaving a rig checks that each job's events have no gap and one end."""

import asyncio
import time
from contextlib import suppress

import aiohttp
import pytest

from broker import Refusal
from broker.jobs.restoring import NOTICED
from sandbox import ports
from tests.faults.restore.backups import back_up, lose_journal, restore
from tests.support import until
from tests.support.commands import command
from tests.support.events import EventLog

pytestmark = pytest.mark.slow


def standing(status):
    return status.state, status.exit_code, status.cluster, status.native_id, status.seq, status.tasks


async def standings(r, job_ids):
    return {job_id: standing(await r.client.get(job_id)) for job_id in job_ids}


async def results_kept(r, count):
    def kept():
        files = [file for name in r.accounts for file in r.spool_files(name, "jobs/*/[rc][el][so]*")]
        with suppress(FileNotFoundError):  # `result` moves into `closed` when the folder is packed.
            return len({file.parent for file in files if b'"digest"' in file.read_bytes()}) >= count

    await until(kept, "the results to be in the spools")


async def test_an_old_backup_runs_nothing_again_and_changes_no_end(sites, database):
    async with sites(database=database) as r:
        after = [{"job_id": "parent"}]
        await r.job("parent", gated=True)
        children = [await r.job(f"child{n}", code=n % 2, cluster=None, after=after) for n in range(6)]
        await r.job("array", cluster=None, after=after, array={"start": 1, "end": 3})
        await r.job("cancelled", cluster=None, after=after)
        await r.job("slow", gated=True, cluster=None, after=after, prefer={"name": "beta"})
        await r.job("untouched", cluster=None, after=[{"job_id": "slow"}])
        await r.events.reaches("parent", "running")
        backup = await back_up(r)

        await r.client.cancel("cancelled")
        await r.events.end("cancelled")
        r.release("parent")
        await r.job("unknown", code=3, cluster=None)
        await r.job("unknown-array", gated=True, cluster=None, array={"start": 0, "end": 1})
        await r.job("unknown-running", gated=True, cluster=None)
        ended = ["parent", *children, "array", "cancelled", "unknown"]
        await asyncio.gather(*map(r.events.end, ended))
        for job_id in ("slow", "unknown-array", "unknown-running"):
            await r.events.reaches(job_id, "running")
        before, history = await standings(r, ended), await r.client.history("child0")
        await r.worker.stop()
        await restore(r, backup)
        await r.start_worker()

        assert len(r.logged(NOTICED)) == 1
        assert await standings(r, ended) == before
        assert await r.client.history("child0") == history
        await r.job("unknown", code=3, cluster=None)
        with pytest.raises(Refusal, match="taken by a different job"):
            await r.job("unknown-array", cluster=None)
        await r.status_when(
            "unknown-array", lambda status: "send the request again" in (status.message or "")
        )
        r.release("slow", "unknown-running", "unknown-array")
        await r.events.reaches("unknown-running", "completed")  # although its request was never repeated
        await r.job("unknown-array", gated=True, cluster=None, array={"start": 0, "end": 1})
        await r.job("new", cluster=None)
        for job_id in ("slow", "untouched", "unknown-array", "new"):
            await r.events.reaches(job_id, "completed")
        assert await standings(r, ended) == before
        assert (await r.client.get("child0")).workdir
        once = [*children, "parent", "slow", "untouched", "unknown", "unknown-running", "new"]
        runs = dict.fromkeys(once, 1) | {"array": 3, "unknown-array": 2, "cancelled": 0}
        assert {job_id: r.runs(job_id) for job_id in runs} == runs


async def test_workers_that_run_on_notice_a_failover(sites, database):
    async with sites(database=database, workers=2 if database == "postgres" else 1) as r:
        await r.job("parent", gated=True)
        await r.job("child", gated=True, cluster=None, after=[{"job_id": "parent"}])
        await r.job("held", hold=True)
        await r.submit(f"trap 'echo got >>{r.dir}/signal.runs' USR1\n{r.script(gated=True)}", "signalled")
        await r.events.reaches("held", "held")
        await until(lambda: r.runs("parent") and r.runs("signalled"))
        await r.events.reaches("signalled", "running")
        backup = await back_up(r)
        r.release("parent")
        await r.client.release("held")
        await r.client.signal("signalled", "USR1")
        await r.events.end("held")
        await r.events.reaches("child", "running")
        await until(lambda: r.runs("signal") == 1, "the first signal")
        await restore(r, backup)

        await until(lambda: r.logged(NOTICED), "the restore to be noticed")
        # The restored database would give this signal the same id as the first one.
        await r.client.signal("signalled", "USR1")
        await until(lambda: r.runs("signal") == 2, "the second signal")
        r.release("child", "signalled")
        for job_id in ("parent", "child", "held", "signalled"):
            assert (await r.end(job_id)).state == "completed"
            assert r.runs(job_id) == 1


async def test_the_spools_alone_show_a_restore_and_hold_the_results(sites, database):
    async with sites(database=database) as r:
        after = [{"job_id": "parent"}]
        await r.job("parent", gated=True)
        children = [await r.job(f"child{n}", code=n % 2, cluster=None, after=after) for n in range(4)]
        await r.job("array", code=2, cluster=None, after=after, array={"start": 1, "end": 2})
        await r.job("slow", gated=True, cluster=None, after=after, prefer={"name": "beta"})
        await r.events.reaches("parent", "running")
        backup = await back_up(r)
        r.release("parent")
        await r.job("unknown", code=3, cluster=None)
        await r.job("taken", cluster="beta")
        await r.job("unknown-running", gated=True, cluster=None)
        ended = ["parent", *children, "array", "unknown", "taken"]
        await asyncio.gather(*map(r.events.end, ended))
        seen = {job_id: await r.events.reaches(job_id, "running") for job_id in ("slow", "unknown-running")}
        await results_kept(r, len(ended))
        before = await standings(r, ended)
        await r.worker.stop()
        r.events.check()
        await restore(r, backup)
        await lose_journal(r)
        # From here on `seq` may skip, and an event that is announced again has another time.
        earlier, r.events.check = len(r.events.messages), lambda: None
        await r.start_worker()

        await until(lambda: r.logged("every site has been reconciled"), "the spools to be read")
        assert len(r.logged(NOTICED)) >= 1
        await r.job("unknown", code=3, cluster=None)
        await r.job("unknown-running", gated=True, cluster=None)
        with pytest.raises(Refusal, match="taken by a different job"):
            await r.job("taken", code=1, cluster="alpha")
        for job_id in ended:
            await r.status_when(job_id, lambda status: status.state.final)
        assert await standings(r, ended) == before
        r.release("slow", "unknown-running")
        for job_id, running in seen.items():
            final = await r.events.first(job_id=job_id, state="completed")
            assert final["seq"] > running["seq"]
            assert final["native_id"] == running["native_id"]
        again = EventLog()
        for message in r.events.messages[earlier:]:
            await again.deliver(message)
        for job_id in ended:
            assert all(event["seq"] <= before[job_id][4] for event in again.changes(job_id))
        runs = dict.fromkeys([*ended, *seen], 1) | {"array": 2}
        assert {job_id: r.runs(job_id) for job_id in runs} == runs


async def test_jobs_wait_for_a_site_that_is_down_only_if_they_could_have_run_there(sites):
    async with sites(http_listen=f"127.0.0.1:{(port := ports.reserve())}") as r:
        await r.job("parent", gated=True)
        for job_id, selector in (("anywhere", {}), ("at-alpha", {"name": "alpha"})):
            await r.job(job_id, cluster=None, selector=selector, after=[{"job_id": "parent"}])
        await r.job("ran", gated=True, cluster="beta")
        await r.events.reaches("parent", "running")
        backup = await back_up(r)
        await r.events.reaches("ran", "running")
        await r.run("true")
        await r.worker.stop()
        await restore(r, backup)
        r.cut_off("beta")
        r.release("parent", "ran")
        await r.start_worker()

        await r.events.reaches("parent", "completed")
        noticed = time.time()
        # Even the job that asks for alpha waits, because a move that was lost may have taken it to beta.
        waiting = ("anywhere", "at-alpha", "ran")
        for job_id in waiting:
            await r.status_when(job_id, lambda job: "waiting to hear from beta" in (job.message or ""))
        await until(lambda: time.time() > noticed + 1, "the second of the restore to pass")
        assert (await r.run("true", cluster="alpha")).state == "completed"
        async with aiohttp.request("GET", f"http://127.0.0.1:{port}/metrics") as response:
            lines = (await response.text()).splitlines()
        assert {"hpc_broker_restores_total 1.0", "hpc_broker_jobs_restored 3.0"} <= set(lines)
        assert "beta has yet to be reconciled" in (await command(r.config_file, "check", "alpha")).out
        assert r.runs("anywhere") == 0
        r.relays["beta"].accept()
        for job_id in waiting:
            await r.events.reaches(job_id, "completed")
            assert r.runs(job_id) == 1


async def test_an_exit_that_left_the_inbox_survives_a_restore_that_lost_no_event(sites):
    async with sites() as r:
        await r.job("job", gated=True)
        await r.events.reaches("job", "running")
        await until(lambda: not r.spool_files("alpha", "inbox/*,*"), "the start record to be stored")
        backup = await back_up(r)
        # With no poll there is no verdict, so nothing is announced.
        broken = r.accounts["alpha"].shim(
            "squeue", "echo 'slurm_load_jobs error: Unable to contact' >&2; exit 1"
        )
        with broken:
            await r.events.first(type="cluster.health", site="alpha", health="down")
            r.release("job")
            (kept,) = r.spool_files("alpha", "jobs/*/result")
            await until(lambda: "exited" in kept.read_text() and not r.spool_files("alpha", "inbox/*,*"))
            await r.worker.kill()
        await restore(r, backup)
        await r.start_worker()
        await r.events.reaches("job", "completed")
        assert [entry["cause"] for entry in r.logged(NOTICED)] == ["it lacks what has been done in the spool"]


async def test_restarts_and_a_dead_site_are_not_taken_for_a_restore(sites):
    async with sites(database="postgres") as r:
        await r.run("true")
        await r.job("running", gated=True, cluster="beta")
        await r.events.reaches("running", "running")
        await r.worker.stop()
        r.cut_off("beta")
        await r.start_worker()
        assert (await r.run("true", cluster=None)).cluster == "alpha"
        r.relays["beta"].accept()
        r.release("running")
        await r.events.reaches("running", "completed")
        assert not r.logged(NOTICED)
