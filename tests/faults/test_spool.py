"""A spool that is full or read-only is reported, and never yields half a script or an untrue state."""

import asyncio
from contextlib import contextmanager

import pytest

from tests.faults.bench import Bench, script
from tests.harness import until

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


async def a_full_spool_yields_no_half_script(servers):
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
            assert all(file.stat().st_size < 2048 for file in spool(bench).glob("jobs/*/script.*"))
            full.unlink()
            await bench.ran_once(*jobs)
        await bench.health("up")
        for job_id in jobs:
            assert await bench.read(await bench.client.get(job_id)) == "whole\n"


async def a_read_only_spool_makes_jobs_wait(servers):
    async with Bench(servers, database="sqlite") as bench:
        running = await bench.job(gated=True)
        await bench.events.reaches(running, "running")
        with read_only(spool(bench), *filter(lambda path: path.is_dir(), spool(bench).rglob("*"))):
            waiting = await bench.job()
            bench.release(running)
            assert "cannot write" in (await bench.health("down"))["cause"]
            assert bench.events.states(waiting)[-1] in ("accepted", "waiting")
        await bench.ran_once(running, waiting)
        await bench.health("up")


async def a_job_that_cannot_record_its_start_does_not_begin(servers):
    async with Bench(servers, database="sqlite") as bench:
        job_id = await bench.job(hold=True)
        await bench.events.reaches(job_id, "held")
        with read_only(spool(bench) / "inbox"):
            await bench.client.release(job_id)
            end = await bench.events.end(job_id)
        assert (end["state"], end["reason"], bench.runs(job_id)) == ("failed", "launch_failure", 0)
        assert "running" not in bench.events.states(job_id)


async def a_spool_that_fails_under_a_running_script_changes_no_exit_code(servers):
    """A signal makes the wrapper wait for the script anew."""
    async with Bench(servers, database="sqlite") as bench:
        job_id = await bench.submit(f"#!/bin/sh\ntrap 'touch ~/signalled' USR1\n{script(gated=True)}exit 0\n")
        await until(lambda: bench.runs(job_id))
        await bench.events.reaches(job_id, "running")
        native_id = (await bench.client.get(job_id)).native_id
        for file in spool(bench).glob("jobs/*/remarks*"):
            file.chmod(0o400)
        with read_only(*spool(bench).glob("jobs/*")):
            await asyncio.to_thread(bench.account.run, f"scancel --batch -s USR1 {native_id}", check=True)
            await until((bench.account.home / "signalled").exists)
            bench.release(job_id)
            await bench.ran_once(job_id)


@pytest.mark.parametrize(
    "outcome",
    [
        a_full_spool_yields_no_half_script,
        a_read_only_spool_makes_jobs_wait,
        a_job_that_cannot_record_its_start_does_not_begin,
        a_spool_that_fails_under_a_running_script_changes_no_exit_code,
    ],
    indirect=True,
)
async def test_that(outcome):
    await outcome
