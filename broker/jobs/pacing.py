"""How often a site's scheduler may be queried, and when its jobs are submitted."""

import math
import re
from collections import deque
from collections.abc import Iterator

from broker.backoff import Backoff
from broker.jobs.model import JobRecord


class TokenBucket:
    """A token bucket for scheduler queries. A query that cannot be skipped borrows a token, and waits."""

    BURST = 8
    # Queries that are not urgent wait for this many tokens, which leaves some for a job that ends.
    SPARE = 5
    # While more jobs have yet to end, polls leave so many tokens, so that the last is confirmed at once.
    RESERVE = 2

    def __init__(self, per_minute: float, now: float, burst: int = BURST) -> None:
        self.interval, self._burst = 60 / per_minute, burst
        self._full_at = now

    def tokens(self, now: float) -> float:
        return self._burst - max(0, self._full_at - now) / self.interval

    def until(self, tokens: float, now: float) -> float:
        """How long it takes to have so many tokens."""
        return max(0, (tokens - self.tokens(now)) * self.interval)

    def take(self, now: float) -> float:
        """Spend a token, and return how long to wait before using it."""
        self._full_at = max(self._full_at, now) + self.interval
        return max(0, -self.tokens(now) * self.interval)

    def give_back(self) -> None:
        """Return a token that was not used after all."""
        self._full_at -= self.interval


def submit_budget(per_minute: float, now: float) -> TokenBucket:
    """Submissions are spread over the minute, with at most a second's worth at once."""
    return TokenBucket(per_minute, now, burst=max(1, int(per_minute / 60)))


def idle_interval(quiet: float, shortest: float, longest: float) -> float:
    """How long to wait before looking again, when nothing has happened for `quiet` seconds.

    A change is then seen within a twentieth of the time that it took to come.
    """
    return max(shortest, min(longest, quiet / 20))


class PollTimes:
    """When to poll: at every interval, sooner to confirm an end, and after a submit if tokens are spare."""

    def __init__(self, interval: float, budget: TokenBucket, now: float) -> None:
        self._interval, self._budget = interval, budget
        self._urgent, self._relaxed = Backoff(0.25, interval), Backoff(1, interval)
        self._due, self._spare_due = now, math.inf
        self._sparing_due = math.inf
        self._tokens = 1

    def hurry(self, now: float, *, sparing: bool = False) -> None:
        self._urgent.reset()
        self.by(now, sparing=sparing)

    def by(self, time: float, *, sparing: bool = False) -> None:
        """Poll by `time`.

        A `sparing` poll first waits for RESERVE extra tokens, but no longer than it takes to gain one token.
        """
        if sparing:
            self._sparing_due = min(self._sparing_due, time)
            time += self._budget.interval
        self._due = min(self._due, time)

    def again(self, now: float, *, sparing: bool = False) -> None:
        """Poll again soon, with back-off, because the last poll left something unsettled."""
        self.by(now + self._urgent.next(), sparing=sparing)

    def look_soon(self, now: float) -> None:
        """Poll when tokens are spare. Each call puts that off, so that polls do not slow a burst."""
        self._relaxed.reset()
        self._spare_due = now + self._relaxed.next()

    def save_up(self, tokens: int) -> None:
        """Put the next poll off until it can make so many queries without waiting between them."""
        self._tokens = tokens

    def began(self, now: float) -> None:
        self._due, self._sparing_due, self._tokens = now + self._interval, math.inf, 1
        if self._spare_due <= now:
            self._spare_due = now + self._relaxed.next()

    def wait(self, now: float) -> float:
        return min(
            max(self._due - now, self._budget.until(self._tokens, now)),
            max(self._sparing_due - now, self._budget.until(self._tokens + TokenBucket.RESERVE, now)),
            max(self._spare_due - now, self._budget.until(TokenBucket.SPARE, now)),
        )


class _DeferredGroup:
    def __init__(self, now: float, longest: float) -> None:
        self.jobs: deque[JobRecord] = deque()
        self.backoff = Backoff(1, longest)
        self.due = now + self.backoff.next()
        self.passes = 0


class DeferredJobs:
    """Jobs that the scheduler turned away for now, grouped by its words.

    At each step of a back-off, one job of a group is sent again, and each success lets two more go. So a
    limit on submissions costs a bounded number of calls, however many jobs wait behind it.
    """

    def __init__(self, longest: float) -> None:
        self._longest = longest
        self._groups: dict[str, _DeferredGroup] = {}

    @staticmethod
    def _cause(message: str | None) -> str:
        return re.sub(r"\d+", "", message or "")

    def add(self, job: JobRecord, message: str, now: float) -> None:
        self._groups.setdefault(self._cause(message), _DeferredGroup(now, self._longest)).jobs.append(job)

    def passed(self, message: str | None) -> None:
        """A job that had been turned away with these words has now been taken."""
        if group := self._groups.get(self._cause(message)):
            group.passes += 2
            group.backoff.reset()

    def release(self, now: float) -> Iterator[JobRecord]:
        for cause, group in list(self._groups.items()):
            if now >= group.due + self._longest and not group.jobs:
                del self._groups[cause]
            if group.jobs and (group.passes or now >= group.due):
                count, group.passes, group.due = max(1, group.passes), 0, now + group.backoff.next()
                while count and group.jobs:
                    job = group.jobs.popleft()
                    count -= job.outcome is None
                    yield job

    def due(self) -> float | None:
        return min((group.due for group in self._groups.values() if group.jobs), default=None)
