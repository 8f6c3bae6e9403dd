"""Answering the queries that need SSH, whichever worker received them."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from broker.database import asks, wakeups
from broker.executors.interface import SchedulerError
from broker.messages.replies import Error, Reply
from broker.messages.states import Code, Refusal
from broker.services.site.context import Context
from broker.ssh.login import SshError

# Given the tenant and its request. May raise a Refusal.
Handler = Callable[[str, Any], Awaitable[Reply]]


async def run(context: Context, handlers: Mapping[str, Handler]) -> None:
    """`handlers` go by the request's type."""
    database, site = context.database, context.site.name
    in_flight: set[str] = set()

    async def answer(id: str, question: asks.Question) -> None:
        reply: Reply
        try:
            async with asyncio.timeout(asks.TIMEOUT):
                reply = await handlers[question.request.type](question.tenant, question.request)
        except Refusal as refusal:
            reply = Error(code=refusal.code, message=refusal.message)
        except (SshError, SchedulerError, TimeoutError) as error:
            reply = Error(code=Code.UNAVAILABLE, message=f"{site}: {str(error) or 'no answer in time'}")
        await database.write(asks.answer, site, id, reply)
        in_flight.discard(id)

    with database.wakeups.listen(wakeups.asks(site)) as wakeup:
        async with asyncio.TaskGroup() as tasks:
            while True:
                for id, question in (await database.read(asks.unanswered, site, set(in_flight))).items():
                    in_flight.add(id)
                    tasks.create_task(answer(id, question))
                await wakeup.wait()
