"""What to do when RabbitMQ refuses a tenant's events.

It refuses an event if any queue that the event is routed to is full, or has just been deleted. The other
queues do get it, so each retry is a duplicate for them, and the job's later events wait for all of them.
"""

import math

_FIRST_DELAY, _FACTOR, _LONGEST_DELAY = 1, 4, 30


class RefusalPolicy:
    """Retry ever more rarely. After `timeout` seconds, count refused events as published."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        # The first retry is due at once, because an earlier lease holder may have left refused events.
        self.retry_at: float = 0
        self._delay = _FIRST_DELAY
        self._give_up_at = math.inf
        self._skip_until = -math.inf

    def refused(self, now: float) -> None:
        self._give_up_at = min(self._give_up_at, now + self._timeout)
        if self.retry_at == math.inf:
            self.retry_at = min(now + self._delay, self._give_up_at)
            self._delay = min(self._delay * _FACTOR, _LONGEST_DELAY)

    def take_retry(self, now: float) -> bool:
        """Whether a retry is due. If so, no other is until the next refusal."""
        if now < self.retry_at:
            return False
        self.retry_at = math.inf
        return True

    def caught_up(self) -> None:
        self._delay, self._give_up_at = _FIRST_DELAY, math.inf

    def skips(self, now: float) -> bool:
        return now >= self._give_up_at or now < self._skip_until

    def skipped(self, now: float) -> bool:
        """Go on skipping until `timeout` passes with no refusal. Returns whether skipping has just begun."""
        began = now >= self._skip_until
        self._skip_until = now + self._timeout
        return began
