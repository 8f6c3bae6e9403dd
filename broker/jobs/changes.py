"""The changes that the rules in this package have made. The rules record them here, and call no service."""

from broker.jobs.model import JobRecord, Owned, Task
from broker.messages.events import Event
from broker.messages.states import State

# Work on many jobs or tasks stops for a commit once it has changed so many rows, or once the labels that its
# events repeat come to so many characters.
FULL_ROWS = 2000
FULL_LABEL_CHARS = 4 * 1024**2


class ChangeSet:
    """The changes since the last commit. The database stores all of them or none."""

    def __init__(self) -> None:
        self.jobs: dict[int, JobRecord] = {}
        self.tasks: dict[tuple[int, int], Task] = {}
        self.events: list[tuple[JobRecord | None, Event]] = []
        self.ended: list[JobRecord] = []
        self.measured: list[JobRecord] = []
        self.controls_done: list[int] = []
        # The traceparent of the control request that caused an event, by the event's position in `events`.
        self.causes: dict[int, str] = {}
        # Each state that a traced job has left, with the times at which it entered and left it.
        self.spans: list[tuple[JobRecord, State, float, float]] = []
        self.label_chars = 0

    @property
    def full(self) -> bool:
        rows = len(self.jobs) + len(self.tasks) + len(self.events)
        return rows >= FULL_ROWS or self.label_chars >= FULL_LABEL_CHARS

    def __bool__(self) -> bool:
        return bool(self.jobs or self.events or self.controls_done)


class Handoffs:
    """The jobs and allocations that some service must now take up. Each is listed once.

    `services/site/routing.py` passes them on at a site, and `services/planner/service.py` at the planner.

    They are keyed by `id`, because a job that leaves a site and comes back is another object with the same
    primary key, and services must hear of both.
    """

    def __init__(self) -> None:
        self.jobs: dict[int, JobRecord] = {}
        self.allocations: dict[int, Owned] = {}
        # Jobs with a cancel to carry out, each with whether a poll has just shown it in the scheduler.
        self.cancels: dict[int, tuple[JobRecord, bool]] = {}

    def __bool__(self) -> bool:
        return bool(self.jobs or self.allocations or self.cancels)
