"""Sending PostgreSQL back in time under running workers, as a failover to a lagging replica does."""

import asyncio
from dataclasses import replace

from broker.messages.states import FINAL_STATES
from tests.faults.chaos import workload


def unfinished(stage, orders):
    return [order for order in orders if not FINAL_STATES.intersection(stage.events.states(order.job_id))]


async def restore(stage, sent, order, seconds):
    """`order` runs from start to end in the time that is lost. `sent` is the producer's growing list.

    Afterwards the producer repeats what the database may have lost. Returns the ids of those orders.
    """
    open_before, count = unfinished(stage, sent), len(sent)
    await asyncio.to_thread(stage.backends.stop_copying)
    await workload.send(stage.client, order)
    await asyncio.gather(stage.events.end(order.job_id, timeout=workload.TIMEOUT), asyncio.sleep(seconds))
    await asyncio.to_thread(stage.backends.go_back)
    repeated = [order, *open_before, *sent[count:]]
    await asyncio.gather(*(workload.send(stage.client, one) for one in repeated))
    return {one.job_id for one in repeated}


def without_lost_move(order, events):
    """A release may overtake the repeat of a move that a restore has lost. The job then stays where it is.

    That holds only if the move was refused, and no event has told of it.
    """
    if not order.moves:
        return order
    told = any(event.get("cluster") == order.last_cluster for event in events.changes(order.job_id))
    refused = order.job_id in workload.REFUSED_MOVES or events.matching(
        type="refused", request="update", job_id=order.job_id
    )
    return replace(order, moves=False) if refused and not told else order


def is_repeated_release(refusal, repeated):
    """Whether a request was refused only because it was repeated after a restore.

    The database has forgotten the first release's `request_id`, and the job is no longer held. A repeated
    move can be too late in the same way. A rerun is asked for until it is made.
    """
    if refusal["code"] != "conflict":
        return False
    late = refusal["request"] in ("release", "update") and refusal["job_id"] in repeated
    return late or (refusal["request"] == "rerun" and bool(repeated))
