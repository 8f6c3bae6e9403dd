"""`tenants`."""

from broker.cli.arguments import options
from broker.cli.render import describe, output
from broker.cli.render.output import Cell
from broker.messages.operations import Balance, TenantInfo


async def tenants(*, json: options.Json = False) -> None:
    """Show the tenant's unfinished jobs, its budget and any pause. Operators may add --all-tenants."""
    async with options.connect() as client:
        found = await client.tenants()
    if json:
        output.print_json(found)
    else:
        output.table(("TENANT", "JOBS", "CORE-HOURS", "GPU-HOURS", "RENEWED", "PAUSE"), map(_row, found))


def _row(info: TenantInfo) -> tuple[Cell, ...]:
    hours: tuple[Cell, ...] = (None,) * 3
    if budget := info.budget:
        hours = _balance(budget.core_hours), _balance(budget.gpu_hours), describe.time(budget.until)
    pause = describe.restriction(info.pause) if info.pause else None
    return info.tenant, describe.counts(info.jobs) or "none", *hours, pause


def _balance(balance: Balance | None) -> Cell:
    if balance is None:
        return None
    return f"{balance.used:,.1f} used and {balance.reserved:,.1f} reserved of {balance.limit:,.1f}"
