"""A spool that is full or read-only is reported, and never yields half a script or an untrue state."""

import asyncio
from contextlib import contextmanager, suppress

import pytest

from tests.faults.bench import Bench, script
from tests.support import QUICK, until

pytestmark = pytest.mark.side_by_side("servers")

# Every script on the login node runs under `timeout`. Writes then stop at 2 KiB, as on a disk that fills up.
FILLS_UP = """[ ! -e "$HOME/full" ] || { trap '' XFSZ; ulimit -f 4; }; exec "$REAL" "$@\""""


@contextmanager
def read_only(*folders):
    for folder in folders:
        folder.chmod(0o500)
    try:
        yield
    finally:
        for folder in folders:
            folder.chmod(0o700)


def spool(bench):
    (folder,) = (bench.account.home / ".hpc-broker").iterdir()
    return folder


async def test_a_full_spool_yields_no_half_script(servers):
    async with Bench(servers, database="sqlite", workers=0) as bench:
        full = bench.account.home / "full"
        with bench.account.shim("timeout", FILLS_UP):
            await bench.start_worker()
            await bench.ran_once(await bench.job())
            full.touch()
            long = f"{script()}{'# padding' * 1000}\necho whole\n"
            jobs = [await bench.submit(long) for _ in range(3)]
            assert "cannot write" in (await bench.health("down"))["cause"]
            assert not await bench.in_scheduler()

            # A batch that is still running may not have removed its half-written scripts yet.
            def no_half_script():
                with suppress(FileNotFoundError):
                    return all(file.stat().st_size < 2048 for file in spool(bench).glob("jobs/*/script.*"))

            await until(no_half_script, "the half scripts to be removed")
            full.unlink()
            await bench.ran_once(*jobs)
        await bench.health("up")
        for job_id in jobs:
            assert await bench.read(await bench.client.get(job_id)) == "whole\n"


async def test_a_read_only_spool_makes_jobs_wait(servers):
    async with Bench(servers, database="sqlite") as bench:
        running = await bench.job(gated=True)
        await bench.events.reaches(running, "running")
        with unwritable(spool(bench)):
            waiting = await bench.job()
            bench.release(running)
            assert "cannot write" in (await bench.health("down"))["cause"]
            await bench.events.reaches(waiting, "accepted")
            assert bench.events.states(waiting)[-1] in ("accepted", "waiting")
        await bench.ran_once(running, waiting)
        await bench.health("up")


async def test_a_file_that_a_probe_left_does_not_pass_for_room(servers):
    """The shim keeps each probe's file, as when a spool turns read-only in the middle of a probe."""
    async with Bench(servers, database="sqlite", workers=0) as bench:
        with bench.account.shim("rm", 'case "$*" in */.probe.*) exit 1 ;; esac; exec "$REAL" "$@"'):
            await bench.start_worker()
            job_id = await bench.job(hold=True)
            await bench.events.reaches(job_id, "held")
            await bench.health("up")
            with read_only(spool(bench) / "inbox"):
                assert "cannot write" in (await bench.health("down"))["cause"]
            await bench.client.cancel(job_id)
            await bench.events.reaches(job_id, "cancelled")


@contextmanager
def unwritable(folder):
    """No file can be made, renamed or removed there, as on a file system that has gone read-only."""
    with read_only(folder, *filter(lambda path: path.is_dir(), folder.rglob("*"))):
        yield


@pytest.mark.parametrize("scheduler", ["slurm", "sge"])
async def test_jobs_that_start_or_end_while_the_spool_is_full_get_their_true_result(servers, scheduler):
    async with Bench(servers, database="sqlite", cluster=servers.cluster(scheduler)) as bench:
        queued = await bench.job(hold=True)
        passing, failing = await bench.job(gated=True), await bench.submit(f"{script(gated=True)}exit 3")
        for job_id, state in ((queued, "held"), (passing, "running"), (failing, "running")):
            await bench.events.reaches(job_id, state)
        native_id = (await bench.client.get(queued)).native_id
        with unwritable(spool(bench)):
            release = {"slurm": "scontrol release", "sge": "qrls"}[scheduler]
            await asyncio.to_thread(bench.account.run, f"{release} {native_id}", check=True)
            bench.release(passing)
            bench.release(failing)
            assert "Permission denied" in (await bench.health("down"))["cause"]
            await bench.status_when(queued, lambda job: job.record.nodes)
            await asyncio.sleep(3 * QUICK["grace_period"])  # the length of the fault
            assert bench.runs(queued) == 0
        await bench.ran_once(queued, passing)
        assert (await bench.events.end(failing))["exit_code"] == 3
        await bench.health("up")
        assert [event["health"] for event in bench.events.matching(type="cluster.health")] == [
            "up",
            "down",
            "up",
        ]


async def test_a_spool_that_cannot_be_listed_is_not_taken_for_empty(servers):
    """On Grid Engine a finished job leaves the queue at once, so only its record can tell how it ended."""
    async with Bench(servers, database="sqlite", cluster=servers.cluster("sge")) as bench:
        job_id = await bench.job(gated=True)
        await bench.events.reaches(job_id, "running")
        inbox, root = spool(bench) / "inbox", spool(bench).parent
        inbox.chmod(0o300)
        bench.release(job_id)
        assert "cannot read the spool" in (await bench.health("down"))["cause"]
        await until(lambda: not bench.account.run("qstat").stdout.count("h-"), "the job to end", 60, 1)
        # Then its file system goes away, and leaves an empty mount point.
        away = root.rename(root.with_name("away"))
        (away / inbox.relative_to(root)).chmod(0o700)
        await asyncio.sleep(3 * QUICK["grace_period"])  # the length of the fault
        assert bench.events.states(job_id)[-1] == "running" and not root.exists()
        away.rename(root)
        await bench.ran_once(job_id)
        await bench.health("up")


async def test_slurms_word_stands_in_for_an_exit_record_that_was_lost(servers):
    async with Bench(servers, database="sqlite") as bench:
        with bench.account.shim("ls", '"$REAL" "$@" | sed /,exited,/d'):
            passing, failing = await bench.job(), await bench.submit(f"{script()}exit 3")
            await bench.ran_once(passing)
            assert (await bench.events.end(failing))["exit_code"] == 3


async def test_the_file_for_signals_is_there_before_the_script_starts(servers):
    """NFS would remember for a minute that the wrapper had not found it."""
    async with Bench(servers, database="sqlite", cluster=servers.cluster("sge")) as bench:
        end = await bench.run('ls "${0%/*}"')
        assert "signals.1" in (await bench.read(end)).split()


async def test_a_spool_that_fails_under_a_running_script_changes_no_exit_code(servers):
    """A signal makes the wrapper wait for the script anew."""
    async with Bench(servers, database="sqlite") as bench:
        job_id = await bench.submit(f"#!/bin/sh\ntrap 'touch ~/signalled' USR1\n{script(gated=True)}exit 0\n")
        await until(lambda: bench.runs(job_id))
        await bench.events.reaches(job_id, "running")
        native_id = (await bench.client.get(job_id)).native_id
        for file in spool(bench).glob("jobs/*/report*"):
            file.chmod(0o400)
        with read_only(*spool(bench).glob("jobs/*")):
            await asyncio.to_thread(bench.account.run, f"scancel --batch -s USR1 {native_id}", check=True)
            await until((bench.account.home / "signalled").exists)
            bench.release(job_id)
            await bench.ran_once(job_id)


@pytest.mark.parametrize("restart", [False, True])
async def test_a_task_that_ends_while_its_folder_is_full_is_sealed_once_there_is_room(servers, restart):
    async with Bench(servers, database="sqlite") as bench:
        gate = "until [ -e ~/go.$HPC_ARRAY_INDEX ]; do sleep 0.1; done"
        job_id = await bench.submit(f"{script()}{gate}", array={"end": 1})
        await until(lambda: bench.runs(job_id) == 2)
        (folder,) = spool(bench).glob("jobs/*")
        with read_only(folder):
            (bench.account.home / "go.0").touch()
            await bench.status_when(job_id, lambda job: job.tasks.get("completed"))
            await until(lambda: not list(spool(bench).glob("inbox/*")), "the records to be stored")
            if restart:
                await bench.worker.kill()
            else:
                await asyncio.sleep(2 * QUICK["poll_interval"])  # the length of the fault
        if restart:
            await bench.start_worker()
        await until((folder / "closed.0").exists, "the task to be sealed")
        (bench.account.home / "go.1").touch()
        assert (await bench.end(job_id)).state == "completed"
        assert bench.runs(job_id) == 2
