"""A burst of requests from one client, over a link that takes longer for all of them than the timeout."""

import asyncio
from contextlib import nullcontext
from types import SimpleNamespace

import msgspec
import pytest

from broker.amqp.topology import Names
from broker.client.amqp.connection import Inbox
from broker.client.amqp.requester import Requester
from broker.client.errors import Unreachable
from broker.messages.replies import Error
from broker.messages.states import Code
from tests.model.clock import virtual_loop

REPLY, TIMEOUT = Error(code=Code.NOT_FOUND, message="no such job"), 5


class SlowLink:
    """It stands for both the connection and its channel, and takes one message at a time."""

    names, tenant, login, is_closed = Names("hpc"), "default", None, False
    lasting_faults = nullcontext

    def __init__(self, seconds):
        self._seconds, self._lock, self.published = seconds, asyncio.Lock(), 0

    async def inbox(self, _, deliver):
        self._deliver = deliver
        return Inbox(self, "replies")

    async def basic_publish(self, _, properties, **options):
        async with self._lock:
            await asyncio.sleep(self._seconds)
        self.published += 1
        reply = SimpleNamespace(
            header=SimpleNamespace(properties=properties), body=msgspec.json.encode(REPLY)
        )
        asyncio.get_running_loop().call_later(0.5, self._deliver, reply)

    async def close(self):
        pass

    def unreachable(self, _):
        return Unreachable("it does not answer")


@pytest.fixture
def burst(monkeypatch):
    async def send(link):
        requester, began = Requester(link, TIMEOUT), asyncio.get_running_loop().time()
        calls = (requester.send("get", b"{}", {}) for _ in range(2000))
        return await asyncio.gather(*calls, return_exceptions=True), asyncio.get_running_loop().time() - began

    with asyncio.Runner(loop_factory=lambda: virtual_loop(monkeypatch)) as runner:
        yield lambda link: runner.run(send(link))


def test_waiting_behind_the_clients_own_requests_uses_up_no_timeout(burst):
    replies, seconds = burst(link := SlowLink(0.01))
    assert replies == [REPLY] * 2000 and link.published == 2000 and seconds > 3 * TIMEOUT


def test_all_waiting_requests_fail_soon_if_rabbitmq_takes_nothing(burst):
    errors, seconds = burst(SlowLink(3600))
    assert {type(error) for error in errors} == {Unreachable} and seconds < 2.5 * TIMEOUT
