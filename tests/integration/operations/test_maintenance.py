"""Drains, pauses, budgets, controls by filter and the audit trail: two workers, and hosts of one CPU each."""

import asyncio
import json
import os
import pty
import secrets
import sys
from contextlib import AsyncExitStack, suppress

import pytest

from broker import BlockingClient, Client, Refusal
from broker.amqp.connection import login
from broker.config import token_hash
from sandbox import ports
from tests.support import GATE, Rig, until
from tests.support.commands import command

pytestmark = pytest.mark.side_by_side("world")

# Each test has a tenant and clusters of its own.
CLUSTERS = {"drained": ["alpha"], "moved": ["beta", "gamma"], "paused": ["delta"], "poor": ["delta", "omega"]}
CLUSTERS |= {"bulk": ["delta"], "bulk-too": ["delta"], "centre": ["slurm"]}
PARKED = {"script": "true", "cluster": "delta", "after": [{"job_id": "absent"}]}


class World:
    def __init__(self, rig, urls, clients):
        self.rig, self.urls, self.clients, self.operator = rig, urls, clients, clients["operator"]
        self._one_command = asyncio.Lock()

    async def cli(self, *words, token=None, status=0):
        """Over RabbitMQ with the operator's login, or over HTTP with a token."""
        if token:
            (file := self.rig.dir / f"{token}.token").write_text(token)
            words = ("--url", self.urls[0], "--token-file", str(file), *words)
        async with self._one_command:
            result = await command(self.rig.config_file, *words)
        assert result.status == status, result
        return result

    async def when(self, tenant, job_id, state, words=""):
        async def check():
            job = await self.clients[tenant].get(job_id)
            return job.state == state and words in (job.message or "") and job

        return await until(check, f"{job_id} to be {state} {words}", interval=0.2)

    async def finish(self, tenant, job_id):
        job = await self.when(tenant, job_id, "running")
        await self.rig.sh(f"touch {job.workdir}/go")
        await self.when(tenant, job_id, "completed")


@pytest.fixture(scope="module")
async def world(servers):
    account = servers.account("host", "-ops")

    def host():
        folder = account.home / secrets.token_hex(4)
        places = {"spool": f"{folder}/spool", "workdir_root": f"{folder}/jobs"}
        machine = {"cpus": 1, "lock_directory": f"{folder}-locks"}
        return servers.table(
            "host", account, machine=machine, poll_interval=1, tenants_trust_each_other=True, **places
        )

    tenants = {name: {"clusters": own, "token_hashes": [token_hash(name)]} for name, own in CLUSTERS.items()}
    tenants["poor"]["budget"] = {"core_hours": 10}
    tenants["centre"]["budget"] = {"core_hours": 1}
    tenants["bulk"]["read_only_token_hashes"] = [token_hash("viewer")]
    operators = {"amqp_users": [login(servers.amqp_url)], "token_hashes": [token_hash("operator")]}
    clusters = {name: host() for name in ("alpha", "beta", "gamma", "delta", "omega")}
    clusters["slurm"] = servers.table("slurm", tenants_trust_each_other=True)
    async with (
        Rig(servers, clusters, database="postgres", workers=0, tenants=tenants, operators=operators) as rig,
        AsyncExitStack() as stack,
    ):
        addresses = [f"127.0.0.1:{ports.reserve()}" for _ in range(2)]
        for worker in [rig.spawn_worker(api_listen=address) for address in addresses]:
            await worker.started()
        urls = [f"http://{address}" for address in addresses]
        clients = {
            name: await stack.enter_async_context(Client(url=urls[name == "operator"], token=name))
            for name in (*CLUSTERS, "operator", "viewer")
        }
        yield World(rig, urls, clients)


async def test_a_drain_keeps_new_jobs_and_retries_back_and_follows_the_others(world):
    client, why = world.clients["drained"], "the cluster alpha is drained: new <b>disks</b>"
    retry = {"max": 1, "exit_codes": [75], "delay": "1s"}
    fails_once = f'[ "$HPC_ATTEMPT" = 2 ] || {{ {GATE} exit 75; }}'
    await client.submit("retried", {"script": fails_once, "cluster": "alpha", "retry": retry})
    running = await world.when("drained", "retried", "running")
    await client.submit("queued", {"script": "true", "cluster": "alpha"})
    await world.when("drained", "queued", "queued")
    with pytest.raises(Refusal, match="only an operator"):
        await client.drain("alpha")
    await world.cli("drain", "alfa", status=1)

    assert "alpha is drained" in (await world.cli("drain", "alpha", "--reason", "new <b>disks</b>")).out
    await client.submit_many({"named": {"script": "true", "cluster": "alpha"}, "free": {"script": "true"}})
    await client.submit("unwanted", {"script": "true", "cluster": "alpha"})
    await world.when("drained", "named", "waiting", why)  # The site now knows of the drain.
    await world.rig.sh(f"touch {running.workdir}/go")
    await world.when("drained", "queued", "completed")
    for job_id in ("named", "free", "retried"):
        await world.when("drained", job_id, "waiting", why)
    assert (await world.rig.events.reaches("named", "waiting", tenant="drained"))["message"] == why
    assert (await client.explain("named")).message == why
    (verdict,) = (await client.explain({"script": "true"})).clusters
    assert verdict.verdict == "later" and why in verdict.reasons[0]
    assert (await client.clusters())[0].drain.reason == "new <b>disks</b>"
    await client.cancel("unwanted")
    await world.when("drained", "unwanted", "cancelled")

    await world.cli("resume", "alpha", token="operator")
    ended = await client.wait_many(["named", "free", "retried"], timeout=90)
    assert [(job.state, job.attempt) for job in ended] == [("completed", n) for n in (1, 1, 2)]
    await world.rig.events.first(type="cluster.drain", cluster="alpha", drained=False)
    assert [
        event["drained"] for event in world.rig.events.matching(type="cluster.drain", cluster="alpha")
    ] == [True, False]


async def test_a_drain_moves_the_jobs_that_named_no_cluster(world):
    client = world.clients["moved"]
    await world.operator.drain("gamma")
    await client.submit("blocker", {"script": GATE})
    await world.when("moved", "blocker", "running")
    await client.submit_many({"free": {"script": "true"}, "named": {"script": "true", "cluster": "beta"}})
    assert [(await world.when("moved", name, "queued")).cluster for name in ("free", "named")] == ["beta"] * 2
    await world.operator.drain("beta", move=True)
    await world.operator.resume("gamma")
    moved = await world.when("moved", "free", "completed")
    assert (moved.cluster, moved.placement) == ("gamma", "beta is drained, so it goes to gamma")
    await world.finish("moved", "blocker")
    assert (await world.when("moved", "named", "completed")).cluster == "beta"


async def test_a_pause_keeps_one_tenants_jobs_back_and_a_late_repeat_does_not_bring_it_back(world):
    client, pause = world.clients["paused"], {"type": "pause", "tenant": "paused", "request_id": "once"}
    await world.operator.request(pause | {"reason": "a runaway loop"})
    await client.submit("kept", {"script": "true", "cluster": "delta"})
    await world.clients["bulk-too"].submit("other", {"script": "true", "cluster": "delta"})
    await world.when("bulk-too", "other", "completed")
    await world.when("paused", "kept", "waiting", "the tenant paused is paused: a runaway loop")
    assert "a runaway loop" in (await world.cli("tenants", token="paused")).out
    await world.cli("resume", "--tenant", "paused")
    assert (await world.operator.request(pause)).tenants[0].pause is None
    await world.when("paused", "kept", "completed")
    assert [event.paused for event in await client.history() if hasattr(event, "paused")] == [True, False]


async def test_a_budget_counts_what_running_jobs_may_use_on_any_cluster(world):
    client = world.clients["poor"]

    def job(hours, cluster, script="true"):
        return {"script": script, "cluster": cluster, "resources": {"walltime": f"{hours}h"}}

    await client.submit("long", job(8, "omega", GATE))
    await world.when("poor", "long", "running")
    await client.submit_many({"next": job(3, "delta"), "huge": job(11, "delta"), "small": job(2, "delta")})
    await world.when("poor", "small", "completed")
    await world.when(
        "poor", "next", "waiting", "it may use 3 core-hours, which is more than is left of 10 a month"
    )
    await world.when("poor", "huge", "waiting", "the whole budget is 10 a month")
    (info,) = await client.tenants()
    assert info.budget.alert == 100 and info.budget.core_hours.reserved >= 8
    await world.finish("poor", "long")
    await world.when("poor", "next", "completed")
    await client.update("huge", {"resources": {"walltime": "9h"}})
    await world.when("poor", "huge", "completed")

    async def settled():
        balance = (await client.tenants())[0].budget.core_hours
        return balance.reserved == 0 and balance

    assert 0 < (await until(settled, interval=0.3)).used < 1
    assert [event.percent for event in await client.history() if hasattr(event, "percent")] == [80, 100]


async def test_a_budget_reads_slurms_directives_and_then_its_accounting(world):
    client = world.clients["centre"]
    script = "#!/bin/sh\n#SBATCH --time=20 --ntasks=2\n{}sleep 1\n"
    await client.submit("array", {"script": script.format("#SBATCH --array=1-3\n"), "cluster": "slurm"})
    await client.submit("plain", {"script": script.format(""), "cluster": "slurm"})
    await world.when("centre", "array", "waiting", "it may use 2 core-hours")
    await world.when("centre", "plain", "completed")
    (row,) = await until(client.usage, "accounting", interval=0.5)
    balance = (await client.tenants())[0].budget.core_hours
    assert (balance.used, balance.reserved) == (pytest.approx(row.core_hours), 0)


async def test_at_a_terminal_a_filter_is_confirmed(world):
    client = world.clients["bulk-too"]
    await client.submit("asked", PARKED | {"labels": {"run": "asked"}})
    ours, theirs = pty.openpty()
    os.write(ours, b"no\n")
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "broker.cli", "--url", world.urls[0], "cancel", "--label", "run=asked"),
        stdin=theirs,
        stderr=theirs,
        env=os.environ | {"HPC_BROKER_TOKEN": "bulk-too"},
    )
    assert await process.wait() == 1
    os.close(theirs)
    shown = b""
    with suppress(OSError), open(ours, "rb", buffering=0) as terminal:  # Linux ends a terminal with an error.
        while piece := terminal.read(10_000):
            shown += piece
    assert b"Cancel 1 job of the tenant bulk-too" in shown
    assert not (await client.get("asked")).cancel_requested


async def test_a_job_that_arrives_while_the_question_is_open_is_not_cancelled(world):
    client, job = world.clients["bulk-too"], PARKED | {"labels": {"run": "agreed"}}
    await client.submit("agreed", job)
    ours, theirs = pty.openpty()
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "broker.cli", "--url", world.urls[0], "cancel", "--label", "run=agreed"),
        stdin=theirs,
        stderr=theirs,
        env=os.environ | {"HPC_BROKER_TOKEN": "bulk-too"},
    )
    os.close(theirs)
    with open(ours, "r+b", buffering=0) as terminal:
        shown = b""
        while b"[y/N]" not in shown:
            shown += await asyncio.to_thread(terminal.read, 10_000)
        await client.submit("unseen", job)
        terminal.write(b"y\n")
        assert await process.wait() == 0
    assert (await client.wait("agreed", timeout=60)).state == "cancelled"
    assert not (await client.get("unseen")).cancel_requested


async def test_controls_by_filter_count_first_and_are_in_the_audit_trail(world):
    client, parked = world.clients["bulk"], PARKED | {"name": "sweep"}
    await client.submit_many({f"j{n}": parked for n in range(3)} | {"spared": PARKED})
    await world.clients["bulk-too"].submit("theirs", parked)
    asked = await world.cli("--all-tenants", "cancel", "--name", "sweep", status=1)
    assert "this would cancel 4 jobs of all tenants" in asked.err
    await world.cli("hold", status=2)
    assert "one tenant" in (await world.cli("--all-tenants", "wait", "j0", status=2)).err
    assert "3 jobs" in (await world.cli("hold", "--name", "sweep", "--yes", token="bulk")).out
    await world.cli("release", "--name", "sweep", "--yes", token="viewer", status=1)
    done = await world.cli("--all-tenants", "cancel", "--name", "sweep", "--yes", "--json")
    assert json.loads(done.out)["done"] == 4
    assert {job.state for job in await client.wait_many(["j0", "j1", "j2"], timeout=60)} == {"cancelled"}
    assert not (await client.get("spared")).cancel_requested

    def rerun():
        with BlockingClient(url=world.urls[1], token="bulk") as blocking:
            return [blocking.bulk("rerun", {"name": "sweep"}).done for _ in range(2)]

    assert await asyncio.to_thread(rerun) == [3, 0]
    with pytest.raises(Refusal):
        await client.signal("j1", "USR1")
    with pytest.raises(Refusal, match="only an operator"):
        await client.audit()
    user, operator = token_hash("bulk")[:15], login(world.rig.amqp_url)
    trail = [
        (one.request["type"], one.user, one.via, one.jobs, one.code)
        for one in await world.operator.audit(job_id="j1")
    ]
    assert trail == [
        ("signal", user, "http", None, "conflict"),
        ("bulk", user, "http", 3, None),
        ("bulk", operator, "amqp", 3, None),
        ("bulk", user, "http", 3, None),
    ]
    (refused,) = await world.operator.audit(user=token_hash("viewer")[:15])
    assert (refused.request["action"], refused.code) == ("release", "forbidden")
    assert f"{operator} (operator)" in (await world.cli("audit", "j1")).out
