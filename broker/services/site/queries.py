"""Answering the queries that need SSH, whichever worker received them."""

import asyncio
from functools import partial

from msgspec import Struct

from broker.amqp.site_queues import Handler, Handlers, SiteQueues
from broker.database.engine import DatabaseUnavailable
from broker.executors.interface import SchedulerError
from broker.messages.states import Code, Refusal
from broker.services.site.context import Context
from broker.ssh.login import SshError
from broker.ssh.relayed_login import AnswerLogin, BeginLogin, CancelLogin


async def run(context: Context, queues: SiteQueues, handlers: Handlers) -> None:
    """Serve the site's queue until cancelled."""
    site = context.site.name

    async def answer(handler: Handler, tenant: str, message: Struct) -> Struct:
        try:
            return await handler(tenant, message)
        except (SshError, SchedulerError, DatabaseUnavailable) as error:
            cause = "the database cannot be reached" if isinstance(error, DatabaseUnavailable) else error
            raise Refusal(Code.UNAVAILABLE, f"{site}: {cause}") from None

    login = context.relayed_login
    handlers = {**handlers, BeginLogin: login.begin, AnswerLogin: login.answer, CancelLogin: login.cancel}
    guarded = {kind: partial(answer, handler) for kind, handler in handlers.items()}
    with queues.serving(site, context.table.lease.epoch, guarded):
        await asyncio.Future()
