"""Two tenants with their own logins, under the permissions that `hpc-broker permissions` prints."""

import asyncio
import json
import secrets
import shlex
import uuid
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import aio_pika
import msgspec
import pytest
from aiormq.exceptions import ChannelAccessRefused, ChannelPreconditionFailed

from broker import BlockingClient, Client, Refusal
from tests.support import GATE, Rig
from tests.support.commands import command
from tests.support.dead_letters import on_dead_letters, wait_for_dead_letters

TENANTS = ("physics", "phys")  # one name begins the other


@pytest.fixture(scope="module")
async def world(servers):
    rabbitmq, vhost = servers.box.rabbitmq, f"tenants {secrets.token_hex(4)}"
    direct = rabbitmq.add_vhost(vhost)
    logins = {name: f"{name}'s-{secrets.token_hex(3)}" for name in ("worker", *TENANTS)}
    nothing = dict.fromkeys(("configure", "write", "read"), "^$")
    urls = {name: rabbitmq.add_user(login, vhost=vhost, **nothing) for name, login in logins.items()}
    accounts = {name: servers.account("slurm", str(number)) for number, name in enumerate(TENANTS)}
    tenants = {
        name: {
            "amqp_users": [logins[name]],
            "clusters": ["alpha"],
            "logins": {"alpha": {"user": account.user, "key": str(account.key)}},
        }
        for name, account in accounts.items()
    }
    tenants["physics"] |= {"clusters": ["alpha", "beta"], "stores": ["results"]}
    settings = {"amqp_url": urls["worker"], "tenants": tenants, "stores": {"results": {"url": "/tmp"}}}
    clusters = {name: servers.table("slurm") for name in ("alpha", "beta")}
    async with AsyncExitStack() as stack:
        stack.callback(rabbitmq.delete_vhost, vhost)
        r = await stack.enter_async_context(Rig(servers, clusters, workers=0, direct_url=direct, **settings))
        printed = await command(r.config_file, "permissions")
        # Both forms of the output are used: the commands for the login of "phys", and JSON for the others.
        (definitions,) = (await command(r.config_file, "permissions", "--json")).lines
        others = {
            key: [one for one in some if one["user"] != logins["phys"]] for key, some in definitions.items()
        }
        await asyncio.to_thread(rabbitmq.import_definitions, json.dumps(others))
        for program, *words in map(shlex.split, printed.out.splitlines()):
            assert program == "rabbitmqctl"
            if logins["phys"] in words:
                await asyncio.to_thread(rabbitmq.ctl, *words)
        await r.start_worker()
        clients = {
            name: await stack.enter_async_context(Client(urls[name], name, r.names.namespace))
            for name in TENANTS
        }
        yield SimpleNamespace(r=r, urls=urls, logins=logins, accounts=accounts, **clients)


@asynccontextmanager
async def channel_of(world, name):
    async with await aio_pika.connect(world.urls[name]) as connection:
        yield await connection.channel()


async def send(channel, exchange, key, body, **properties):
    target = await channel.get_exchange(exchange, ensure=False)
    await target.publish(aio_pika.Message(json.dumps(body).encode(), **properties), key)


def submit(job_id, **job):
    return {"type": "submit", "job_id": job_id, "job": {"script": "true", "cluster": "alpha", **job}}


async def code_of(call):
    with pytest.raises(Refusal) as raised:
        await call
    return raised.value.code


async def test_each_tenant_runs_as_its_own_login_and_hears_only_of_its_own_jobs(world):
    async def run(name):
        client, heard = getattr(world, name), set()
        async with client.events() as events:
            await client.submit("same-id", {"script": f"id -un; echo {name}", "cluster": "alpha"})
            async for event in events:
                heard.add(event.tenant)
                if getattr(event, "state", None) == "completed":
                    break
        assert heard == {name}
        assert (await client.logs("same-id")).text == f"{world.accounts[name].user}\n{name}\n"
        return await client.wait("same-id")

    first, second = await asyncio.gather(*map(run, TENANTS))
    assert first.native_id != second.native_id


async def test_another_tenants_job_does_not_exist(world):
    await world.physics.submit("private", {"script": GATE, "cluster": "alpha", "labels": {"k": "v"}})
    other = world.phys
    calls = [other.get, other.cancel, other.hold, other.release, other.logs, other.explain, other.wait]
    assert {await code_of(call("private")) for call in calls} == {"not_found"}
    assert await code_of(other.signal("private", "KILL")) == "not_found"
    assert await code_of(other.request({"type": "history", "job_id": "private"})) == "not_found"
    assert (await other.cancel_labelled({"k": "v"})).matched == 0
    for kind in ("list", "history"):
        assert b'"tenant":"physics"' not in msgspec.json.encode(await other.request({"type": kind}))
        assert b'"tenant":"physics"' in msgspec.json.encode(await world.physics.request({"type": kind}))
    await world.r.events.reaches("private", "running", tenant="physics")
    world.accounts["physics"].run(f"touch {(await world.physics.get('private')).workdir}/go", check=True)
    assert (await world.physics.wait("private")).state == "completed"


async def test_a_tenant_is_kept_to_its_clusters_and_stores(world):
    other = world.phys
    for job in (
        {"cluster": "beta"},
        {"inputs": [{"path": "in", "store": "results", "key": "in"}]},
        {"outputs": [{"glob": "*", "store": "results"}]},
    ):
        assert await code_of(other.submit("trespass", {"script": "true", **job})) == "forbidden"
    assert [cluster.cluster for cluster in await other.clusters()] == ["alpha"]
    assert await code_of(other.nodes("beta")) == "forbidden"


async def test_rabbitmq_keeps_a_tenant_from_all_that_is_not_its_own(world):
    names, mine = world.r.names, world.r.names.tenant_prefix("phys")

    async def bind(channel, exchange, key):
        await (await channel.declare_queue(f"{mine}{secrets.token_hex(4)}", exclusive=True)).bind(
            exchange, key
        )

    async def take(channel, queue):
        await (await channel.get_queue(queue, ensure=False)).get(fail=False)

    keys = ("#", "*.job.#", "physics.#", "_.#")
    attempts = [
        *(lambda c, key=key: bind(c, names.events, key) for key in keys),
        *(lambda c, source=source: bind(c, source, "phys.#") for source in (names.requests, names.dead)),
        *(lambda c, queue=queue: take(c, queue) for queue in (names.queue("submit"), names.dead)),
        lambda c: c.declare_queue(f"{names.tenant_prefix('physics')}events", exclusive=True),
        lambda c: c.exchange_delete(names.store),
        lambda c: c.declare_queue(names.site_queue("alpha", 1), exclusive=True),
        lambda c: c.default_exchange.publish(aio_pika.Message(b""), names.site_queue("alpha", 1)),
        lambda c: send(c, names.requests, "physics.submit", submit("x")),
        lambda c: send(c, names.events, "phys.job.completed.alpha.x", {}),
        lambda c: send(c, names.dead, "phys.submit", submit("x")),
        lambda c: send(c, "", names.queue("submit"), submit("x")),
    ]
    for attempt in attempts:
        async with channel_of(world, "phys") as channel:
            with pytest.raises(ChannelAccessRefused):
                await attempt(channel)
    async with channel_of(world, "phys") as channel:
        with pytest.raises(ChannelPreconditionFailed):
            await send(channel, names.requests, "phys.submit", submit("x"), user_id=world.logins["physics"])


async def test_direct_reply_to_works_under_the_permissions(world):
    replies = asyncio.Queue()
    async with channel_of(world, "phys") as channel:
        inbox = await channel.get_queue("amq.rabbitmq.reply-to", ensure=False)
        await inbox.consume(replies.put, no_ack=True)
        properties = {"user_id": world.logins["phys"], "reply_to": inbox.name}
        await send(channel, world.r.names.requests, "phys.list", {"type": "list"}, **properties)
        assert json.loads((await asyncio.wait_for(replies.get(), 30)).body)["type"] == "jobs"


async def test_a_tenant_can_be_answered_in_a_server_named_queue(world):
    replies, inner = asyncio.Queue(), await world.r.channel.get_underlay_channel()
    queue = (await inner.queue_declare(exclusive=True)).queue  # a tenant's permissions would not let it
    await inner.basic_consume(queue, replies.put, no_ack=True)
    async with channel_of(world, "phys") as channel:
        properties = {"user_id": world.logins["phys"], "reply_to": queue}
        await send(channel, world.r.names.requests, "phys.list", {"type": "list"}, **properties)
    assert json.loads((await asyncio.wait_for(replies.get(), 30)).body)["type"] == "jobs"


async def test_the_broker_refuses_strangers_itself_and_tells_the_tenant_nothing(world):
    """The requests come from the rig's own login, which may do anything in RabbitMQ but is no tenant's."""
    r, login = world.r, world.r.amqp_url.split("//")[1].split(":")[0]
    posing = {"user_id": login, "headers": {"x-hpc-user": world.logins["physics"]}}
    for key, exchange, properties in (
        ("physics.submit", None, {}),
        ("physics.submit", None, {"user_id": login}),
        ("physics.submit", None, posing),
        ("default.submit", None, {"user_id": login}),
        (r.names.queue("submit"), "", {"user_id": login}),
    ):
        reply = json.loads((await r.ask(key, submit("stranger"), exchange, **properties)).body)
        assert (reply["type"], reply["code"]) == ("error", "forbidden"), properties
    assert await code_of(world.physics.get("stranger")) == "not_found"
    assert await code_of(world.physics.hold("marker")) == "not_found"
    await r.events.first(type="refused", job_id="marker")
    assert not r.events.matching(job_id="stranger")


async def test_replies_cannot_be_aimed_at_the_broker_or_another_tenant(world):
    r, names = world.r, world.r.names
    theirs = await r.channel.declare_queue(f"{names.tenant_prefix('physics')}inbox", exclusive=True)
    outside = [
        await r.channel.declare_queue(name, exclusive=True)
        for name in (
            "billing",
            "other.phys.inbox",
            f"{names.tenant_prefix('gone')}inbox",
            f"{names.tenant_prefix('physics')}replies.{secrets.token_hex(12)}",
        )
    ]
    targets = [theirs.name, names.queue("submit"), names.dead, *(queue.name for queue in outside)]
    async with channel_of(world, "phys") as channel:
        for number, target in enumerate(targets):
            properties = {"user_id": world.logins["phys"], "reply_to": target}
            await send(channel, names.requests, "phys.submit", submit(f"aimed{number}"), **properties)
            refused = await r.events.first(type="refused", job_id=f"aimed{number}")
            assert (refused["tenant"], refused["code"]) == ("phys", "forbidden")
    assert await code_of(world.phys.hold("aimed0")) == "not_found"
    assert await code_of(world.phys.submit("aimed0", {"script": "true", "cluster": "beta"})) == "forbidden"
    assert [await queue.get(fail=False) for queue in (theirs, *outside)] == [None] * 5


@pytest.fixture(scope="module")
async def former(world, servers):
    """A login that was taken out of `amqp_users`, and still has the permissions that it was given."""
    r, rabbitmq, login = world.r, servers.box.rabbitmq, f"former-{secrets.token_hex(3)}"
    before = r.write_config(tenants={"physics": {"amqp_users": [login]}})
    (definitions,) = (await command(before, "permissions", "--json")).lines
    url = rabbitmq.add_user(login, vhost=definitions["permissions"][0]["vhost"])
    await asyncio.to_thread(rabbitmq.import_definitions, json.dumps(definitions))
    world.urls["former"], world.logins["former"] = url, login


@pytest.mark.parametrize("who, tenant", [("former", "physics"), ("phys", "physics"), ("worker", "misspelt")])
async def test_clients_and_commands_tell_a_stranger_at_once(world, former, who, tenant, tmp_path):
    r, job = world.r, {"script": "true"}
    arguments = world.urls[who], tenant, r.names.namespace
    async with Client(*arguments, timeout=30) as client:
        calls = client.submit("unwanted", job), client.list(), client.cancel("x"), client.wait("x")
        assert await asyncio.gather(*map(code_of, calls)) == ["forbidden"] * 4

    def blocking():
        with BlockingClient(*arguments, timeout=30) as client:
            client.submit("unwanted", job)

    assert await code_of(asyncio.to_thread(blocking)) == "forbidden"
    (script := tmp_path / "job.sh").write_text("true")
    file = r.write_config(amqp_url=world.urls[who])
    for words in (("submit", str(script), "--id", "unwanted", "--wait"), ("list",), ("hold", "unwanted")):
        result = await command(file, *words, "--tenant", tenant, "--reply-timeout", "30")
        assert result.status == 1, result
        assert "amqp_users" in result.err or "RabbitMQ does not let" in result.err
        assert "may still run" not in result.err
    assert await code_of(world.physics.get("unwanted")) == "not_found"
    assert not r.events.matching(job_id="unwanted")


@pytest.mark.parametrize("who", ["former", "physics"])
async def test_a_plain_client_is_told_but_cannot_reach_the_tenants_other_queues(world, former, who):
    """The tenant's own login is a stranger too, if it leaves `user_id` out."""
    names, prefix = world.r.names, world.r.names.tenant_prefix("physics")
    identity = {"user_id": world.logins[who]} if who == "former" else {}
    async with channel_of(world, "physics") as theirs, channel_of(world, who) as channel:
        others = [
            await theirs.declare_queue(f"{prefix}{name}", exclusive=True)
            for name in (f"{who}-subscriber", f"events.{secrets.token_hex(12)}", f"replies.{who}")
        ]
        for queue in others:
            await send(
                channel, names.requests, "physics.submit", submit("x"), reply_to=queue.name, **identity
            )
        for inbox in (
            await channel.declare_queue(f"{prefix}replies.{uuid.uuid4()}", exclusive=True),
            await channel.get_queue("amq.rabbitmq.reply-to", ensure=False),
        ):
            await inbox.consume((replies := asyncio.Queue()).put, no_ack=True)
            await send(
                channel, names.requests, "physics.submit", submit("x"), reply_to=inbox.name, **identity
            )
            assert json.loads((await asyncio.wait_for(replies.get(), 30)).body)["code"] == "forbidden"
        assert [await queue.get(fail=False) for queue in others] == [None] * 3


async def test_a_replay_has_the_rights_of_the_first_sender(world):
    r, names = world.r, world.r.names
    assert (await command(r.config_file, "dead-letters", "purge", "--all")).status == 0
    posing = {
        "x-hpc-user": world.logins["physics"],
        "x-hpc-routing-key": "physics.submit",
        "x-hpc-cause": "x",
    }
    await r.publish("physics.submit", submit("refused"), headers=posing)
    await r.publish("physics.submit", submit("planted"), names.dead, headers=posing)
    await wait_for_dead_letters(r, 2)
    # With no worker, RabbitMQ itself makes an expired request a dead letter, and keeps all its headers.
    await r.worker.stop()
    await r.publish("physics.submit", submit("expired"), headers=posing, expiration=0.05)
    async with channel_of(world, "physics") as channel:
        honest = {"user_id": world.logins["physics"], "expiration": 0.05}
        await send(channel, names.requests, "physics.submit", submit("honest"), **honest)
    found = (await on_dead_letters(r, 4, "list", "--json")).lines
    assert [letter["user"] for letter in found] == [None, None, None, world.logins["physics"]]
    assert "expired" in found[3]["cause"]

    replayed = await on_dead_letters(r, 4, "replay", "--all")
    assert (replayed.status, replayed.out) == (1, "Replayed 3.\n")
    await r.start_worker()
    assert (await r.events.end("honest", tenant="physics"))["state"] == "completed"
    await wait_for_dead_letters(r, 3)  # The strangers' letters have come back.
    for job_id in ("refused", "planted", "expired"):
        assert await code_of(world.physics.get(job_id)) == "not_found"
