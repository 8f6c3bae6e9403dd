"""One pool that two tenants use at once, each under its own login."""

import asyncio

from yarl import URL

from broker import Client
from tests.support.rig import GATE
from tests.support.waiting import until

TENANTS = ("physics", "phys")
JOB_IDS = ("first", "second")


async def test_logins_never_share_an_allocation_although_it_has_room(rig, servers):
    accounts = {name: servers.account("slurm", str(number)) for number, name in enumerate(TENANTS)}
    rights = {"amqp_users": [URL(servers.amqp_url).user], "clusters": ["alpha"]}
    tenants = {
        name: rights | {"logins": {"alpha": {"user": one.user, "key": str(one.key)}}}
        for name, one in accounts.items()
    }
    pools = {"small": {"cpus": 4, "walltime": "20m", "max_allocations": 1, "idle_timeout": 3}}
    r = await rig({"alpha": servers.table("slurm", pools=pools)}, tenants=tenants)
    r.dir.chmod(0o755)
    script = 'echo "$(id -un) $SLURM_JOB_ID"\n' + GATE.replace("-e go", f"-e {r.dir}/go")

    async def use_the_pool(tenant):
        async with Client(r.amqp_url, tenant, r.names.namespace) as client:
            for job_id in JOB_IDS:
                await client.submit(job_id, {"script": script, "cluster": "alpha", "pool": "small"})
            ends = [await r.events.end(job_id, tenant=tenant, timeout=180) for job_id in JOB_IDS]
            assert [end["state"] for end in ends] == ["completed"] * 2
            (said,) = {(await client.logs(job_id)).text for job_id in JOB_IDS}
            assert said.split() == [accounts[tenant].user, ends[0]["native_id"]]
            return ends[0]["native_id"]

    async with asyncio.TaskGroup() as group:
        allocations = [group.create_task(use_the_pool(tenant)) for tenant in TENANTS]
        await until(lambda: len(r.events.matching(state="running")) == 4, "all four to run at once", 120)
        (r.dir / "go").touch()
    assert len({one.result() for one in allocations}) == 2
