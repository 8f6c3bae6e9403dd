"""Leaving the database to other tenants between one tenant's large submits.

A job takes several commits to reach `queued`. Under a flood of large submits, each of them would wait for one
of the flood's.
"""

from collections.abc import Sequence

from broker.api.calls import Command
from broker.consumers.batch_consumer import BATCH_BYTES
from broker.messages.requests import Submit

# For so many seconds after a tenant's submit, its job is taken to be on its way to the scheduler.
_ON_ITS_WAY = 0.5


class Pacing:
    def __init__(self) -> None:
        self._submitted_at: dict[str, float] = {}

    def pause_after(self, batch: Sequence[Command], began: float, now: float) -> float:
        """Return the pause after a batch. Only a large one gets any, if another tenant has just submitted.

        The pause is as long as the batch took to record, but at most `_ON_ITS_WAY`.
        """
        submits = [command for command in batch if isinstance(command.request, Submit)]
        tenants = {command.caller.tenant for command in submits}
        self._submitted_at |= dict.fromkeys(tenants, now)
        if sum(command.size for command in submits) < BATCH_BYTES:
            return 0
        others = (at for tenant, at in self._submitted_at.items() if tenant not in tenants)
        return min(now - began, _ON_ITS_WAY) if any(now - at < _ON_ITS_WAY for at in others) else 0
