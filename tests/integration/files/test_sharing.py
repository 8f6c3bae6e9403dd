"""Tenants that use one store."""

import asyncio
from contextlib import AsyncExitStack
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from broker import Client
from sandbox.relay import Relay
from tests.support import Rig

TENANTS = ("phys", "physics")
KINDS = ("s3", "local")
TRUST = {"tenants_trust_each_other": True}
CLIMBS = {
    "plain": "physics/run-1/result",
    "encoded": "%2e%2e/physics/run-1/result",
    "slanted": "..\\physics\\run-1\\result",
    "linked": "door/run-1/result",
}


@pytest.fixture(scope="module")
async def ends(servers, stores):
    tables = {}
    for kind, store in stores.items():
        tables[kind] = store.table() | {"url": f"{store.url}/own/{{tenant}}"}
        tables[f"shared-{kind}"] = store.table() | {"url": f"{store.url}/shared"} | TRUST
        store.put("shared/run-1/result", b"stale")
    (stores["local"].path / "own/phys").mkdir(parents=True)
    (stores["local"].path / "own/phys/door").symlink_to("../physics")
    tenant = {"amqp_users": [urlsplit(servers.amqp_url).username], "clusters": ["slurm"], "stores": [*tables]}
    settings = {"stores": tables, "tenants": dict.fromkeys(TENANTS, tenant)}
    async with (
        Rig(servers, {"slurm": servers.table("slurm", **TRUST)}, **settings) as rig,
        AsyncExitStack() as stack,
    ):
        clients = {
            name: await stack.enter_async_context(Client(rig.amqp_url, name, rig.names.namespace))
            for name in TENANTS
        }
        ends = {}

        async def run(tenant, job_id, script="true", **job):
            await clients[tenant].submit(job_id, {"script": script, "cluster": "slurm", **job})
            await rig.events.end(job_id, tenant=tenant, timeout=120)
            ends[tenant, job_id] = await clients[tenant].get(job_id)

        outputs = [{"glob": "result", "store": name} for name in tables]
        await asyncio.gather(
            *(run(name, "run-1", f"printf {name} >result", outputs=outputs) for name in TENANTS)
        )
        inputs = [{"path": name, "store": name, "key": "run-1/result"} for name in tables]
        await asyncio.gather(
            *(run(name, "child", after=[{"job_id": "run-1"}], inputs=inputs) for name in TENANTS),
            *(
                run("phys", f"{how}-{kind}", inputs=[{"path": "x", "store": kind, "key": key}])
                for how, key in CLIMBS.items()
                for kind in KINDS
            ),
            run(
                "phys",
                "planter",
                "echo planted >result",
                outputs=[
                    {"glob": "result", "store": kind, "prefix": key.removesuffix("result")}
                    for key in CLIMBS.values()
                    for kind in KINDS
                ],
            ),
        )
        yield ends


@pytest.mark.parametrize("tenant", TENANTS)
def test_two_tenants_run_the_same_job_id_and_each_keeps_and_reads_its_own_result(ends, stores, kind, tenant):
    keys = {file.store: file.key for file in ends[tenant, "run-1"].outputs.files}

    assert (keys[kind], keys[f"shared-{kind}"]) == ("run-1/result", f"{tenant}/run-1/result")
    for part, name in (("own", kind), ("shared", f"shared-{kind}")):
        assert stores[kind].read(f"{part}/{tenant}/run-1/result") == tenant.encode()
        assert Path(ends[tenant, "child"].workdir, name).read_text() == tenant


@pytest.mark.parametrize("how", CLIMBS)
def test_no_key_leads_to_another_tenants_part(ends, stores, kind, how):
    assert (ends["phys", f"{how}-{kind}"].state, ends["phys", f"{how}-{kind}"].reason) == (
        "failed",
        "staging",
    )
    assert stores[kind].keys("own/physics") == ["own/physics/run-1/result"]


async def test_jobs_in_mid_transfer_follow_a_store_that_gains_a_part_for_each_tenant(rig, bucket):
    bucket.put("moved/default/given", b"input")
    with Relay(bucket.server.port) as away:
        away.refuse()
        r = await rig(stores={"s3": bucket.table(away) | {"url": f"{bucket.url}/moved"}})
        await r.submit("cat given", "arriving", inputs=[{"path": "given", "store": "s3", "key": "given"}])
        await r.submit("printf 1 >x", "leaving", outputs=[{"glob": "x", "store": "s3"}], remove_workdir=True)
        await r.events.reaches("leaving", "collecting")
        await r.worker.kill()
    await r.start_worker(stores={"s3": bucket.table() | {"url": f"{bucket.url}/moved/{{tenant}}"}})

    assert await r.read(await r.end("arriving")) == "input"
    assert (await r.end("leaving")).state == "completed"
    assert bucket.read("moved/default/leaving/x") == b"1"
