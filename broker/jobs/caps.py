"""What a site lets one login have in its scheduler: read from its settings, or learnt from its refusals."""

import math

from msgspec import Struct

from broker.backoff import Backoff

# A learnt cap is tested again after the first of these times, and then ever more rarely, up to the second.
_TEST_AFTER = 5, 600
# How long a learnt limit on arrays is believed. It is then learnt again, in case the site has raised it.
_ARRAY_MEMORY = 3600


class SubmitLimits(Struct, frozen=True, kw_only=True):
    """The limits that a cluster's settings put on one job. Those that they do not show are None."""

    scope: str = ""  # The queue, account and QOS, as the job names them.
    holder: str | None = None  # Whose cap `jobs` is, such as "QOS normal". Several scopes may share it.
    jobs: int | None = None  # The most jobs that may be queued or running at once.
    array_size: int | None = None
    max_index: int | None = None


class QueueCap:
    """The cap on the jobs of one scope.

    A refusal shows how many of our jobs fit at that moment. That can be fewer than the settings allow, since
    jobs that were submitted by hand count too. So a learnt cap is tested now and then with one job more, and
    with twice as many more each time that works.
    """

    def __init__(self, idle_retry: float) -> None:
        self.shown: int | None = None  # The cap that the cluster's settings show, if they show one.
        self.words: str | None = None  # The scheduler's message in its latest refusal.
        self._learnt: int | None = None
        self._step = 1
        self._test_at = -math.inf
        self._pauses, self._idle_pauses = Backoff(*_TEST_AFTER), Backoff(1, idle_retry)

    @property
    def limit(self) -> int | None:
        return min((one for one in (self.shown, self._learnt) if one is not None), default=None)

    def refused(self, taken: int, size: int, words: str, now: float) -> None:
        """The scheduler had `taken` of our jobs, and refused `size` more. Half as many may still fit."""
        self._learnt, self._step, self.words = taken + size // 2, 1, words
        if not self._learnt:
            # No job of ours will end and make room, so only another submission can find any.
            self._test_at = now + self._idle_pauses.next()
        elif now >= self._test_at:
            self._test_at = now + self._pauses.next()

    def accepted(self, taken: int) -> None:
        """The scheduler now has `taken` of our jobs, so the cap is at least that.

        Batches run side by side, so a refusal may have been counted before the other batches' jobs were.
        """
        self._idle_pauses.reset()
        if self._learnt is not None:
            self._learnt = max(self._learnt, taken)

    def test_is_due(self, now: float) -> bool:
        return self._learnt is not None and now >= self._test_at and self._learnt < (self.shown or math.inf)

    def test(self, unfinished: int, now: float) -> None:
        """Jobs are waiting. Raise the cap if that is due, and if a success would prove that it is higher."""
        if self._learnt is None or unfinished < self._learnt or not self.test_is_due(now):
            return
        self._learnt += self._step
        self._step *= 2
        if self._step > 4:
            self._pauses.reset()


class ArrayLimits:
    """How large an array the scheduler takes, and how high its indexes may be, as learnt from refusals."""

    def __init__(self) -> None:
        self._size = self._index = math.inf
        self._learnt_at = -math.inf

    def refused(self, size: int, highest: int, now: float) -> bool:
        """Learn from a refusal. Returns False if it was one task with a low index, so no limit is to blame.

        Schedulers use the same words for both limits, so high indexes are blamed first.
        """
        if highest > size:
            self._index = min(self._index, highest - 1)
        elif size > 1:
            self._size = min(self._size, size // 2)
            self._index = min(self._index, highest - 1, self._size - 1)
        else:
            return False
        self._learnt_at = now
        return True

    def within(self, shown: SubmitLimits, now: float) -> tuple[float, float]:
        """The most tasks and the highest index."""
        if now > self._learnt_at + _ARRAY_MEMORY:
            self._size = self._index = math.inf
        index = math.inf if shown.max_index is None else shown.max_index
        return min(self._size, shown.array_size or math.inf), min(self._index, index)
