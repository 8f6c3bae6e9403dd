"""Sending a case's request without the Python clients: as bare AMQP, as a command, and in the dashboard."""

import asyncio
import os
import sys
import time
from itertools import count
from subprocess import DEVNULL, PIPE

import msgspec
from pamqp.commands import Basic

from broker.amqp import connection
from broker.messages.requests import MAX_PAGE


async def milliseconds(work):
    began = time.perf_counter()
    await work
    return 1000 * (time.perf_counter() - began)


class BareAmqp:
    """It publishes JSON and reads every page of the reply, with no checks, retries or structs."""

    def __init__(self, channel, exchange, queue):
        self._channel, self._exchange, self._queue = channel, exchange, queue
        self._awaited, self._numbers = {}, count()

    @classmethod
    async def open(cls, conn, names):
        channel = await connection.open_channel(conn)
        queue = (await channel.queue_declare(exclusive=True)).queue
        bare = cls(channel, names.requests, queue)
        await channel.basic_consume(queue, bare._deliver, no_ack=True)
        return bare

    async def send(self, messages):
        await asyncio.gather(*map(self._all_pages, messages))

    async def _all_pages(self, message):
        reply = await self._ask(message)
        if message["type"] == "logs":
            while not reply.get("end"):
                reply = await self._ask(message | {"offset": reply["next_offset"]})
        elif message.get("limit", MAX_PAGE) == MAX_PAGE:
            while cursor := reply.get("next_cursor"):
                reply = await self._ask(message | {"cursor": cursor})

    async def _ask(self, message):
        number = str(next(self._numbers))
        answer = self._awaited[number] = asyncio.get_running_loop().create_future()
        await self._channel.basic_publish(
            msgspec.json.encode(message),
            exchange=self._exchange,
            routing_key=f"default.{message['type']}",
            properties=Basic.Properties(delivery_mode=2, reply_to=self._queue, correlation_id=number),
        )
        reply = await answer
        assert reply["type"] != "error", reply
        return reply

    async def _deliver(self, message):
        answer = self._awaited.pop(message.header.properties.correlation_id)
        answer.set_result(msgspec.json.decode(message.body))


async def run_command(words):
    """The command may write .pyc files, so that it starts as quickly as an installed package would."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    env["XDG_CACHE_HOME"] = os.getcwd()
    argv = [sys.executable, "-m", "broker.cli", *words.split()]
    process = await asyncio.create_subprocess_exec(*argv, env=env, stdin=DEVNULL, stdout=DEVNULL, stderr=PIPE)
    _, errors = await process.communicate()
    # `wait` gives 1 for jobs that did not complete.
    assert process.returncode in ((0, 1) if words.startswith("wait") else (0,)), (words, errors)


# Playwright looks for an element less and less often, so the page itself does the clicking and the timing.
_IN_PAGE = """async ([route, steps]) => {
  const found = async ([selector, text]) => {
    for (const began = performance.now(); performance.now() - began < 30_000; ) {
      const one = [...document.querySelectorAll(selector)].find((it) => it.textContent.includes(text));
      if (one) return one;
      await new Promise((resolve) => setTimeout(resolve, 1));
    }
    throw new Error(`no ${selector} with "${text}" in ${document.body.innerText}`);
  };
  let began = performance.now();
  location.hash = `#/${route}`;
  for (const [position, step] of steps.slice(0, -1).entries()) {
    const button = await found(step);
    if (!position) began = performance.now();
    button.click();
  }
  await found(steps.at(-1));
  await new Promise(requestAnimationFrame);
  const taken = performance.now() - began;
  for (const button of document.querySelectorAll(".notice button")) button.click();
  location.hash = "#/none";
  await found(["main", "There is no such page"]);
  return taken;
}"""


async def in_dashboard(tab, page, name):
    """Milliseconds from the change of address, or from the first click, until the result is there."""
    steps = [*(("main button, dialog button", text) for text in page.buttons), (page.selector, page.text)]
    return await tab.evaluate(_IN_PAGE, [page.route.format(name=name), [list(step) for step in steps]])
