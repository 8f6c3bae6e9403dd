"""The release leaves jobs in every phase, and today's code finishes each of them rightly and once."""

import asyncio
import json
from contextlib import ExitStack

import pytest

from broker import Client
from sandbox import slurm_releases
from sandbox.relay import Relay
from tests.integration.files.conftest import Bucket
from tests.integration.upgrade.deployment import TODAY, Deployment
from tests.integration.upgrade.leftovers import CLUSTERS, Leftovers
from tests.support import until

pytestmark = pytest.mark.slow

DATABASES = ("sqlite", "postgres")
# The release cannot read the squeue of Slurm 23.02 or later. With no older one, Grid Engine stands in.
OLD_SLURM = slurm_releases.system_version() < "23.02"
SCHEDULERS = {"first": "slurm-system" if OLD_SLURM else "sge", "second": "sge"}
# A submission stays unconfirmed for this many seconds, and the release's worker must be killed within them.
SUBMIT_TIMEOUT = 20
START_NOW = {"slurm": "scontrol update job={} StartTime=now", "sge": "qalter -a 200101010000 {}"}


def ending(job_id):
    if job_id.startswith("cancel"):
        return "cancelled", None
    return ("failed", 3) if job_id.startswith(("failed", "ended-badly")) else ("completed", 0)


async def upgrade(servers, release, folder, database):
    accounts = {name: servers.account(SCHEDULERS[name], f"-{database[0]}{name[0]}") for name in CLUSTERS}
    bucket = Bucket(servers.box.s3)
    bucket.put("input", b"staged\n")
    with Relay(servers.box.s3.port) as store, Relay(servers.cluster("sge").sshd.port) as away:
        away.refuse()
        clusters = {
            name: servers.table(SCHEDULERS[name], account, submit_timeout=SUBMIT_TIMEOUT)
            for name, account in accounts.items()
        }
        clusters["away"] = clusters["second"] | {"port": away.port, "labels": {"place": "away"}}
        stores = {"results": bucket.table(store)}
        async with Deployment(servers, folder, database, clusters=clusters, stores=stores) as deployment:
            left = Leftovers(deployment, accounts, store)
            with ExitStack() as shims:
                await left.make(release, shims)
            store.cut()
            store.thaw()
            away.accept()

            worker = await deployment.start()
            async with Client(servers.amqp_url, namespace=deployment.namespace) as client:
                await asyncio.gather(*(control(client, left, name) for name in CLUSTERS))
                left.open_gate("end")
                await client.wait_many(list(left.jobs), timeout=90)
                await asyncio.gather(*(check(client, left, bucket, job_id) for job_id in left.jobs))
            await check_the_rest(left)
            assert await worker.stop() == 0
            assert not worker.faults()


async def control(client, left, cluster):
    events, account = left.deployment.events, left.accounts[cluster]
    await client.cancel(f"cancelled-{cluster}")
    await client.release(f"held-{cluster}")
    await events.reaches(f"submit-hangs-{cluster}", "held")
    await client.release(f"submit-hangs-{cluster}")
    for index in (1, 2):
        left.open_gate(f"array-{cluster}.{index}")

    await client.hold(queued := f"queued-{cluster}")
    held = await events.reaches(queued, "held")
    start_now = START_NOW[left.scheduler(cluster)].format(held["native_id"])
    await asyncio.to_thread(account.run, start_now, check=True)
    await client.release(queued)

    await client.signal(signalled := f"signalled-{cluster}", "USR1")

    async def has_had_it():
        return "signalled\n" in (await client.logs(signalled)).text

    await until(has_had_it, "the signal", interval=0.5)


async def check(client, left, bucket, job_id):
    events, request = left.deployment.events, left.jobs[job_id]
    state, code = ending(job_id)
    # A repeat of the request finds the job, which shows that its digest is still the same.
    job = await client.submit(job_id, request)
    assert job.state == state, job
    assert (await events.end(job_id))["state"] == state
    if job_id == "swept":
        return
    assert code is None or job.exit_code == code, job
    history = [event for event in await client.history(job_id) if getattr(event, "index", None) is None]
    assert [event.state for event in history] == events.states(job_id), job_id
    assert events.states(job_id).count("running") == 1, job_id
    for index in range(3) if "array" in request else [None]:
        extra = "staged\n" * ("inputs" in request) + "signalled\n" * job_id.startswith("signalled")
        assert (await client.logs(job_id, index=index)).text == f"out {job_id} kept\n{extra}"
        assert (await client.logs(job_id, "stderr", index=index)).text.startswith(f"err {job_id}\n")
        assert (await events.end(job_id, index=index))["state"] == state
    if "outputs" in request:
        assert [file.key for file in job.outputs.files] == [f"{job_id}/result"]
        assert await asyncio.to_thread(bucket.read, f"{job_id}/result") == f"{job_id}\n".encode()


async def check_the_rest(left):
    deployment, events = left.deployment, left.deployment.events
    for cluster, account in left.accounts.items():
        await events.first(type="job.usage", job_id=f"closing-{cluster}")
        listing = "qstat" if SCHEDULERS[cluster] == "sge" else "squeue --me --noheader"
        await until(
            lambda account=account, line=listing: not account.run(line, check=True).stdout,
            "the scheduler to be empty",
            interval=0.5,
        )
    runs = [
        job_id + task
        for job_id, job in left.jobs.items()
        for task in ((".0", ".1", ".2") if "array" in job else [""])
    ]
    assert left.runs() == dict.fromkeys(runs, 1)
    assert [event["code"] for event in events.matching(type="refused")] == ["invalid"]  # the dead letter
    events.check()
    status, out = await deployment.run(*TODAY, "dead-letters", "list", "--json")
    (letter,) = map(json.loads, out.splitlines())
    assert (status, letter["bytes"]) == (0, len("not JSON"))


@pytest.fixture(scope="module")
async def upgrades(request, servers, release, tmp_path_factory):
    """They mostly wait, so they run side by side."""
    needed = ["rabbitmq", "postgres", "gridengine", "s3", *["slurm-system"] * OLD_SLURM]
    await asyncio.gather(*(asyncio.to_thread(servers.box.start, name) for name in needed))
    chosen = [
        item.callspec.params["database"] for item in request.session.items if item.module is request.module
    ]
    tasks = {
        name: asyncio.create_task(upgrade(servers, release, tmp_path_factory.mktemp(name), name))
        for name in chosen
    }
    yield tasks
    for task in tasks.values():
        task.cancel()
    await asyncio.gather(*tasks.values(), return_exceptions=True)


@pytest.mark.parametrize("database", DATABASES)
async def test_jobs_that_the_release_left_in_any_phase_finish_rightly(upgrades, database):
    await upgrades[database]
