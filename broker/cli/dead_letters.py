"""Looking at, replaying and removing the requests that could not be read or routed."""

from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from typing import Annotated

from aiormq.abc import AbstractChannel, DeliveredMessage
from aiormq.exceptions import ChannelNotFoundEntity
from cyclopts import App, Parameter, validators
from pamqp.commands import Basic

from broker.amqp import connection, topology
from broker.cli import describe, operate, options, output
from broker.consumers import letters
from broker.consumers.letters import Letter
from broker.messages.states import Code, Refusal

app = App(name="dead-letters", help="Look after requests that could not be read or routed.")

Every = Annotated[bool, Parameter(name="--all", help="Every dead letter.")]


class _Pile:
    """Letters that are not acknowledged go back, in their order, when the connection closes."""

    def __init__(self, channel: AbstractChannel, names: topology.Names, login: str, size: int) -> None:
        self._channel, self._names, self._login = channel, names, login
        self.size = size  # at the start, so that a replayed letter that dies again is not met twice
        self.unfound: set[str] = set()

    async def take(
        self, ids: Collection[str] = (), limit: int | None = None
    ) -> AsyncIterator[tuple[Letter, DeliveredMessage]]:
        """The letters with these ids, or all."""
        self.unfound = {id.lower() for id in ids}
        for _ in range(min(self.size, limit or self.size)):
            message = await self._channel.basic_get(self._names.dead)
            if isinstance(message.delivery, Basic.GetEmpty):
                return
            letter = letters.read(message, self._login, self._names.requests)
            if not ids or letter.id in self.unfound:
                self.unfound.discard(letter.id)
                yield letter, message
                if ids and not self.unfound:
                    return

    async def remove(self, message: DeliveredMessage) -> None:
        await self._channel.basic_ack(message.delivery_tag or 0)

    async def remove_all(self) -> int:
        return (await self._channel.queue_purge(self._names.dead)).message_count or 0

    async def replay(self, letter: Letter, message: DeliveredMessage) -> None:
        """It leaves the dead letters only once RabbitMQ has confirmed its copy."""
        await self._channel.basic_publish(
            message.body,
            exchange=self._names.requests,
            routing_key=letter.routing_key,
            properties=letters.revival(message, letter, self._login),
        )
        await self.remove(message)


@asynccontextmanager
async def _pile() -> AsyncIterator[_Pile]:
    settings = options.settings()
    names = topology.Names(settings.namespace)
    async with operate.rabbitmq(settings) as link:
        channel = await connection.open_channel(link)
        try:
            size = (await channel.queue_declare(names.dead, passive=True)).message_count or 0
        except ChannelNotFoundEntity:
            raise Refusal(Code.NOT_FOUND, f"no worker has run in namespace {names.namespace!r}") from None
        pile = _Pile(channel, names, connection.login(settings.amqp_url), size)
        yield pile
        await channel.queue_declare(names.dead, passive=True)  # its answer shows that the acks arrived
    if pile.unfound:
        raise Refusal(Code.NOT_FOUND, f"there is no dead letter {', '.join(sorted(pile.unfound))}")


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
    async with _pile() as pile:
        found = [letter async for letter, _ in pile.take(limit=limit)]
    if json:
        for letter in found:
            output.print_json(letter)
    else:
        rows = [(x.id, describe.time(x.time), x.routing_key, x.user, x.bytes, x.cause) for x in found]
        output.table(("ID", "TIME", "ROUTING KEY", "USER", "BYTES", "CAUSE"), rows, right=["BYTES"])
    if pile.size > limit:
        output.note(f"These are the oldest {limit:,} of {pile.size:,}; --limit shows more.")
    elif not found:
        output.note("There are no dead letters.")


@app.command
async def show(id: str, /) -> None:
    """Print a dead letter's body as it was sent. It may hold a job's secrets."""
    async with _pile() as pile:
        async for _, message in pile.take([id]):
            output.write(message.body)


@app.command
async def replay(*ids: str, every: Every = False) -> int:
    """Send dead letters again, each in the name of its first sender. One that is still refused comes back."""
    _check_choice(ids, every)
    replayed = kept = 0
    async with _pile() as pile:
        async for letter, message in pile.take(ids):
            if letter.obstacle:
                output.error(f"{letter.id} stays: {letter.obstacle}")
                kept += 1
            else:
                await pile.replay(letter, message)
                replayed += 1
        output.say(f"Replayed {replayed:,}.")
    return int(kept > 0)


@app.command
async def purge(*ids: str, every: Every = False) -> None:
    """Remove dead letters for good."""
    _check_choice(ids, every)
    removed = 0
    async with _pile() as pile:
        if every:
            removed = await pile.remove_all()
        else:
            async for _, message in pile.take(ids):
                await pile.remove(message)
                removed += 1
        output.say(f"Removed {removed:,}.")


def _check_choice(ids: Collection[str], every: bool) -> None:
    if bool(ids) == every:
        raise options.Mistake("give either the ids that `dead-letters list` shows, or --all")
