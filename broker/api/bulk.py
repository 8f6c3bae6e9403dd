"""Counting the jobs that pass a filter, and acting on them a piece at a time."""

import time
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from itertools import accumulate
from typing import Annotated, NamedTuple

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from broker.api import controls, queries, reruns, submits
from broker.api.calls import Command, Recorded, error
from broker.api.controls import claim
from broker.api.turns import FairQueries
from broker.config import Config
from broker.database import controls as control_rows
from broker.database import filters
from broker.jobs import views
from broker.jobs.model import JobRecord
from broker.jobs.reruns import is_lost
from broker.messages.fields import Name
from broker.messages.operations import JobRefusal
from broker.messages.replies import BulkResult, Error, JobCount
from broker.messages.requests import MAX_PAGE, Bulk, Cancel, Control, CountJobs, Hold, Release
from broker.messages.states import Code, Refusal

# A rerun copies its jobs' requests, so its pieces are bounded in bytes too.
_RERUN_BYTES = 16 * 1024**2
_LISTED = 100
_CONTROLS: dict[str, type[Cancel | Hold | Release]] = {"cancel": Cancel, "hold": Hold, "release": Release}


class _Cursor(NamedTuple):
    """Where the next page starts. `until` leaves out jobs accepted since the first page, such as reruns."""

    tenant: Name
    accepted: float
    pk: queries.Position
    until: Annotated[datetime, msgspec.Meta(tz=True)]


def count_handler(config: Config, fair: FairQueries) -> queries.Handler:
    return lambda caller, request: fair.scan(
        caller, "count", _count, config.tenant_names(caller.tenant), request
    )


def _count(db: sa.Connection, tenants: Sequence[str], request: CountJobs) -> JobCount:
    until = _until(request.filter.until)
    states: Counter[str] = Counter()
    for tenant in tenants:
        states.update(filters.count(db, tenant, replace(request.filter, until=until), request.action))
    return JobCount(matched=states.total(), states=dict(states), until=until)


def _until(given: datetime | None) -> datetime:
    # The jobs of one batch are accepted a microsecond apart, and so up to a millisecond ahead of the clock.
    now = views.moment(time.time() + 0.001)
    return min(given or now, now)


def record(
    db: sa.Connection, config: Config, validate: submits.Validator, command: Command, request: Bulk
) -> Recorded:
    """A repeat gets the first reply again, because the same filter would by now select other jobs."""
    owner = command.caller.tenant
    named = f"bulk {request.action} {request.request_id} {request.cursor}"
    key, fresh, repeat = claim(db, command, named if request.request_id else None)
    if key and repeat and (kept := control_rows.kept_reply(db, owner, key)):
        return Recorded(msgspec.json.decode(kept, type=BulkResult))
    try:
        recorded = _Piece(db, config, validate, command, request).record()
    except Refusal as refusal:
        control_rows.forget(db, fresh)  # A refused request may be sent again under its id.
        return Recorded(error(refusal))
    if key:
        control_rows.keep_reply(db, owner, key, msgspec.json.encode(recorded.reply))
    return recorded


class _Piece:
    def __init__(
        self, db: sa.Connection, config: Config, validate: submits.Validator, command: Command, request: Bulk
    ) -> None:
        self._db, self._config, self._validate = db, config, validate
        self._command, self._request = command, request
        self._acted_on: list[tuple[str, str]] = []
        self._refusals: list[JobRefusal] = []

    def record(self) -> Recorded:
        """Act on the jobs of one tenant, so that a refused rerun leaves nothing half done."""
        request = self._request
        cursor: _Cursor | None = queries.read_cursor(request.cursor, _Cursor)
        until = _until(cursor.until if cursor else request.filter.until)
        names = sorted(self._config.tenant_names(self._command.caller.tenant))
        names = [name for name in names if not cursor or name >= cursor.tenant]
        following = None
        for tenant in names:
            found, more = self._select(tenant, cursor if cursor and cursor.tenant == tenant else None, until)
            if found:
                command = Command(replace(self._command.caller, tenant=tenant), request)
                command = replace(command, traceparent=self._command.traceparent)
                (self._rerun if request.action == "rerun" else self._control)(command, found)
                if more or tenant != names[-1]:
                    following = _Cursor(tenant, found[-1].accepted_at, found[-1].pk, until)
                break
        reply = BulkResult(
            done=len(self._acted_on),
            skipped=len(self._refusals),
            refusals=self._refusals[:_LISTED],
            next_cursor=msgspec.json.encode(following).decode() if following else None,
        )
        return Recorded(reply, self._acted_on)

    def _select(self, tenant: str, cursor: _Cursor | None, until: datetime) -> tuple[list[JobRecord], bool]:
        """Return the piece's jobs, and whether more follow.

        A cancel or a hold takes the newest first, or each piece would make room for the next one to start.
        The others take the oldest first, so that parents come before their children.
        """
        action, wanted = self._request.action, self._request.filter
        if action == "rerun":
            reruns.lock(self._db, tenant)
        wanted = replace(wanted, until=min(wanted.until or until, until))
        after = (cursor.accepted, cursor.pk) if cursor else None
        found = filters.page(
            self._db, tenant, wanted, action, after, MAX_PAGE + 1, oldest_first=action in ("release", "rerun")
        )
        size = MAX_PAGE
        if action == "rerun":
            size = max(
                1, sum(total <= _RERUN_BYTES for total in accumulate(job.weight for job in found[:size]))
            )
        return found[:size], len(found) > size

    def _control(self, command: Command, found: Sequence[JobRecord]) -> None:
        kind = _CONTROLS[self._request.action]
        batch: list[tuple[Command, Control]] = [(command, kind(job_id=job.job_id)) for job in found]
        for job, one in zip(
            found, controls.record(self._db, self._config, self._validate, batch), strict=True
        ):
            self._acted_on += one.jobs
            if isinstance(one.reply, Error):
                self._skip(job, one.reply.code, one.reply.message)

    def _rerun(self, command: Command, found: Sequence[JobRecord]) -> None:
        chosen = reruns.among([job for job in found if not is_lost(job)])
        made = reruns.make(self._db, self._config, self._validate, command, chosen, self._request.changes)
        self._acted_on += [(command.caller.tenant, job_id) for job_id in made]
        for job in found:
            if is_lost(job):
                self._skip(job, Code.CONFLICT, "some of its tasks are lost and may still run")
            elif job.job_id not in made:
                self._skip(job, Code.CONFLICT, "its parent's end cancelled it, so it is rerun only with that")

    def _skip(self, job: JobRecord, code: str, message: str) -> None:
        self._refusals.append(JobRefusal(tenant=job.tenant, job_id=job.job_id, code=code, message=message))
