"""Recording control requests for the lease holder of each job's site."""

import hashlib
import time
from collections.abc import Sequence

import sqlalchemy as sa
from msgspec.structs import replace

from broker.config import Config
from broker.consumers.delivery import Delivery
from broker.database import controls, jobs, reports, sql, wakeups
from broker.jobs import control, views
from broker.jobs.model import PLANNER, JobRecord
from broker.messages.replies import Jobs
from broker.messages.requests import Cancel, Control
from broker.messages.states import Code, Refusal

_LISTED = 100

Key = tuple[str, str]


def fingerprint(delivery: Delivery) -> Key:
    """What stands in for a `request_id`, until RabbitMQ can no longer deliver the message again."""
    properties = delivery.properties
    named = repr((properties.message_id, properties.correlation_id, properties.timestamp)).encode()
    return delivery.tenant, hashlib.sha256(named + delivery.message.body).hexdigest()


def _key(delivery: Delivery, request: Control) -> Key:
    if request.request_id is None:
        return fingerprint(delivery)
    return delivery.tenant, f"{request.type} {request.job_id} {request.request_id}"


def record(db: sa.Connection, config: Config, batch: Sequence[tuple[Delivery, Control]]) -> None:
    """Store the requests in their order, and give each envelope its reply."""
    now = time.time()
    found = jobs.find(
        db, {(delivery.tenant, request.job_id) for delivery, request in batch if request.job_id}
    )
    fresh = controls.first_sight(db, now, {_key(*pair) for pair in batch})
    taken: set[Key] = set()
    recorded: list[tuple[str, str, Control, str | None]] = []
    for delivery, request in batch:
        key, tenant = _key(delivery, request), delivery.tenant
        if request.request_id is None:
            repeat = key not in fresh and bool(delivery.message.redelivered)
        else:
            repeat = key not in fresh or key in taken
        try:
            if request.job_id is None:
                assert isinstance(request, Cancel)
                chosen = _cancel_labelled(db, delivery, request)
                orders: list[Control] = [Cancel(job_id=job.job_id) for job in chosen]
            else:
                chosen = _control_one(delivery, request, found.get((tenant, request.job_id)), repeat, config)
                orders = [request]
        except Refusal as refusal:
            delivery.refuse(refusal)
            continue
        taken.add(key)
        if not repeat:
            recorded += [(tenant, order.job_id or "", order, delivery.traceparent) for order in orders]
            sql.wake(db, *(map(_topic, chosen) if chosen else [wakeups.EVERY_SITE]))
    controls.forget(db, fresh - taken)  # a refused request may be sent again under its id
    controls.add(db, now, recorded)


def _topic(job: JobRecord) -> str:
    """A job that may be on its way to another site, like one that is yet to come, could turn up anywhere."""
    if job.site == PLANNER or job.placement:
        return wakeups.EVERY_SITE
    return wakeups.site(job.site)


def _control_one(
    delivery: Delivery, request: Control, job: JobRecord | None, repeat: bool, config: Config
) -> list[JobRecord]:
    if job is None:
        missing = f"there is no job {request.job_id}"
        if not isinstance(request, Cancel) or request.if_seq:
            raise Refusal(Code.NOT_FOUND, missing)
        wait = f"if it comes within {config.arrival_window:g} s, it will be cancelled"
        delivery.refuse(Refusal(Code.NOT_FOUND, f"{missing}; {wait}"))
        return []
    if not repeat:
        control.check(job, request)
    delivery.reply = status = views.status(job)
    status.cancel_requested |= isinstance(request, Cancel) and not request.indexes and not job.outcome
    return [job]


def _cancel_labelled(db: sa.Connection, delivery: Delivery, request: Cancel) -> list[JobRecord]:
    chosen = reports.unfinished(db, delivery.tenant, request.labels)
    listed = [replace(views.status(job), cancel_requested=True) for job in chosen[:_LISTED]]
    delivery.reply = Jobs(jobs=listed, matched=len(chosen))
    return chosen
