"""Recording control requests for the lease holder of each job's site."""

import time
from collections.abc import Sequence

import sqlalchemy as sa
from msgspec.structs import replace

from broker.api import submits
from broker.api.calls import Command, Recorded, error
from broker.config import Config
from broker.database import controls, jobs, reports, sql, wakeups
from broker.jobs import control, views
from broker.jobs.model import PLANNER, JobRecord
from broker.messages.replies import Jobs, Reply
from broker.messages.requests import Cancel, Control, Update
from broker.messages.states import Code, Refusal

_LISTED = 100
# A cancel by labels is one transaction, which holds all its jobs in memory.
MAX_LABELLED = 100_000

Key = tuple[str, str]


def _key(command: Command, request: Control) -> Key | None:
    """Return the key by which a repeat of the request is recognised, if it has one."""
    if request.request_id is not None:
        return command.caller.tenant, f"{request.type} {request.job_id} {request.request_id}"
    return (command.caller.tenant, command.delivery_key) if command.delivery_key else None


def claim(db: sa.Connection, command: Command, named: str | None) -> tuple[str | None, set[Key], bool]:
    """Store the key of a request that has a transaction to itself. `named` is made from its `request_id`.

    Returns the key, the keys that were newly stored, and whether the request is a repeat.
    """
    key = named or command.delivery_key
    fresh = controls.record_keys(db, time.time(), [(command.caller.tenant, key)] if key else [])
    return key, fresh, bool(key and not fresh and (named or command.redelivered))


def record(
    db: sa.Connection, config: Config, validate: submits.Validator, batch: Sequence[tuple[Command, Control]]
) -> list[Recorded]:
    """Store the requests in their order, and return their replies."""
    now = time.time()
    found = jobs.find(db, {(one.caller.tenant, request.job_id) for one, request in batch if request.job_id})
    keys = [_key(*pair) for pair in batch]
    new_keys = controls.record_keys(db, now, set(filter(None, keys)))
    used_keys: set[Key | None] = set()
    recorded: list[tuple[str, str, Control, str | None]] = []
    replies: list[Recorded] = []
    for (command, request), key in zip(batch, keys, strict=True):
        tenant = command.caller.tenant
        if request.request_id is None:
            repeat = command.redelivered and key is not None and key not in new_keys
        else:
            repeat = key not in new_keys or key in used_keys
        reply: Reply
        try:
            if request.job_id is None:
                assert isinstance(request, Cancel)
                reply, chosen = _cancel_labelled(db, tenant, request, repeat)
                per_job: list[Control] = [Cancel(job_id=job.job_id) for job in chosen]
            else:
                reply, chosen = _control_one(request, found.get((tenant, request.job_id)), repeat, config)
                per_job = [request]
                if isinstance(request, Update) and request.changes.cluster and not repeat:
                    _check_destination(db, config, validate, chosen[0], request)
        except Refusal as refusal:
            replies.append(Recorded(error(refusal)))
            continue
        replies.append(Recorded(reply, [(tenant, job.job_id) for job in chosen]))
        used_keys.add(key)
        if not repeat:
            recorded += [(tenant, one.job_id or "", one, command.traceparent) for one in per_job]
            sql.wake(db, *(map(_topic, chosen) if chosen else [wakeups.EVERY_SITE]))
    controls.forget(db, new_keys - used_keys)  # A refused request may be sent again under its id.
    controls.add(db, now, recorded)
    return replies


def _topic(job: JobRecord) -> str:
    """Return the wake-up topic of the job's site, or that of all sites if the job may be changing site."""
    if job.site == PLANNER or job.placement or job.moving:
        return wakeups.EVERY_SITE
    return wakeups.site(job.site)


def _control_one(
    request: Control, job: JobRecord | None, repeat: bool, config: Config
) -> tuple[Reply, list[JobRecord]]:
    """Return the reply and the jobs concerned. Raises a Refusal if the request is not to be recorded."""
    if job is None:
        missing = f"there is no job {request.job_id}"
        if not isinstance(request, Cancel) or request.if_seq:
            raise Refusal(Code.NOT_FOUND, missing)
        wait = f"if it comes within {config.arrival_window:g} s, it will be cancelled"
        return error(Refusal(Code.NOT_FOUND, f"{missing}; {wait}")), []
    if not repeat:
        control.check(job, request)
    status = views.status(job)
    status.cancel_requested |= isinstance(request, Cancel) and not request.indexes and not job.outcome
    return status, [job]


def _check_destination(
    db: sa.Connection, config: Config, validate: submits.Validator, job: JobRecord, request: Update
) -> None:
    """Refuse a move to a cluster that could not take the job, before the job loses its place in the queue."""
    if submitted := jobs.requests(db, [job.pk]).get(job.pk):
        try:
            moved = request.changes.applied(replace(job, placed_queue=None).current(submitted))
        except ValueError as problem:
            raise Refusal(Code.INVALID, f"`changes`: {problem}") from None
        submits.check(config, validate, job.tenant, moved)


def _cancel_labelled(
    db: sa.Connection, tenant: str, request: Cancel, repeat: bool
) -> tuple[Reply, list[JobRecord]]:
    """A repeat cancels nothing, so its reply must not say so of jobs that came after the first request."""
    pks = reports.unfinished(db, tenant, request.labels, MAX_LABELLED + 1)
    if len(pks) > MAX_LABELLED:
        message = f"`labels` select over {MAX_LABELLED:,} jobs; cancel them in pieces with `bulk`"
        raise Refusal(Code.INVALID, message)
    chosen = sorted(jobs.by_pk(db, pks), key=lambda job: job.pk, reverse=True)
    listed = [views.status(job) for job in chosen[:_LISTED]]
    for status in listed:
        status.cancel_requested |= not repeat
    return Jobs(jobs=listed, matched=len(chosen)), chosen
