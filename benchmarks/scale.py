"""What one tenant's large work costs a worker, and what another tenant notices of it.

Each case runs at `--fraction` of its full size, on a worker of its own with SQLite.
"""

import asyncio
import io
import time
from contextlib import asynccontextmanager, redirect_stdout
from itertools import count
from statistics import median

from more_itertools import chunked

from benchmarks.harness import clear
from broker import Client
from broker.database import jobs
from broker.database.engine import open_database
from broker.messages.job import Job
from sandbox import Sandbox
from tests.integration.database import rows
from tests.support import Rig, until
from tests.support.servers import Servers

SLURM = {"accounting": False, "min_job_age": 2, "extra_conf": "MaxArraySize=100001\nMaxJobCount=300000"}
LONG = 3600
_ids = count()


class _JobEventsOnly(Rig):
    """Keeping the events of 100,000 tasks would make the benchmark itself the largest process."""

    async def _subscribe(self, queue):
        await queue.unbind(self.names.events, "#")
        await queue.bind(self.names.events, "*.job.#")
        await super()._subscribe(queue)

    async def _shut_down(self):
        with redirect_stdout(io.StringIO()):  # A rig prints its workers' logs.
            await super()._shut_down()


@asynccontextmanager
async def _two_tenants(box, **noisy):
    """Both tenants use one login, so that they share a site's table, commits and polls."""
    clusters = {"alpha": box.slurm.cluster_config() | {"tenants_trust_each_other": True}}
    tenant = {"amqp_users": ["sandbox"], "clusters": ["alpha"]}
    async with (
        _JobEventsOnly(Servers(box, "b"), clusters, tenants={"a": tenant | noisy, "quiet": tenant}) as r,
        Client(r.amqp_url, "a", r.names.namespace, timeout=LONG) as r.noisy,
        Client(r.amqp_url, "quiet", r.names.namespace, timeout=LONG) as r.quiet,
    ):
        await _quiet_job(r)
        r.idle = [await _quiet_job(r) for _ in range(10)]
        yield r
    await clear(box.slurm)


def _job(**fields):
    """It is pending in Slurm, and not held."""
    return {"cluster": "alpha", "script": "#!/bin/sh\n#SBATCH --begin=now+7days\ntrue", **fields}


async def _quiet_job(r):
    """Milliseconds until a job is `queued`, and for a `get` of it."""
    job_id, began = f"q{next(_ids)}", time.monotonic()
    await r.quiet.submit(job_id, _job())
    await r.events.reaches(job_id, "queued", tenant="quiet", timeout=LONG)
    queued = time.monotonic()
    await r.quiet.get(job_id)
    return 1000 * (queued - began), 1000 * (time.monotonic() - queued)


async def _during(r, work):
    cpu, task, samples = r.worker.cpu_seconds(), asyncio.ensure_future(work), []
    while not samples or not task.done():
        samples.append(await _quiet_job(r))
        await asyncio.wait([task], timeout=0.5)
    await task
    figures = {
        "worker's CPU s": r.worker.cpu_seconds() - cpu,
        "worker's peak MB": r.worker.megabytes("VmHWM"),
    }
    for column, name in enumerate(("to `queued`", "`get`")):
        figures[f"quiet tenant's {name}, idle, ms"] = median(one[column] for one in r.idle)
        figures[f"quiet tenant's {name}, median ms"] = median(one[column] for one in samples)
        figures[f"quiet tenant's {name}, worst ms"] = max(one[column] for one in samples)
    return {name: [value] for name, value in figures.items()}


def _case(measure):
    async def run(_box, options):
        with Sandbox.temporary({"slurm": SLURM}) as box:
            await asyncio.to_thread(box.start, "rabbitmq", "slurm")
            return await measure(box, options.fraction)

    return run


@_case
async def cancel_array(box, fraction):
    """An array of 100,000 with 64 labels of 512 characters is cancelled."""
    labels = {f"k{number}": "v" * 512 for number in range(64)}
    async with _two_tenants(box) as r:
        await r.noisy.submit("array", _job(labels=labels, array={"start": 1, "end": int(100_000 * fraction)}))
        await r.events.reaches("array", "queued", tenant="a", timeout=LONG)
        await r.noisy.cancel("array")
        return await _during(r, r.events.reaches("array", "cancelled", tenant="a", timeout=LONG))


@_case
async def barrier(box, fraction):
    """700 jobs each come `after` the same 10,000 parents. The fraction applies to the 700."""
    after = [{"job_id": f"parent-{number}"} for number in range(10_000)]

    async def stage(r):
        for number in range(int(700 * fraction)):
            await r.noisy.submit(f"j{number}", _job(after=after))
        await r.events.reaches(f"j{number}", "waiting", tenant="a", timeout=LONG)

    async with _two_tenants(box) as r:
        return await _during(r, stage(r))


@_case
async def backlog(box, fraction):
    """Of 1,000,000 jobs, 100,000 are pending and the rest wait behind a limit. Then the worker restarts.

    The jobs are written straight into the database, since `intake` measures taking them in.
    """
    total, active = int(1_000_000 * fraction), int(100_000 * fraction)
    async with _two_tenants(box, max_active_jobs=active) as r:
        await r.worker.stop()
        database = open_database(r.settings["database_url"])
        spec = Job(**_job())
        for some in chunked(range(total), 10_000):
            new = [jobs.Arrival(rows.job(f"j{number:07}", time.time()), spec, "") for number in some]
            for one in new:
                one.job.seq = 1
            await database.write(jobs.add, new)
        await database.close()
        r.events.check = lambda: None  # These jobs had no `accepted` event.
        await r.start_worker()

        def all_sent():
            return len(r.events.matching(tenant="a", state="queued")) == active

        figures = await _during(r, until(all_sent, "the jobs that fit the limit", LONG, 2))
        await r.worker.kill()
        began = time.monotonic()
        await r.start_worker()
        await _quiet_job(r)
        figures["from a restart to `queued`, s"] = [time.monotonic() - began]
        figures["peak MB after the restart"] = [r.worker.megabytes("VmHWM")]
        return figures
