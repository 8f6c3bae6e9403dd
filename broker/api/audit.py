"""Keeping the audit trail, and answering `audit`."""

import time
from collections.abc import Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from broker.api import queries
from broker.api.calls import Command, Recorded, Unreadable
from broker.api.turns import FairQueries
from broker.config import ALL_TENANTS
from broker.database import audit
from broker.jobs import views
from broker.messages.operations import AuditEntry
from broker.messages.replies import Audit, BulkResult, Error, Jobs
from broker.messages.requests import AUDITED_TYPES, Maintenance, ReadAudit


def covers(command: Command) -> bool:
    return command.request.type in AUDITED_TYPES


def record(db: sa.Connection, answered: Sequence[tuple[Command, Recorded]]) -> None:
    audit.add(db, [(_entry(*pair), _jobs(*pair)) for pair in answered])


def _entry(command: Command, recorded: Recorded) -> AuditEntry:
    caller, request, reply = command.caller, command.request, recorded.reply
    fields: dict[str, Any]
    if isinstance(request, Unreadable):
        fields = {"type": request.type} | ({"job_id": request.job_id} if request.job_id else {})
    else:
        fields = msgspec.to_builtins(request)
    refused = reply if isinstance(reply, Error) else None
    return AuditEntry(
        time=views.moment(time.time()),
        tenant=fields.get("tenant", ALL_TENANTS) if isinstance(request, Maintenance) else caller.tenant,
        user=caller.user and _storable(caller.user),
        via=caller.via,
        operator=caller.operator,
        request=fields,
        jobs=len(recorded.jobs) if isinstance(reply, Jobs | BulkResult) else None,
        code=refused.code if refused else None,
        message=refused.message if refused else None,
    )


def _jobs(command: Command, recorded: Recorded) -> set[tuple[str, str]]:
    named = getattr(command.request, "job_id", None)
    return {*recorded.jobs, *([(command.caller.tenant, _storable(named))] if named else [])}


def _storable(text: str) -> str:
    return text.replace("\0", "\ufffd")  # PostgreSQL text holds no NUL.


def handler(fair: FairQueries) -> queries.Handler:
    return lambda caller, request: fair.scan(caller, "audit", _page, caller.tenant, request)


def _page(db: sa.Connection, tenant: str, request: ReadAudit) -> Audit:
    before = queries.read_cursor(request.cursor, queries.Position)
    rows = audit.page(db, queries.one_or_all(tenant), request, before, request.limit + 1)
    count = queries.fitting(len(data) for _, data in rows[: request.limit])
    return Audit(
        entries=[msgspec.json.decode(data, type=AuditEntry) for _, data in rows[:count]],
        next_cursor=str(rows[count - 1][0]) if count < len(rows) else None,
    )
