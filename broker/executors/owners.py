"""Which job a row of accounting belongs to. Ids repeat there, so an id alone does not tell."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime

from broker.executors.interface import AccountingQuery


class Owners:
    def __init__(self, queries: Iterable[AccountingQuery]) -> None:
        self._tagged: set[tuple[str, str | None]] = set()
        self._by_id: defaultdict[str | None, list[AccountingQuery]] = defaultdict(list)
        for job in queries:
            self._tagged.add((job.tag, job.native_id))
            self._by_id[job.native_id].append(job)

    def tag(self, native_id: str, carried: str | None, submitted: datetime | None) -> str | None:
        """The tag of the job whose row this is, or None if it is nobody's. `carried` is the row's own tag."""
        if carried:
            return carried if {(carried, native_id), (carried, None)} & self._tagged else None
        for job in self._by_id.get(native_id, ()):
            if submitted and job.submitted and job.submitted[0] <= submitted.timestamp() <= job.submitted[1]:
                return job.tag
        return None
