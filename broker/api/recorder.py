"""Recording a batch of submits and control requests, and the events of its refusals, in one transaction."""

import time
from collections.abc import Sequence

import sqlalchemy as sa
import structlog
from msgspec.structs import replace

from broker.api import audit, bulk, controls, maintenance, reruns, submits
from broker.api.calls import INTERNAL_ERROR, Command, Recorded, Unreadable
from broker.config import ALL_TENANTS, Config
from broker.database import outbox
from broker.database.engine import Database, DatabaseUnavailable
from broker.jobs import views
from broker.messages.events import Refused
from broker.messages.replies import Error, Reply
from broker.messages.requests import Bulk, Control, Maintenance, Rerun, Submit

log = structlog.get_logger()


class Recorder:
    def __init__(self, config: Config, database: Database, validate: submits.Validator) -> None:
        self._config, self._database, self._validate = config, database, validate

    async def record(self, batch: Sequence[Command]) -> list[Reply]:
        """Return a reply for each command. Raises DatabaseUnavailable."""
        try:
            return await self._database.write(self._record, batch) if batch else []
        except DatabaseUnavailable:
            raise
        except Exception:
            # One request has met a bug. Recording each by itself finds that one and lets the rest through.
            if len(batch) > 1:
                return [reply for command in batch for reply in await self.record([command])]
            command, request = batch[0], batch[0].request
            log.exception("could not handle a request", tenant=command.caller.tenant, type=request.type)
            if isinstance(request, Unreadable):
                return [request.error]
            failed = Unreadable(request.type, getattr(request, "job_id", None), INTERNAL_ERROR)
            return await self.record([replace(command, request=failed)])

    async def audit_refusals(self, refused: Sequence[tuple[Command, Error]]) -> None:
        """Record requests that their senders' roles did not allow. Their tenants get no event."""
        if audited := [(command, Recorded(why)) for command, why in refused if audit.covers(command)]:
            await self._database.write(audit.record, audited)

    def _record(self, db: sa.Connection, batch: Sequence[Command]) -> list[Reply]:
        new_jobs = [(one, one.request) for one in batch if isinstance(one.request, Submit)]
        new_controls = [(one, one.request) for one in batch if isinstance(one.request, Control)]
        submitted = iter(submits.record(db, self._config, self._validate, new_jobs) if new_jobs else ())
        controlled = iter(
            controls.record(db, self._config, self._validate, new_controls) if new_controls else ()
        )
        config, validate = self._config, self._validate
        replies: list[Reply] = []
        audited: list[tuple[Command, Recorded]] = []
        for command in batch:
            request = command.request
            if isinstance(request, Submit):
                replies.append(next(submitted))
                continue
            if isinstance(request, Unreadable):
                recorded = Recorded(request.error)
            elif isinstance(request, Rerun):
                recorded = reruns.record(db, config, validate, command, request)
            elif isinstance(request, Bulk):
                recorded = bulk.record(db, config, validate, command, request)
            elif isinstance(request, Maintenance):
                recorded = maintenance.record(db, config, command, request)
            else:
                recorded = next(controlled)
            replies.append(recorded.reply)
            if audit.covers(command):
                audited.append((command, recorded))
        audit.record(db, audited)
        _announce_refusals(db, batch, replies)
        return replies


def _announce_refusals(db: sa.Connection, batch: Sequence[Command], replies: Sequence[Reply]) -> None:
    # A request for all tenants has no tenant to tell. Its sender gets the reply, and the audit trail has it.
    refused = [
        (one, reply)
        for one, reply in zip(batch, replies, strict=True)
        if isinstance(reply, Error) and one.caller.tenant != ALL_TENANTS
    ]
    rows = outbox.rows((None, _refused(command, error)) for command, error in refused)
    for row, (command, _) in zip(rows, refused, strict=True):
        row["traceparent"] = command.traceparent
    outbox.add(db, rows)


def _refused(command: Command, error: Error) -> Refused:
    request = command.request
    job_id = getattr(request, "job_id", None)
    return Refused(
        tenant=command.caller.tenant,
        time=views.moment(time.time()),
        request=request.type,
        job_id=job_id and job_id.replace("\0", "\ufffd"),  # PostgreSQL text holds no NUL.
        request_id=getattr(request, "request_id", None),
        correlation_id=command.correlation_id,
        code=error.code,
        message=error.message,
    )
