"""`drain`, `pause`, `resume` and `audit`."""

from typing import TYPE_CHECKING, Annotated

import msgspec
from cyclopts import Parameter, validators

from broker.cli.arguments import options, values
from broker.cli.arguments.descriptions import described
from broker.cli.render import describe, output
from broker.cli.render.output import Cell
from broker.config import ALL_TENANTS
from broker.messages.operations import AuditEntry
from broker.messages.replies import Clusters, Reply, Tenants
from broker.messages.requests import Drain, Pause, ReadAudit, Resume

if TYPE_CHECKING:
    from broker.client import Client

Reason = Annotated[str | None, Parameter(alias="-r", metavar="TEXT"), described(Drain, "reason")]


def _connect() -> "Client":
    """Over RabbitMQ, an operator who names no tenant speaks for all. Over HTTP, the token decides."""
    shared = options.shared.get()
    if shared.tenant is None and not shared.url:
        options.shared.set(shared._replace(tenant=ALL_TENANTS))
    return options.connect()


async def drain(
    cluster: Annotated[str, Parameter(metavar="CLUSTER")],
    /,
    *,
    reason: Reason = None,
    move: Annotated[bool, described(Drain, "move")] = False,
    json: options.Json = False,
) -> None:
    """Stop submitting to a cluster, until `resume`. Jobs that its scheduler has are followed as before.

    Parameters
    ----------
    cluster
        The cluster.
    """
    async with _connect() as client:
        _show(await client.request(Drain(cluster=cluster, reason=reason, move=move)), "drained", json)


async def pause(
    name: Annotated[str, Parameter(metavar="TENANT")], /, *, reason: Reason = None, json: options.Json = False
) -> None:
    """Stop submitting a tenant's jobs, until `resume --tenant`. Those already submitted go on.

    Parameters
    ----------
    name
        The tenant.
    """
    async with _connect() as client:
        _show(await client.request(Pause(tenant=name, reason=reason)), "paused", json)


async def resume(
    name: Annotated[str | None, Parameter(metavar="NAME")] = None, /, *, json: options.Json = False
) -> None:
    """Undo the drain of a cluster, or the pause of a tenant.

    Parameters
    ----------
    name
        The cluster. For a tenant, give --tenant instead.
    """
    tenant = None if name else options.shared.get().tenant
    if not name and tenant in (None, ALL_TENANTS):
        raise options.UsageError("give a cluster, or --tenant and a tenant")
    async with _connect() as client:
        _show(await client.request(Resume(cluster=name, tenant=tenant)), "resumed", json)


def _show(reply: Reply, done: str, json: bool) -> None:
    assert isinstance(reply, Clusters | Tenants)
    if json:
        output.print_json(reply)
        return
    if isinstance(reply, Clusters):
        rows = [(info.cluster, info.jobs) for info in reply.clusters]
    else:
        rows = [(info.tenant, info.jobs) for info in reply.tenants]
    for name, jobs in rows:
        output.say(f"{name} is {done}. Its unfinished jobs:", describe.counts(jobs) or "none")
    if not rows:
        output.say(f"It is {done}. No tenant uses it.")


async def audit(
    job_id: Annotated[str | None, Parameter(metavar="JOB_ID"), described(ReadAudit, "job_id")] = None,
    /,
    *,
    user: Annotated[str | None, Parameter(metavar="NAME"), described(ReadAudit, "user")] = None,
    request: Annotated[str | None, Parameter(metavar="TYPE"), described(ReadAudit, "request")] = None,
    since: values.Moment = None,
    until: Annotated[values.Moment, described(ReadAudit, "until")] = None,
    limit: Annotated[int, Parameter(alias="-n", metavar="N", validator=validators.Number(gte=1))] = 100,
    json: options.Json = False,
) -> None:
    """Show who has sent which control requests, newest first.

    Parameters
    ----------
    since
        Only from this time on, or in this last span, such as 2h.
    limit
        The most to show.
    """
    start, end = values.moment("--since", since), values.moment("--until", until)
    async with _connect() as client:
        entries = await client.audit(
            user=user, request=request, job_id=job_id, since=start, until=end, limit=limit
        )
    if json:
        output.print_json(entries)
    elif entries:
        output.table(("TIME", "USER", "VIA", "TENANT", "REQUEST", "RESULT", "DETAIL"), map(_row, entries))
    else:
        output.note("no entries")


def _row(entry: AuditEntry) -> tuple[Cell, ...]:
    fields = {
        name: value if isinstance(value, str) else msgspec.json.encode(value).decode()
        for name, value in entry.request.items()
        if name not in ("type", "request_id", "cursor")
    }
    result = entry.code or ("ok" if entry.jobs is None else f"{entry.jobs:,} job{'s' * (entry.jobs != 1)}")
    detail = "; ".join(filter(None, (describe.pairs(fields)[:200], describe.one_line(entry.message))))
    who = f"{entry.user or '-'}{' (operator)' * entry.operator}"
    return describe.time(entry.time), who, entry.via, entry.tenant, entry.request["type"], result, detail
