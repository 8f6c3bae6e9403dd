"""What `top` shows, and what each key does to it."""

import sys
from collections import deque
from datetime import UTC, datetime
from itertools import islice

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from broker.cli.render import describe, output
from broker.cli.user import clusters
from broker.cli.user.top.jobs import JobList, matches
from broker.cli.user.top.log_view import LogView
from broker.messages.events import Event, JobState
from broker.messages.inventory import ClusterInfo
from broker.messages.states import State

_EVENTS_KEPT = 200
_ROWS_PRINTED = 20
_MOVES = {
    "up": -1, "k": -1, "down": 1, "j": 1, "page-up": -10, "page-down": 10,
    "home": -sys.maxsize, "end": sys.maxsize,
}  # fmt: skip


class Screen:
    def __init__(self, title: str, since: datetime) -> None:
        self.title = title
        self.since = since
        self.clusters: list[ClusterInfo] = []
        self.asked: datetime | None = None
        self.problem: str | None = None
        self.jobs = JobList()
        self.log: LogView | None = None
        self.closed = False
        self._typing = False
        self._events: deque[Event] = deque(maxlen=_EVENTS_KEPT)

    def take(self, event: Event) -> None:
        self._events.appendleft(event)
        if isinstance(event, JobState):
            self.jobs.update(event)

    def press(self, key: str) -> None:
        if self.log:
            self._press_in_log(self.log, key)
        elif key == "escape":
            self._typing, self.jobs.query = False, ""
        elif self._typing and key == "enter":
            self._typing = False
        elif self._typing and key == "backspace":
            self.jobs.query = self.jobs.query[:-1]
        elif self._typing and len(key) == 1:
            self.jobs.query += key
        elif key in _MOVES:
            self.jobs.move(_MOVES[key])
        elif key == "/":
            self._typing = True
        elif key in ("enter", "l") and (job := self.jobs.move(0)):
            self.log = LogView(job.job_id)
        elif key in ("q", "Q"):
            self.closed = True

    def _press_in_log(self, log: LogView, key: str) -> None:
        if key in ("escape", "q", "Q"):
            self.log = None
        elif key == "tab":
            log.switch_stream()
        elif key in ("left", "right"):
            log.switch_task(1 if key == "right" else -1)
        elif key in _MOVES:
            log.scrolled = max(0, log.scrolled - _MOVES[key])

    def lines(self, width: int, height: int | None) -> list[Text]:
        """Return the screen. With no height it is for printing, and has no selection or help on keys."""
        if self.log and height:
            return _log_lines(self.log, height)
        lines = self._summary(width)
        if height is None:
            return [*lines, *self._job_lines(_ROWS_PRINTED, False), Text(), *self._event_lines(_ROWS_PRINTED)]
        # On a small terminal the jobs come before the list of clusters, since they can be selected.
        lines = lines[: max(2, height - 6)]
        room = height - len(lines) - 1
        lines += self._job_lines(max(3, room * 3 // 5 - 1), True)
        lines += [Text(), *self._event_lines(max(0, height - len(lines) - 3))]
        return _with_footer(lines, self._footer(), height)

    def __rich_console__(self, console: Console, terminal: ConsoleOptions) -> RenderResult:
        for line in self.lines(console.width, console.height):
            line.truncate(console.width, overflow="crop" if terminal.ascii_only else "ellipsis")
            yield line

    def _summary(self, width: int) -> list[Text]:
        now = datetime.now(UTC)
        lines = [output.line(output.text("hpc-broker", "bold"), self.title, output.text(_clock(now), "dim"))]
        silence = (now - self.asked).total_seconds() if self.asked else 0
        problem = self.problem or (f"no reply for {silence:.0f} s" if silence > 3 else None)
        lines.append(output.text(problem and f"out of date: {problem}", "bold red"))
        lines += [*clusters.overview(self.clusters, width), Text()]
        for title, final in (("JOBS NOW", False), (f"ENDED SINCE {_clock(self.since)}", True)):
            counts = {state.value: self.jobs.counts[state] for state in State if state.final == final}
            lines.append(output.line(output.text(f"{title:21}", "bold"), describe.counts(counts) or "none"))
        return [*lines, Text()]

    def _job_lines(self, count: int, selectable: bool) -> list[Text]:
        rows, position = self.jobs.shown()
        if not rows:
            return [output.text("no job matches the filter" if self.jobs.query else "no jobs", "dim")]
        first = max(0, min(position - count // 2, len(rows) - count))
        cells = (
            (job.job_id, describe.state(job.state), job.cluster, job.native_id, name, describe.detail(job))
            for job, name, _ in rows[first : first + count]
        )
        header, *lines = output.columns(("JOB", "STATE", "CLUSTER", "NATIVE ID", "NAME", "DETAIL"), cells)
        if not selectable:
            return [header, *lines]
        chosen = lines[position - first]
        chosen.stylize("reverse")
        header.append(f"  ({position + 1:,} of {len(rows):,})", "dim")
        return [Text.assemble("> " if line is chosen else "  ", line) for line in (header, *lines)]

    def _event_lines(self, count: int) -> list[Text]:
        events = iter(self._events)
        if self.jobs.query:
            shown = {row.job.job_id for row in self.jobs.shown()[0]}
            events = (
                event
                for event in events
                if getattr(event, "job_id", None) in shown
                or matches(self.jobs.query, output.line(*describe.event(event)).plain.casefold())
            )
        rows = ((_clock(event.time), *describe.event(event)) for event in islice(events, count))
        return output.columns(("TIME", "JOB", "EVENT", "CLUSTER", "DETAIL"), rows)

    def _footer(self) -> Text:
        if self._typing:
            return output.line(f"filter: {self.jobs.query}_", output.text(" Enter keep  Esc clear", "dim"))
        keys = "Up/Down select  Enter logs  / filter  " + "Esc clear  " * bool(self.jobs.query) + "q quit"
        return output.line(self.jobs.query and f"filter: {self.jobs.query} ", output.text(keys, "dim"))


def _log_lines(log: LogView, height: int) -> list[Text]:
    room = max(1, height - 3)
    log.scrolled = max(0, min(log.scrolled, len(log.lines) - room))
    subject = log.job_id if log.index is None else f"{log.job_id}[{log.index}]"
    lines = [output.line(output.text(subject, "bold"), log.stream), output.text(log.notice, "yellow")]
    lines += map(output.text, log.lines[: len(log.lines) - log.scrolled][-room:])
    keys = "Up/Down scroll  Tab stdout/stderr  " + "Left/Right task  " * bool(log.indexes) + "Esc back"
    return _with_footer(lines, output.text(keys, "dim"), height)


def _with_footer(lines: list[Text], footer: Text, height: int) -> list[Text]:
    return [*lines[: height - 1], *(Text() for _ in range(height - 1 - len(lines))), footer]


def _clock(moment: datetime) -> str:
    local = moment.astimezone()
    today = local.date() == datetime.now().astimezone().date()
    return f"{local:%H:%M:%S}" if today else f"{local:%m-%d %H:%M}"
