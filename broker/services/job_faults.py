"""Remembering for a while that the broker's own code has failed on a job, so that health can show it."""

import time

from broker.database.wakeups import Wakeups

# A job that polls leave out after an error is tried again every `faults.RETRY_AFTER` seconds. This is longer,
# so the warning stays up for as long as the error keeps coming back.
SHOWN_SECONDS = 900


class JobFaults:
    def __init__(self) -> None:
        self._latest: dict[str, tuple[str, float]] = {}  # The stage and the time, by lease.
        self.wakeups = Wakeups()  # The topics are the leases' names.

    def note(self, lease: str, stage: str) -> None:
        self._latest[lease] = stage, time.monotonic()
        self.wakeups.notify(lease)

    def seconds_left(self, lease: str) -> float:
        latest = self._latest.get(lease)
        return max(0, latest[1] + SHOWN_SECONDS - time.monotonic()) if latest else 0

    def warning(self, lease: str) -> str | None:
        """Tenants see a site's health, so this does not name the job."""
        if not self.seconds_left(lease):
            return None
        return f"{self._latest[lease][0]} a job met an internal error, which the worker's log describes"

    def warnings(self) -> dict[str, str]:
        return {lease: warning for lease in self._latest if (warning := self.warning(lease))}


# Some faults make a lease's holder start afresh, so this belongs to the worker's process.
RECENT_FAULTS = JobFaults()
