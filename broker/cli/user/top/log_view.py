"""The end of one job's output, as `top` shows it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from broker.messages.events import TaskState
from broker.messages.replies import Events
from broker.messages.requests import History
from broker.messages.states import Refusal

if TYPE_CHECKING:
    from broker.client import Client

_LINES = 500


@dataclass
class LogView:
    job_id: str
    stream: Literal["stdout", "stderr"] = "stdout"
    index: int | None = None
    indexes: list[int] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    notice: str | None = "loading"
    scrolled: int = 0  # This counts lines back from the end.

    def switch_stream(self) -> None:
        self.stream = "stderr" if self.stream == "stdout" else "stdout"
        self._clear()

    def switch_task(self, distance: int) -> None:
        if self.index in self.indexes:
            self.index = self.indexes[(self.indexes.index(self.index) + distance) % len(self.indexes)]
            self._clear()

    async def refresh(self, client: "Client") -> None:
        from broker.client import ClientError

        try:
            if (await client.get(self.job_id)).tasks:
                self.indexes = await _first_tasks(client, self.job_id)
                if not self.indexes:
                    self.notice = "no task has started yet"
                    return
                self.index = self.indexes[0] if self.index is None else self.index
            asked = self.stream, self.index
            piece = await client.logs(self.job_id, self.stream, index=self.index, lines=_LINES)
        except (ClientError, Refusal) as error:
            self.notice = str(error)
            return
        if asked == (self.stream, self.index):
            # A progress bar redraws its line after a carriage return, so only the last drawing is kept.
            text = piece.text.removesuffix("\n")
            self.lines = [line.rstrip("\r").rpartition("\r")[2].expandtabs() for line in text.split("\n")]
            self.notice = None if piece.text else "no output" + " yet" * (not piece.end)

    def _clear(self) -> None:
        self.lines, self.notice, self.scrolled = [], "loading", 0


async def _first_tasks(client: "Client", job_id: str) -> list[int]:
    """Return the tasks that the first page of the array's history names."""
    from broker.client.events import known_events

    page = await client.request(History(job_id=job_id))
    events = known_events(page) if isinstance(page, Events) else ()
    return sorted({event.index for event in events if isinstance(event, TaskState)})
