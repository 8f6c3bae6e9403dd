"""Sites are shared out among the workers, move when one goes, and are worked on by one at a time."""

import asyncio
import os
import time
from collections import Counter

import pytest

from broker.consumers.relay import LEASE as RELAY
from broker.jobs.pacing import TokenBucket
from broker.worker.lease_manager import LIFETIME, RENEWAL
from tests.faults.bench import Bench
from tests.support import until

pytestmark = [pytest.mark.side_by_side("servers"), pytest.mark.timeout(480)]

SITES = tuple("abcdef")
LAPSED = "the leases were not renewed in time, so their services start again"
# In the PostgreSQL protocol: the start of an Execute message, which leaves the server inside a statement.
EXECUTE = b"E\0\0\0\x09"


async def spread(bench, *shares, sites=SITES, without=None):
    """Wait until the sites are held in these shares, and return how long that took."""

    async def reached():
        holders = await bench.holders()
        loads = Counter(holders.get(site) for site in sites)
        return not {None, without} & loads.keys() and sorted(loads.values()) == sorted(shares)

    began = time.monotonic()
    await until(reached, f"shares of {shares}", interval=0.1)
    return time.monotonic() - began


def with_clock_ahead(bench, seconds):
    """The environment for a worker on a machine whose clock is wrong."""
    patch = f"import time\nreal = time.time\ntime.time = lambda: real() + {seconds}\n"
    (bench.dir / "sitecustomize.py").write_text(patch)
    return os.environ | {"PYTHONPATH": str(bench.dir)}


@pytest.mark.side_by_side(None)  # It counts the sites that move, so no lease should lapse for lack of CPU.
async def test_sites_spread_and_move(servers, pytestconfig):
    async with Bench(servers, SITES) as bench:
        await spread(bench, 6)
        jobs = [await bench.job(gated=True, cluster=site) for site in SITES]
        await bench.start_worker()
        await spread(bench, 3, 3)
        before = await bench.holders()
        await bench.start_worker(with_clock_ahead(bench, 3600))
        await spread(bench, 2, 2, 2)
        after = await bench.holders()
        moved = sum(before[site] is not after[site] for site in SITES)
        # More sites may move only if the machine stalled for so long that a worker could not renew in time.
        assert moved == 2 or any(worker.entries(LAPSED) for worker in bench.workers)

        # Not even a submit that hangs keeps a stopped worker's sites from moving.
        leaving = bench.workers[0]
        hang = 'touch "$HOME/hanging"; until [ -e "$HOME/hang.go" ]; do sleep 0.2; done; exec "$REAL" "$@"'
        with bench.account.shim("sbatch", hang):
            jobs.append(await bench.job(cluster=next(site for site in SITES if after[site] is leaving)))
            await until((bench.account.home / "hanging").exists)
            leaving.process.terminate()
            after_stop = await spread(bench, 3, 3, without=leaving)
            bench.release("hang")
        assert await leaving.exited() == 0
        # Its row is gone, so it handed its leases back, unless a busy database kept it waiting too long.
        if not [e for e in leaving.entries("the leases are left to run out") if "too slow" in e["cause"]]:
            assert len(await bench.sql("SELECT name FROM workers")) == 2

        bench.workers[2].process.kill()
        after_kill = await spread(bench, 6, without=bench.workers[2])
        assert LIFETIME + RENEWAL < 15, "the time within which a killed worker's sites are promised to move"
        if pytestconfig.getoption("--all"):  # A starved machine could miss the promised times.
            assert after_stop < 2 and after_kill < 15
        for job_id in jobs:
            bench.release(job_id)
        await bench.ran_once(*jobs)


async def test_load_does_not_grow_with_workers(servers):
    table = {"poll_interval": 2, "queries_per_minute": 60}
    async with Bench(servers, table=table, workers=3) as bench:
        await bench.health("up")
        count = 'echo "${0##*/}" >>"$HOME/calls"; exec "$REAL" "$@"'
        began, calls = time.monotonic(), bench.account.home / "calls"
        with (
            bench.account.shim("sbatch", count),
            bench.account.shim("squeue", count),
            bench.account.shim("sacct", count),
        ):
            for _ in range(3):
                await bench.ran_once(*[await bench.job() for _ in range(4)])
        made = Counter(calls.read_text().split())
        assert made.pop("sbatch") == 12
        # There is one holder, unless a starved machine has let the lease lapse.
        holders = sum(e["site"] == "alpha" for worker in bench.workers for e in worker.entries("lease taken"))
        assert 0 < made.total() <= holders * TokenBucket.BURST + time.monotonic() - began
        assert bench.wires["alpha"].connections <= holders


async def test_a_woken_worker_does_no_harm(servers):
    """It wakes with a submission stored but not sent, of a job that its successor has since run."""
    async with Bench(servers) as bench:
        sleeper = bench.worker
        running = await bench.job(gated=True)
        await bench.events.reaches(running, "running")
        await bench.start_worker(wired=False)
        await until(lambda: bench.worker.entries("lease taken"))
        assert (await bench.holders())["alpha"] is sleeper

        # The batch is held up on its way, and arrives when the worker has woken.
        bench.wires["alpha"].freeze()
        unsent = await bench.job()
        await until(lambda: bench.sql("SELECT 1 FROM jobs WHERE phase = 'sending'"), "a try to be stored")
        sleeper.pause()
        await spread(bench, 1, sites=["alpha"], without=sleeper)
        await bench.ran_once(unsent)
        bench.release(running)
        await bench.ran_once(running)

        with bench.account.shim("sbatch", 'touch "$HOME/again"; exec "$REAL" "$@"'):
            bench.wires["alpha"].thaw()
            sleeper.resume()
            await until(lambda: [e for e in sleeper.entries("lease given up") if e["site"] == "alpha"])
            await bench.client.get(unsent)
        await bench.ran_once(await bench.job(), unsent, running)
        assert not (bench.account.home / "again").exists()
        assert not bench.events.matching(health="down")


async def test_a_worker_that_dies_inside_a_statement_keeps_no_lock(servers):
    """PostgreSQL hears nothing of its death, and has no time limit for the rest of a statement."""
    async with Bench(servers) as bench:
        dying, store = bench.worker, bench.wires["postgres"]
        await bench.health("up")
        await bench.start_worker(wired=False)
        store.strand_after(b"sending", EXECUTE)
        job_id = await bench.job()
        await until(lambda: store.tripped)
        dying.process.kill()
        await spread(bench, 1, sites=["alpha"], without=dying)
        await bench.ran_once(job_id)


async def test_a_worker_cut_off_from_rabbitmq_lets_another_publish(servers):
    async with Bench(servers) as bench:
        await bench.health("up")
        await bench.start_worker(wired=False)
        await until(lambda: bench.worker.entries("lease taken"))
        assert (await bench.holders())[RELAY] is bench.workers[0]
        bench.wires["rabbitmq"].refuse()
        bench.wires["rabbitmq"].cut()
        await bench.ran_once(await bench.job())


async def test_a_slow_or_dead_site_delays_no_other(servers):
    async with Bench(servers, ("well", "slow", "silent", "dead"), database="sqlite") as bench:
        for site in ("well", "slow", "silent", "dead"):
            await bench.health("up", site)
        bench.wires["slow"].delay = 60
        bench.wires["silent"].freeze()
        bench.wires["dead"].refuse()
        bench.wires["dead"].cut()
        others = await asyncio.gather(
            *(bench.job(cluster=site) for site in ("slow", "silent", "dead") for _ in range(20))
        )
        job_id = await bench.job(cluster="well")
        # That is within the 20 s that it takes to give up on a silent link.
        await bench.events.reaches(job_id, "queued", timeout=17)
        await bench.ran_once(job_id)
        assert {tuple(bench.events.states(other)) for other in others} == {("accepted",)}
