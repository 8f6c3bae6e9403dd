"""Transfers when workers die, stores and clusters go away, and jobs are cancelled."""

import asyncio
import hashlib
import random
from contextlib import AsyncExitStack

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from broker import Refusal, config
from broker.database.leases import LeaseLost
from broker.ssh.pool import ShellPool
from broker.staging import files
from broker.staging.files import Fault
from broker.staging.sftp import outputs, uploads
from broker.staging.sftp.connection import TransferConnection
from broker.staging.sftp.inputs import input_writer
from broker.staging.stores.settings import open_store
from sandbox.relay import Relay
from tests.faults.wires import Wire
from tests.support import GATE, until

LARGE = random.Random(8).randbytes(28 * 1024**2)
LAST_PART = b"bytes=%d-" % (24 * 1024**2)
FETCH = [{"path": "large", "store": "s3", "key": "large"}]


@pytest.fixture(scope="module", autouse=True)
def large(bucket):
    bucket.objects.put("large", LARGE)


@pytest.fixture
def wire(bucket):
    with Wire(bucket.server.port) as wire:
        yield wire


def workdir(account, r, job_id):
    return account.home / "hpc-jobs" / r.names.namespace / "default" / job_id


async def test_a_killed_workers_transfers_are_redone_and_hold_up_nothing(rig, servers, bucket, wire):
    account = servers.account("slurm", "k")
    logins = servers.cluster("slurm").sshd.logins
    with Wire(bucket.server.port) as upward:
        r = await rig(
            {"slurm": servers.table("slurm", account)},
            stores={"s3": bucket.table(wire), "up": bucket.table(upward)},
        )
        upward.strand_after(b"partNumber=2")
        await r.submit("seq 3000000 >big", "leaving", outputs=[{"glob": "big", "store": "up"}])
        for job_id in ("dropped", "arriving"):
            wire.strand_after(LAST_PART)
            await r.submit("sha256sum large; ls -A", job_id, inputs=FETCH)
            await until(lambda: wire.tripped)
            if job_id == "dropped":
                await r.client.cancel(job_id)
                await r.end(job_id)
                await until(lambda: not list(workdir(account, r, "dropped").iterdir()))
        await until(lambda: upward.tripped)
        await r.client.cancel("leaving")
        other = await r.run(inputs=[{"path": "x", "text": "x"}], outputs=[{"glob": "x", "store": "up"}])

        assert (other.state, other.outputs.count, logins(account)) == ("completed", 1, 2)
        assert [r.events.states(job_id)[-1] for job_id in ("arriving", "leaving")] == [
            "staging",
            "collecting",
        ]
        await r.worker.kill()
        assert not (workdir(account, r, "arriving") / "large").exists()
        assert bucket.keys("leaving") == []
        await r.start_worker()
        arriving, leaving = await r.end("arriving"), await r.end("leaving")

    assert r.events.states("dropped") == ["accepted", "staging", "cancelled"]
    assert r.events.states("arriving") == ["accepted", "staging", "queued", "running", "completed"]
    assert (await r.read(arriving)).split() == [
        hashlib.sha256(LARGE).hexdigest(), "large", "arriving.err", "arriving.out", "large",
    ]  # fmt: skip
    assert leaving.state == "completed"  # a cancel comes too late for a job that has ended
    assert bucket.read("leaving/big") == (workdir(account, r, "leaving") / "big").read_bytes()


@pytest.fixture
async def locked(bucket):
    """A store with a wrong secret key. moto checks no keys, so a server that refuses all replaces it."""

    async def forbid(_):
        return web.Response(status=403)

    async with RawTestServer(forbid) as server:
        stand_in = {"endpoint": str(server.make_url(""))} if bucket.server.server == "moto" else {}
        yield bucket.table(secret_access_key="not-the-secret", **stand_in)


async def test_outages_are_waited_out_within_the_patience(rig, bucket, wire, locked):
    with Relay(bucket.server.port) as never:
        never.refuse()
        stores = {"s3": bucket.table(wire), "gone": bucket.table(never), "locked": locked}
        patient, hasty = await asyncio.gather(
            rig(stores=stores, database="postgres"), rig(stores=stores, transfer_patience=1)
        )
        wire.refuse()
        outputs = [{"glob": "*.out", "store": "s3"}]
        late = [await patient.submit(inputs=FETCH), await patient.submit("seq 3", outputs=outputs * 2)]
        hopeless = asyncio.gather(
            hasty.run(inputs=[FETCH[0] | {"store": "gone"}]),
            hasty.run(outputs=[outputs[0] | {"store": "gone"}]),
            patient.run(inputs=[FETCH[0] | {"store": "locked"}]),
            patient.run(outputs=[outputs[0] | {"store": "locked"}]),
        )
        for job_id in late:
            await patient.status_when(job_id, lambda status: "Connection refused" in (status.message or ""))
        wire.accept()
        fed, collected = [await patient.end(job_id) for job_id in late]
        failed = await hopeless

    assert [(end.state, end.message) for end in (fed, collected)] == [("completed", None)] * 2
    assert (collected.outputs.count, bucket.read(collected.outputs.files[0].key)) == (1, b"1\n2\n3\n")
    assert [(end.state, end.reason, end.exit_code) for end in failed] == [
        ("failed", "staging", code) for code in (None, 0, None, 0)
    ]
    for end, cause in zip(failed, ["tried for 1 s"] * 2 + ["403"] * 2, strict=True):
        assert cause in end.message
        assert "127.0.0.1" not in end.message


async def test_jobs_survive_a_cluster_that_goes_away_in_mid_transfer(rig, servers, bucket, wire):
    """A job that the broker placed stages again elsewhere, one that must stay waits, and logs say so."""
    with Relay(servers.cluster("slurm").sshd.port) as ssh:
        near = servers.table("slurm", port=ssh.port, labels={"near": "yes"})
        clusters = {"near": near, "far": servers.table("slurm", servers.account("slurm", "r"))}
        r = await rig(clusters, stores={"s3": bucket.table(wire)})
        await r.events.first(type="cluster.health", cluster="near", health="up")
        await r.submit(f"echo hello\n{GATE}", "talker")
        await r.events.reaches("talker", "running")

        async def listed():  # A cluster that has been listed ranks above a preferred one that has not.
            return all(cluster.totals for cluster in await r.client.clusters())

        await until(listed, "both listings", interval=0.3)
        wire.freeze()
        await r.submit("wc -c <large", "free", cluster=None, prefer={"near": "yes"}, inputs=FETCH)
        await r.submit("wc -c <large", "bound", inputs=FETCH)
        assert (await r.events.reaches("free", "staging"))["cluster"] == "near"
        await r.events.reaches("bound", "staging")
        ssh.refuse()
        ssh.cut()
        await r.events.first(type="cluster.health", cluster="near", health="down")
        wire.thaw()

        with pytest.raises(Refusal, match="near cannot be reached") as refusal:
            await r.client.logs("talker")
        await r.status_when("bound", lambda status: "waiting for near" in (status.message or ""))
        await r.events.reaches("free", "queued")
        ssh.accept()
        await r.events.reaches("bound", "queued")
        await r.open_gate("talker")
        free, bound, _ = [await r.end(job_id) for job_id in ("free", "bound", "talker")]

        assert refusal.value.code == "unavailable"
        assert (free.cluster, r.events.states("free").count("staging")) == ("far", 2)
        assert await r.read(free) == await r.read(bound) == f"{len(LARGE)}\n"


@pytest.fixture
async def link(servers):
    link = TransferConnection(ShellPool(config.Cluster(**servers.table("slurm")), ""), idle=0.2)
    yield link
    link.abort()


async def holds_the_lease():
    pass


def content(data, wait=None):
    async def source(_offset):
        if wait:
            await wait()
        return data

    return source


async def test_a_former_lease_holder_that_wakes_cannot_overwrite_an_input(link, servers):
    folder = servers.account("slurm").home / "woken"
    paused, woken = asyncio.Event(), asyncio.Event()

    async def pause():
        paused.set()
        await woken.wait()

    async def has_lost_the_lease():
        raise LeaseLost("site")

    async with link.use() as sftp, input_writer(sftp, str(folder), "uid", holds_the_lease) as former:
        late = asyncio.create_task(former.put("state", 5, content(b"input", pause), executable=False))
        await paused.wait()
        async with input_writer(sftp, str(folder), "uid", holds_the_lease) as present:
            with pytest.raises(LeaseLost):
                await AsyncExitStack().enter_async_context(
                    input_writer(sftp, str(folder), "uid", has_lost_the_lease)
                )
            await present.put("state", 5, content(b"input"), executable=False)
        (folder / "state").write_text("the job's work")
        woken.set()

        with pytest.raises(Fault):
            await late
        with pytest.raises(Fault):
            await former.put("state", 5, content(b"input"), executable=False)
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"state": "the job's work"}


async def test_staging_closes_a_default_tree_that_was_left_open(link, servers):
    account = servers.account("slurm")
    account.run("mkdir -p open/tenant/job && chmod 2755 open/tenant open/tenant/job", check=True)
    job = account.home / "open/tenant/job"

    async with link.use() as sftp, input_writer(sftp, str(job), "uid", holds_the_lease, str(job)):
        assert [path.stat().st_mode & 0o7777 for path in (job, *job.parents[:2])] == [0o2700, 0o2700, 0o755]


async def test_the_connection_is_shared_and_closed_when_idle(link):
    async with link.use() as first, link.use() as second:
        assert first.light is second.light
    async with link.use():
        await asyncio.sleep(0.4)
        assert first.usable

    await until(lambda: not first.usable)
    async with link.use() as third:
        assert await third.light.isdir(".")


@pytest.mark.parametrize("size", [1, 40 * 1024**2])
async def test_an_output_that_changes_while_it_is_read_is_not_stored(link, servers, tmp_path, size):
    account = servers.account("slurm")
    account.run("truncate -s 20M changing", check=True)
    store = open_store("local", config.FileStore(url=str(tmp_path)))

    class Meddling:
        name = "local"

        async def write(self, *arguments):
            account.run(f"truncate -s {size} changing", check=True)
            await store.write(*arguments)

    found = outputs.Found("changing", str(account.home / "changing"), 20 * 1024**2, (0,))
    async with link.use() as sftp:
        with pytest.raises(Fault, match="changed while"):
            await uploads.upload(sftp, found, Meddling(), "key")
    await until(lambda: not list(tmp_path.iterdir()))


async def test_nothing_more_is_read_once_the_store_has_failed(link, servers):
    account = servers.account("slurm")
    account.run("truncate -s 20M unwanted", check=True)

    class Failing:
        name = "failing"

        async def write(self, _key, content, _size):
            self.content = content
            await anext(content)
            raise Fault("the store is full")

    found, store = outputs.Found("unwanted", str(account.home / "unwanted"), 20 * 1024**2, (0,)), Failing()
    async with link.use() as sftp:
        with pytest.raises(Fault, match="is full"):
            await uploads.upload(sftp, found, store, "key")
        assert "_Source._read" not in [task.get_coro().__qualname__ for task in asyncio.all_tasks()]
        # A store's library may go on asking. A normal end would make it publish a partial file.
        with pytest.raises(Fault, match="was stopped"):
            await anext(store.content)


async def test_a_small_output_is_stored_whole_whatever_size_was_listed(link, servers, tmp_path):
    account = servers.account("slurm")
    account.run("seq 100000 >grown; echo same >same; : >empty", check=True)
    store = open_store("local", config.FileStore(url=str(tmp_path)))

    async with link.use() as sftp:
        for name, listed in (("grown", 0), ("grown", 9), ("same", 5), ("same", 9), ("empty", 0)):
            found = outputs.Found(name, str(account.home / name), listed, (0,))
            stored, real = (
                await uploads.upload(sftp, found, store, "a/key"),
                (account.home / name).read_bytes(),
            )
            assert (stored.size, (tmp_path / "a/key").read_bytes()) == (len(real), real)


async def test_globs_that_match_too_many_files_are_refused(link, servers, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILES", 3)
    account = servers.account("slurm")
    account.run("mkdir -p crowd && cd crowd && touch 1 2 3 4", check=True)

    async with link.use() as sftp:
        await outputs.Search(sftp, ["[1-3]"]).run(f"{account.home}/crowd")
        with pytest.raises(Fault, match="over 3 files"):
            await outputs.Search(sftp, ["*"]).run(f"{account.home}/crowd")
