"""`top`: clusters, jobs by state and the latest events, on one live screen."""

import asyncio
import os
import sys
import termios
import tty
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.text import Text

from broker.cli.arguments import options, values
from broker.cli.render import describe, output
from broker.cli.user import clusters
from broker.messages.events import Event, JobState, StateFields, TaskState
from broker.messages.inventory import ClusterInfo
from broker.messages.states import Refusal, State

if TYPE_CHECKING:
    from broker.client import Client, EventStream

_POLL_SECONDS = 2
_FRAME_SECONDS = 0.25
_EVENTS_KEPT = 200
_EVENTS_PRINTED = 20


class Screen:
    """What the screen shows."""

    def __init__(self, title: str, since: datetime) -> None:
        self.title = title
        self.since = since
        self.clusters: list[ClusterInfo] = []
        self.asked: datetime | None = None
        self.problem: str | None = None
        self.counts: Counter[State] = Counter()
        self._unfinished: dict[str, tuple[int, State]] = {}
        self._latest: deque[Event] = deque(maxlen=_EVENTS_KEPT)

    def take(self, event: Event) -> None:
        self._latest.appendleft(event)
        if isinstance(event, JobState):
            self.count(event)

    def count(self, job: StateFields) -> None:
        seq, state = self._unfinished.get(job.job_id, (0, None))
        if job.seq <= seq:
            return
        if state:
            self.counts[state] -= 1
        self.counts[job.state] += 1
        self._unfinished[job.job_id] = job.seq, job.state
        if job.state.final:
            del self._unfinished[job.job_id]

    def lines(self, width: int, height: int | None) -> list[Text]:
        now = datetime.now(UTC)
        lines = [output.line(output.text("hpc-broker", "bold"), self.title, output.text(_clock(now), "dim"))]
        silence = (now - self.asked).total_seconds() if self.asked else 0
        problem = self.problem or (f"no reply for {silence:.0f} s" if silence > 3 else None)
        lines.append(output.text(problem and f"out of date: {problem}", "bold red"))
        lines += [*clusters.overview(self.clusters, width), Text()]
        for title, final in (("JOBS NOW", False), (f"ENDED SINCE {_clock(self.since)}", True)):
            counts = {state.value: self.counts[state] for state in State if state.final == final}
            lines.append(output.line(output.text(f"{title:21}", "bold"), describe.counts(counts) or "none"))
        room = _EVENTS_PRINTED if height is None else max(height - len(lines) - 2, 0)
        rows = ((_clock(event.time), *describe.event(event)) for event in list(self._latest)[:room])
        return [*lines, Text(), *output.columns(("TIME", "JOB", "EVENT", "CLUSTER", "DETAIL"), rows)]

    def __rich_console__(self, console: Console, terminal: ConsoleOptions) -> RenderResult:
        for line in self.lines(console.width, console.height):
            line.truncate(console.width, overflow="crop" if terminal.ascii_only else "ellipsis")
            yield line


async def top(*, since: values.Moment = "10m", once: bool = False) -> None:
    """Watch clusters, jobs and events on one screen. Press q to leave.

    Parameters
    ----------
    since
        Count endings and show events from this time on, or in this last span.
    once
        Print the screen and leave, as when the output is not a terminal.
    """
    now = datetime.now(UTC)
    start = min(values.moment("--since", since) or now, now)
    async with options.connect() as client:
        screen = Screen(f"top: tenant {client.tenant} in namespace {client.namespace}", start)
        screen.clusters = await client.clusters()
        for job in await client.list(states=values.UNFINISHED):
            screen.count(job)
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
    async def listen() -> None:
        async for event in events:
            screen.take(event)

    leave = asyncio.Event()
    tasks = [asyncio.create_task(task) for task in (listen(), _poll(screen, client), leave.wait())]
    try:
        with _keys(leave), Live(screen, console=output.out, screen=True, auto_refresh=False) as live:
            while not any(task.done() for task in tasks):
                live.refresh()
                await asyncio.wait(tasks, timeout=_FRAME_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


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


@contextmanager
def _keys(leave: asyncio.Event) -> Iterator[None]:
    if not sys.stdin.isatty():
        yield
        return
    terminal, loop = sys.stdin.fileno(), asyncio.get_running_loop()

    def read() -> None:
        typed = os.read(terminal, 64)
        if not typed or b"q" in typed.lower():
            leave.set()

    before = termios.tcgetattr(terminal)
    tty.setcbreak(terminal)
    loop.add_reader(terminal, read)
    try:
        yield
    finally:
        loop.remove_reader(terminal)
        termios.tcsetattr(terminal, termios.TCSADRAIN, before)


def _clock(moment: datetime) -> str:
    local = moment.astimezone()
    return (
        f"{local:%H:%M:%S}" if local.date() == datetime.now().astimezone().date() else f"{local:%m-%d %H:%M}"
    )
