"""What a user is told when the scheduler refuses to release a job of which something has started."""

from unittest.mock import AsyncMock, Mock

import pytest

from broker.executors.interface import Target
from broker.jobs.evidence import RunLock, SchedulerRow, SchedulerState
from broker.services.site.controller import _Round
from broker.services.site.listings import Listing
from tests.support.records import queued


@pytest.mark.parametrize(("seen", "refused"), [(SchedulerState.HELD, True), (SchedulerState.RUNNING, False)])
async def test_a_refused_release_counts_as_done_only_if_nothing_is_still_held(seen, refused):
    table, job = queued()
    context = AsyncMock(table=table, arrivals=Mock())
    rows = [SchedulerRow(native_id="1", tag="tag", state=seen)]
    context.listings.since.return_value = Listing(0, 0, {job.uid: rows})
    context.executor.control.return_value = {Target("1"): "an administrator holds it"}
    context.spool.locks.side_effect = lambda wanted: dict.fromkeys(wanted, RunLock("1", started=True))
    await _Round(context)._hold("release", [job])
    assert bool(context.arrivals.finish.call_args.args[1:]) is refused
