"""Calls to a site's lease holder, over a real RabbitMQ."""

import asyncio
import secrets
from contextlib import AsyncExitStack

import pytest
from msgspec import Struct

from broker import Refusal
from broker.amqp.site_queues import SiteQueues
from broker.config import Config, Tenant
from tests.support import until

SITE = "first.last@alpha"


class Note(Struct):
    text: str


class Unknown(Struct):
    pass


@pytest.fixture
def epochs():
    return {SITE: 1}


@pytest.fixture
async def worker(servers, epochs):
    namespace = f"t{secrets.token_hex(5)}"

    async def epoch_of(site):
        return epochs.get(site)

    def start(url=servers.amqp_url):
        config = Config(amqp_url=url, namespace=namespace, tenants={"physics": Tenant(amqp_users=[])})
        queues = SiteQueues(config, epoch_of)
        task = asyncio.create_task(queues.run())
        stack.push_async_callback(asyncio.wait, [task])
        stack.callback(task.cancel)
        return queues

    async with AsyncExitStack() as stack:
        yield start


async def echo(tenant, note):
    if not note.text:
        raise Refusal("invalid", "it is empty")
    return Note(f"{tenant}: {note.text}")


async def refusal(call):
    with pytest.raises(Refusal) as raised:
        await call
    return raised.value


async def test_the_holder_answers_or_refuses(worker):
    caller = worker()
    with worker().serving(SITE, 1, {Note: echo}):
        assert await caller.ask(SITE, "physics", Note("hello"), Note) == Note("physics: hello")
        assert (await refusal(caller.ask(SITE, "physics", Note(""), Note))).args == ("invalid", "it is empty")
        assert (await refusal(caller.ask(SITE, "physics", Unknown(), Note))).code == "unsupported"


async def test_a_site_without_a_holder_is_unavailable(worker):
    error = await refusal(worker().ask(SITE, "physics", Note("hello"), Note, timeout=0.5))
    assert (error.code, "no worker that serves it" in error.message) == ("unavailable", True)


async def test_a_call_follows_the_lease_from_a_frozen_holder_to_its_successor(worker, epochs):
    taken = []

    async def freeze(_tenant, note):
        taken.append(note)
        await asyncio.Future()

    with worker().serving(SITE, 1, {Note: freeze}):
        call = asyncio.create_task(worker().ask(SITE, "physics", Note("hello"), Note))
        await until(lambda: taken)
        epochs[SITE] = 2
        with worker().serving(SITE, 2, {Note: echo}):
            assert await call == Note("physics: hello")
    assert len(taken) == 1


async def test_another_login_gets_no_answer_even_with_every_permission(worker, servers):
    stranger = worker(servers.box.rabbitmq.add_user(f"stranger-{secrets.token_hex(3)}"))
    with worker().serving(SITE, 1, {Note: echo}):
        await worker().ask(SITE, "physics", Note("hello"), Note)
        error = await refusal(stranger.ask(SITE, "physics", Note("hello"), Note, timeout=2))
    assert error.message == f"{SITE} did not answer within 2 s"
