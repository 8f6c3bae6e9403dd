"""Cases in which one tenant has very many jobs or tasks."""

import asyncio
import time
from contextlib import ExitStack
from itertools import product

from more_itertools import chunked

from benchmarks.harness import clear, listed
from benchmarks.scale.stage import LONG, SLURM, Stage, pending, two_tenants
from broker.database import jobs
from broker.messages.job import Job
from sandbox import ports
from sandbox.slurm import Slurm
from tests.integration.database import rows
from tests.support import Servers, until


async def cancel_array(box, fraction):
    """An array of 100,000 with 64 labels of 512 characters is submitted, and then cancelled."""
    labels = {f"k{number}": "v" * 512 for number in range(64)}

    async def work():
        await r.noisy.submit("array", pending(labels=labels, array={"start": 1, "end": int(1e5 * fraction)}))
        await r.until_seen("job.queued", 1)
        await r.noisy.cancel("array")
        await r.until_seen("job.cancelled", 1)

    async with two_tenants(box) as r:
        figures = await r.during(work())
        return figures | {"database MB": (r.dir / "broker.db").stat().st_size / 1e6}


async def barrier(box, fraction):
    """700 jobs each come `after` the same 10,000 parents. The fraction applies to the 700."""
    after, number = [{"job_id": f"parent-{number}"} for number in range(10_000)], int(700 * fraction)

    async def work():
        for one in range(number):
            await r.submit_all([(f"j{one}", pending(after=after))])
        await r.until_seen("job.waiting", number)

    async with two_tenants(box) as r:
        return await r.during(work())


async def priority(box, fraction):
    """The scheduler changes the priority of a queued array of 100,000, three times."""

    last = int(1e5 * fraction)

    async def shown():
        return (await r.noisy.get("array", index=last)).record

    async def has_reason():
        return (record := await shown()) and record.pending_reason == "BeginTime"

    async def work():
        for value in (1000, 2000, 3000):
            update = ("scontrol", "update", f"JobId={native_id}", f"Priority={value}")
            await asyncio.to_thread(box.slurm.admin, *update)
            while (await shown()).priority != value:
                await asyncio.sleep(0.5)
        return {"tasks' rows written": r.sql("SELECT count(*) FROM written")[0][0]}

    async with two_tenants(box) as r:
        await r.noisy.submit("array", pending(array={"start": 1, "end": last}))
        await r.until_seen("job.queued", 1)
        native_id = (await r.noisy.get("array")).native_id
        await until(has_reason, "polls to store why each task is pending", LONG, 0.5)
        r.sql("CREATE TABLE written (number)")
        r.sql("CREATE TRIGGER noted AFTER UPDATE ON tasks BEGIN INSERT INTO written VALUES (1); END")
        return await r.during(work())


async def updates(box, fraction):
    """1,000 held jobs on Grid Engine are updated."""
    cluster, number = await asyncio.to_thread(lambda: box.gridengine), int(1000 * fraction)
    calls = cluster.account.home / "qstat-calls"

    async def work():
        changes = {"resources": {"walltime": "7m"}}
        await r.send({"type": "update", "job_id": f"j{one}", "changes": changes} for one in range(number))
        await r.until_seen("updated.sge", number)

    with cluster.account.shim("qstat", f'echo >>{calls}; exec "$REAL" "$@"'):
        async with two_tenants(
            box, clusters={"sge": cluster.cluster_config()}, topics=("job", "updated")
        ) as r:
            job = {"cluster": "sge", "script": "true", "hold": True}
            await r.submit_all((f"j{one}", job) for one in range(number))
            await r.until_seen("job.held", number)
            calls.write_text("")
            figures = await r.during(work())
            figures["calls of `qstat`"] = len(calls.read_text())
    assert cluster.account.run("qstat -r", check=True).stdout.count("h_rt=420") == number
    await clear(cluster)
    return figures


async def many_tenants(box, fraction):
    """100 tenants each have a login of their own on one Slurm and one Grid Engine."""
    clusters = {"alpha": box.slurm, "sge": await asyncio.to_thread(lambda: box.gridengine)}
    shims = {"alpha": ("scontrol", '*"show node"*'), "sge": ("qhost", "*")}
    names = [f"t{one}" for one in range(int(100 * fraction))]
    tenants = {name: {"amqp_users": ["sandbox"], "clusters": list(clusters), "logins": {}} for name in names}
    calls = {name: [] for name in clusters}
    with ExitStack() as stack:
        for (name, cluster), tenant in product(clusters.items(), names):
            account, (command, pattern) = cluster.sshd.account(tenant), shims[name]
            tenants[tenant]["logins"][name] = {"user": account.user, "key": str(account.key)}
            calls[name].append(file := account.home / f"listings-{fraction}")
            note = f'case "$*" in {pattern}) echo >>{file} ;; esac; exec "$REAL" "$@"'
            stack.enter_context(account.shim(command, note))
        tables = {name: cluster.cluster_config() for name, cluster in clusters.items()}
        async with Stage(Servers(box, "b"), tables, tenants=tenants) as r:
            listed_sites, sites = "SELECT count(*) FROM inventories WHERE data IS NOT NULL", 2 * len(names)
            await until(lambda: r.sql(listed_sites)[0][0] >= sites, "every login's listing", LONG, 1)
            return r.extremes() | {
                f"listings of nodes on {name}": sum(len(file.read_text()) for file in files if file.exists())
                for name, files in calls.items()
            }


async def _add_jobs(r, number, cluster="alpha"):
    """They are written straight into the database, since the benchmark `intake` measures taking them in."""
    spec = Job(**pending(cluster=cluster))
    async with r.stopped() as database:
        for some in chunked(range(number), 10_000):
            records = [
                rows.job(f"j{one:07}", time.time(), seq=1, site=cluster, cluster=cluster) for one in some
            ]
            await database.write(jobs.add, [jobs.Arrival(record, spec, "") for record in records])


async def _restart(r):
    await r.worker.kill()
    began = time.monotonic()
    await r.start_worker()
    await r.quiet_job()
    seconds, cpu = time.monotonic() - began, r.worker.cpu_seconds()
    figures = await r.during(asyncio.sleep(60))  # This covers at least two polls.
    figures = {"seconds to `queued`": seconds, "CPU s to `queued`": cpu} | figures
    return {f"after a restart: {name}": value for name, value in figures.items()}


async def backlog(box, fraction):
    """Of 1,000,000 jobs, 100,000 are pending and the rest wait behind a limit. Then the worker is killed."""
    active = int(1e5 * fraction)
    with await asyncio.to_thread(Slurm(box.dir / f"backlog-{fraction}", **SLURM).start) as slurm:
        async with two_tenants(box, slurm=slurm, noisy={"max_active_jobs": active}) as r:
            await _add_jobs(r, 10 * active)
            figures = await r.during(r.until_seen("job.queued", active))
            figures["pending in Slurm"] = await asyncio.to_thread(listed, slurm)
            return figures | await _restart(r)


async def down_site(box, fraction):
    """1,000,000 jobs wait for a site that is down, with no limit set. Then the worker is killed."""
    down = box.slurm.cluster_config() | {"port": ports.reserve()}
    async with two_tenants(box, clusters={"down": down}) as r:
        await _add_jobs(r, int(1e6 * fraction), "down")
        return await r.during(asyncio.sleep(60)) | await _restart(r)
