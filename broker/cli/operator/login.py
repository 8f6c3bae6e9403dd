"""`hpc-broker login`: answering a site's prompts for the worker that holds it."""

import asyncio
import secrets
from contextlib import suppress

import sqlalchemy as sa

from broker.amqp.site_queues import SiteQueues
from broker.cli.arguments import options
from broker.cli.operator import operate, terminal
from broker.cli.render import output
from broker.config import Config, Site
from broker.database import leases, tables
from broker.messages.states import Code, Refusal
from broker.ssh import relayed_login
from broker.ssh.relayed_login import AnswerLogin, BeginLogin, CancelLogin, LoginStep


async def login(cluster: str, /) -> None:
    """Log a worker in to a cluster that has `interactive = true`, by answering the server's prompts here.

    The answers are encrypted for that worker alone, and are never stored or logged.

    Parameters
    ----------
    cluster
        A cluster's name, or USER@CLUSTER for a tenant's own login.
    """
    settings = options.settings()
    site = _find_site(settings, cluster).name
    async with operate.rabbitmq(settings), operate.opened_database(settings.database_url) as database:
        if not await database.read(_is_held, site):
            raise Refusal(Code.UNAVAILABLE, f"no worker holds {site}; start one with these settings first")
        queues = SiteQueues(settings, lambda name: database.read(leases.epoch, name))
        connected = asyncio.create_task(queues.run())
        try:
            last = await _converse(queues, site)
        except Refusal:
            if connected.done():
                connected.result()  # RabbitMQ's own error says more than that no reply came.
            raise
        finally:
            connected.cancel()
            await asyncio.wait([connected])
    output.say(f"{site} is logged in already." if last.was_logged_in else f"Logged in to {site}.")


def _is_held(db: sa.Connection, site: str) -> bool:
    return sa.inspect(db).has_table(tables.leases.name) and site in leases.holders(db)


def _find_site(settings: Config, name: str) -> Site:
    sites = settings.sites()
    interactive = [site for site in sites if site.settings.interactive]
    named = [site for site in sites if site.name == name] or [s for s in interactive if s.cluster == name]
    if len(named) == 1 and named[0].settings.interactive:
        return named[0]
    if len(named) == 1:
        raise options.UsageError(f"{name} logs in by itself, since it does not have `interactive = true`")
    choice = ", ".join(site.name for site in named or interactive) or "none"
    problem = f"{name} has several logins" if named else f"there is no interactive site {name!r}"
    raise options.UsageError(f"{problem}; the choices are: {choice}")


async def _converse(queues: SiteQueues, site: str) -> LoginStep:
    login_id = secrets.token_hex(16)
    message: BeginLogin | AnswerLogin = BeginLogin(login_id)
    while not (step := await queues.ask(site, "", message, LoginStep)).done:
        if step.challenge:
            try:
                message = relayed_login.answer(login_id, step, await terminal.ask(step.challenge))
            except BaseException:
                with suppress(Refusal):  # Without this message, the worker gives up by itself in the end.
                    await queues.ask(site, "", CancelLogin(login_id), LoginStep, timeout=2)
                raise
    return step
