"""Looking at, replaying and removing the requests that could not be read or routed."""

from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from typing import Annotated

from aiormq.exceptions import ChannelNotFoundEntity
from cyclopts import App, Parameter, validators

from broker.amqp import connection, topology
from broker.cli.arguments import options
from broker.cli.operator import operate
from broker.cli.render import describe, output
from broker.consumers import expiry
from broker.messages.states import Code, Refusal

app = App(name="dead-letters", help="Manage requests that could not be read or routed.")

Every = Annotated[bool, Parameter(name="--all", help="Every dead letter.")]


@asynccontextmanager
async def _dead_letters() -> AsyncIterator[expiry.DeadLetterQueue]:
    settings = options.settings()
    names = topology.Names(settings.namespace)
    async with operate.rabbitmq(settings) as rabbitmq:
        try:
            async with expiry.opened(rabbitmq, names, connection.login(settings.amqp_url)) as queue:
                yield queue
        except ChannelNotFoundEntity:
            raise Refusal(Code.NOT_FOUND, f"no worker has run in namespace {names.namespace!r}") from None
    if queue.missing:
        raise Refusal(Code.NOT_FOUND, f"there is no dead letter {', '.join(sorted(queue.missing))}")


@app.command(name="list")
async def list_letters(
    *,
    limit: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 100,
    json: options.Json = False,
) -> None:
    """List dead letters, oldest first, and leave them where they are.

    Parameters
    ----------
    limit
        The most to list.
    """
    async with _dead_letters() as queue:
        found = [letter async for letter, _ in queue.take(limit=limit)]
    if json:
        for letter in found:
            output.print_json(letter)
    else:
        rows = [(x.id, describe.time(x.time), x.routing_key, x.user, x.bytes, x.cause) for x in found]
        output.table(("ID", "TIME", "ROUTING KEY", "USER", "BYTES", "CAUSE"), rows, right=["BYTES"])
    if queue.size > limit:
        output.note(f"These are the oldest {limit:,} of {queue.size:,}; --limit shows more.")
    elif not found:
        output.note("There are no dead letters.")


@app.command
async def show(id: str, /) -> None:
    """Print a dead letter's body as it was sent. It may hold a job's secrets."""
    async with _dead_letters() as queue:
        async for _, message in queue.take([id]):
            output.write(message.body)


@app.command
async def replay(*ids: str, every: Every = False) -> int:
    """Send dead letters again, each in the name of its first sender. One that is still refused comes back."""
    _check_choice(ids, every)
    replayed = kept = 0
    async with _dead_letters() as queue:
        async for letter, message in queue.take(ids):
            if letter.obstacle:
                output.error(f"{letter.id} stays: {letter.obstacle}")
                kept += 1
            else:
                await queue.replay(letter, message)
                replayed += 1
        output.say(f"Replayed {replayed:,}.")
    return int(kept > 0)


@app.command
async def purge(*ids: str, every: Every = False) -> None:
    """Remove dead letters for good."""
    _check_choice(ids, every)
    removed = 0
    async with _dead_letters() as queue:
        if every:
            removed = await queue.remove_all()
        else:
            async for _, message in queue.take(ids):
                await queue.remove(message)
                removed += 1
        output.say(f"Removed {removed:,}.")


def _check_choice(ids: Collection[str], every: bool) -> None:
    if bool(ids) == every:
        raise options.UsageError("give either the ids that `dead-letters list` shows, or --all")
