"""Tenants that use one store."""

import asyncio
from contextlib import AsyncExitStack
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from broker import Client, config
from broker.staging.stores.settings import open_all
from sandbox.relay import Relay
from tests.support import Rig

TENANTS = ("phys", "physics")
KINDS = ("s3", "local")
KEYS = {"access_key_id": "a", "secret_access_key": "b"}
TRUST = {"tenants_trust_each_other": True}
CLIMBS = {
    "plain": "physics/run-1/result",
    "encoded": "%2e%2e/physics/run-1/result",
    "slanted": "..\\physics\\run-1\\result",
    "linked": "door/run-1/result",
}


def s3(url, endpoint=None, **more):
    return {"url": url, "options": KEYS | ({"endpoint": endpoint} if endpoint else {}), **more}


def opened(first, second=None):
    """Tenant `a` has the first store, and `b` the second, or else the first too."""
    stores = {"one": first} | ({"two": second} if second else {})
    tenants = {"a": ["one"], "b": ["two" if second else "one"]}
    tables = {name: {"amqp_users": [name], "stores": used} for name, used in tenants.items()}
    return open_all(config.parse({"stores": stores, "tenants": tables}))


@pytest.mark.parametrize(
    "stores",
    [
        [s3("s3://b/x")],
        [s3("s3://b/{Tenant}")],
        [s3("s3://b/${tenant}")],
        [s3("s3://b/{tenant}/../x")],
        [s3("s3://b/x"), s3("S3A://b/x/")],
        [s3("s3://b"), s3("s3://b/x/{tenant}")],
        [s3("s3://b/{tenant}"), s3("s3://b/a/deep")],
        [s3("s3://b/x", **TRUST), s3("s3://b/x")],
        [s3("s3://b/x"), s3("https://b.s3.eu-west-1.amazonaws.com/x/y")],
        [s3("s3://b/x", "https://S3.invalid:443/"), s3("s3://b/x", "https://s3.invalid")],
        [s3("s3://b/x", "https://s3.invalid"), s3("s3://b/x")],
    ],
)
def test_stores_that_overlap_between_tenants_are_a_settings_error(stores):
    with pytest.raises(config.ConfigError, match=r"^stores\.(one|two)\.url: .*tenant"):
        opened(*stores)


@pytest.mark.parametrize(
    "stores",
    [
        [s3("s3://b/{tenant}")],
        [s3("s3://data-{tenant}")],
        [s3("s3://b/x", **TRUST)],
        [s3("s3://b/x"), s3("s3://b/xy")],
        [s3("s3://b/{tenant}"), s3("s3://b/{tenant}/y")],
        [s3("s3://b", **TRUST), s3("s3://b/x", **TRUST)],
        [s3("s3://b/x", "https://one.invalid"), s3("s3://b/x", "https://two.invalid")],
    ],
)
def test_stores_that_are_apart_or_trusted_are_accepted(stores):
    assert len(opened(*stores)) == 2


def test_directories_are_compared_by_where_they_lead(tmp_path):
    (tmp_path / "a/inner").mkdir(parents=True)
    assert len(opened({"url": (tmp_path / "{tenant}").as_uri()})) == 2
    (tmp_path / "b").symlink_to("a/inner")

    for stores in ([f"{tmp_path}/{{tenant}}"], [f"file://{tmp_path}/a", f"{tmp_path}/b/"]):
        with pytest.raises(config.ConfigError, match="the files of b would lie in one, where a could"):
            opened(*({"url": url} for url in stores))
    with pytest.raises(config.ConfigError, match="there is no directory"):
        opened({"url": f"{tmp_path}/unmounted/{{tenant}}"})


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
