"""`top`: clusters, jobs and the latest events on one live screen."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter
from rich.live import Live

from broker.cli.arguments import options, values
from broker.cli.render import output
from broker.cli.user.top import keyboard
from broker.cli.user.top.screen import Screen
from broker.messages.events import TaskState
from broker.messages.states import UNFINISHED_STATES, Refusal

if TYPE_CHECKING:
    from broker.client import Client, EventStream

_POLL_SECONDS = 2
_FRAME_SECONDS = 0.25


async def top(
    *,
    since: values.Moment = "10m",
    filter: Annotated[str, Parameter(metavar="WORDS", show_default=False)] = "",
    once: bool = False,
) -> None:
    """Watch clusters, jobs and events on one screen.

    The arrow keys select a job, Enter shows its output, `/` filters, and `q` leaves.

    Parameters
    ----------
    since
        Count endings and show events from this time on, or in this last span.
    filter
        Show only jobs whose id, name, state, cluster, native id or labels have all these words.
    once
        Print the screen and leave, as when the output is not a terminal.
    """
    now = datetime.now(UTC)
    start = min(values.moment("--since", since) or now, now)
    async with options.connect() as client:
        screen = Screen(f"top: tenant {client.tenant} in namespace {client.namespace}", start)
        screen.clusters, screen.jobs.query = await client.clusters(), filter
        for job in reversed(await client.list(states=UNFINISHED_STATES)):
            screen.jobs.update(job, job.name)
        if once or not output.out.is_interactive:
            for event in await client.history(since=start):
                if not isinstance(event, TaskState):
                    screen.take(event)
            for line in screen.lines(200, None):
                output.say(line)
            return
        # The stream starts from before the list was made, so that no change falls between the two.
        async with client.events(since=start, tasks=False) as events:
            await _run(screen, client, events)


async def _run(screen: Screen, client: "Client", events: "EventStream") -> None:
    redraw, reread = asyncio.Event(), asyncio.Event()

    async def listen() -> None:
        async for event in events:
            screen.take(event)

    async def read_log() -> None:
        while True:
            await _until(reread, _POLL_SECONDS)
            if screen.log:
                await screen.log.refresh(client)
                redraw.set()

    def press(key: str) -> None:
        screen.press(key)
        redraw.set()
        if screen.log and not screen.log.lines:
            reread.set()

    def hang_up() -> None:
        screen.closed = True

    tasks = [asyncio.create_task(work) for work in (listen(), _poll(screen, client), read_log())]
    try:
        with (
            keyboard.listening(press, hang_up),
            Live(screen, console=output.out, screen=True, auto_refresh=False) as live,
        ):
            while not screen.closed and not any(task.done() for task in tasks):
                live.refresh()
                await _until(redraw, _FRAME_SECONDS)
        for task in tasks:
            if task.done():
                task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _until(wakeup: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await wakeup.wait()
    wakeup.clear()


async def _poll(screen: Screen, client: "Client") -> None:
    from broker.client import ClientError

    while True:
        await asyncio.sleep(_POLL_SECONDS)
        screen.asked = datetime.now(UTC)
        try:
            screen.clusters, screen.problem = await client.clusters(), None
        except (ClientError, Refusal) as error:
            screen.problem = str(error)
        screen.asked = None
