"""One job's files, requests or internal errors hold up no other job."""

import os
import sys

import aiohttp
import pytest

from sandbox import ports
from tests.faults.bench import Bench
from tests.support import Worker, until

pytestmark = pytest.mark.side_by_side("servers")

# The command hangs on any path with "hung" in it, until the test mends that.
HANGS = 'case "$*" in *hung*) [ -e ~/mended ] || exec sleep 100 ;; esac; exec "$REAL" "$@"'
# A worker with a bug, which a job's name sets off.
WITH_A_BUG = """
from broker.cli import app
from broker.placement.cluster_view import ClusterView
from broker.spool import launch

def spoil(owner, name, sign):
    real = getattr(owner, name)
    setattr(owner, name, lambda *args, **more: 1 / 0 if sign in repr(args) else real(*args, **more))

spoil(ClusterView, "candidates", "spoils-placing")
spoil(launch, "launch_file", "spoils-the-launch")
app.main()
"""


async def test_a_working_directory_that_hangs_makes_only_its_job_wait(servers):
    async with Bench(servers, database="sqlite", workers=0) as bench:
        home = bench.account.home
        with bench.account.shim("mkdir", HANGS):
            for name in ("before", "hung", "after"):
                job = {"script": "true", "cluster": "alpha", "workdir": f"{home}/{name}"}
                await bench.publish("default.submit", {"type": "submit", "job_id": name, "job": job})
            await bench.start_worker()
            for name in ("before", "after"):
                await bench.events.reaches(name, "completed")
            status = await bench.status_when("hung", lambda status: status.state != "accepted")
            assert (status.state, "working directory hung" in status.message) == ("waiting", True)
            (home / "mended").touch()
            await bench.events.reaches("hung", "completed")


async def test_a_standard_error_that_hangs_does_not_hold_up_final_events(servers):
    async with Bench(servers, database="sqlite", workers=0, table={"query_timeout": 300}) as bench:
        with bench.account.shim("tail", HANGS):
            await bench.start_worker()
            for name in ("first", "hung", "last"):
                await bench.submit("echo oops >&2; exit 3", name, workdir=f"{bench.account.home}/{name}")
            ends = [await bench.end(name) for name in ("first", "hung", "last")]
    assert [(end.exit_code, end.stderr_tail) for end in ends] == [(3, "oops\n"), (3, None), (3, "oops\n")]


async def test_an_update_that_always_fails_lets_other_jobs_requests_through(servers):
    timeout = 'echo "slurm_update error: Socket timed out on send/recv operation" >&2; exit 1'
    shim = f'if [ "$1" = update ] && [ ! -e ~/"$2" ]; then {timeout}; fi; exec "$REAL" "$@"'
    async with Bench(servers, database="sqlite", workers=0) as bench:
        with bench.account.shim("scontrol", shim):
            await bench.start_worker()
            *bad, good = [await bench.job(hold=True) for _ in range(4)]

            async def let_through(job_id):
                native_id = (await bench.events.reaches(job_id, "held"))["native_id"]
                (bench.account.home / f"JobId={native_id}").touch()

            await let_through(good)
            for job_id in (*bad, good):
                await bench.events.reaches(job_id, "held")
                update = {"type": "update", "job_id": job_id, "changes": {"resources": {"walltime": "7m"}}}
                await bench.publish("default.update", update)
            await bench.events.first(type="job.updated", job_id=good)
            await until(lambda: bench.worker.entries("could not pass on a request"), "a failure")
            # The shim stays, because removing it would fail a call that had just found it.
            for job_id in bad:
                await let_through(job_id)
            for job_id in bad:
                await bench.events.first(type="job.updated", job_id=job_id)
        for job_id in (*bad, good):
            await bench.client.cancel(job_id)
            await bench.events.reaches(job_id, "cancelled")


async def test_an_internal_error_rejects_the_one_job_that_meets_it(servers):
    async with Bench(servers, database="sqlite", workers=0) as bench:
        program = (sys.executable, "-c", WITH_A_BUG)
        listen = f"{ports.HOST}:{ports.reserve()}"
        worker = Worker(bench.write_config(http_listen=listen), bench.dir / "buggy.log", os.environ, program)
        try:
            await worker.started()
            unplaced = await bench.submit("true spoils-placing", cluster=None)
            unsent = await bench.submit("true spoils-the-launch")
            await bench.ran_once(await bench.job(cluster=None))
            for job_id, stage in ((unplaced, "planning"), (unsent, "submitting")):
                end = await bench.end(job_id)
                assert (end.state, end.message.startswith(stage)) == ("rejected", True)
                await until(lambda stage=stage: worker.entries(f"internal error in {stage} a job"), "the log")
            assert len(worker.faults()) == 2
            warning = "submitting a job met an internal error, which the worker's log describes"
            await bench.events.first(type="cluster.health", health="up", warning=warning)
            async with aiohttp.request("GET", f"http://{listen}/healthz") as response:
                lines = (await response.text()).splitlines()
            assert sorted(lines) == [
                "ok",
                f"warning: _planner: {warning.replace('submitting', 'planning')}",
                f"warning: alpha: {warning}",
            ]
        finally:
            await worker.kill()
