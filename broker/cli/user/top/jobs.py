"""The table of jobs in `top`, with its filter and its selection."""

from collections import Counter, deque
from typing import NamedTuple

from broker.cli.render import describe
from broker.messages.events import JobStateFields
from broker.messages.states import State

_ENDED_KEPT = 1000

_Key = tuple[str, str]


class Row(NamedTuple):
    job: JobStateFields
    name: str
    searchable: str


def _key(job: JobStateFields) -> _Key:
    return job.tenant, job.job_id


def matches(query: str, searchable: str) -> bool:
    return all(word in searchable for word in query.casefold().split())


class JobList:
    def __init__(self) -> None:
        self.counts: Counter[State] = Counter()
        self.query = ""
        self._rows: dict[_Key, Row] = {}  # The oldest comes first.
        self._ended: deque[_Key] = deque()
        self._selected: _Key | None = None

    def update(self, job: JobStateFields, name: str | None = None) -> None:
        """Take a status or an event, unless a later one is known. Only a status has the job's name."""
        if old := self._rows.get(_key(job)):
            if job.seq <= old.job.seq:
                return
            self.counts[old.job.state] -= 1
            name = old.name
        self.counts[job.state] += 1
        name = name if name and name != job.job_id else ""
        words = (job.job_id, name, job.state, job.cluster, job.native_id, describe.pairs(job.labels))
        self._rows[_key(job)] = Row(job, name, " ".join(filter(None, words)).casefold())
        if job.state.final:
            self._ended.append(_key(job))
            if len(self._ended) > _ENDED_KEPT:
                del self._rows[self._ended.popleft()]

    def shown(self) -> tuple[list[Row], int]:
        """Return the rows that pass the filter, newest first, and the position of the selected one."""
        rows = list(reversed(self._rows.values()))
        if self.query:
            rows = [row for row in rows if matches(self.query, row.searchable)]
        return rows, next((n for n, row in enumerate(rows) if _key(row.job) == self._selected), 0)

    def move(self, distance: int) -> JobStateFields | None:
        """Move the selection, which then stays on its job while rows come and go. Return that job."""
        rows, position = self.shown()
        if not rows:
            return None
        job = rows[max(0, min(position + distance, len(rows) - 1))].job
        self._selected = _key(job)
        return job
