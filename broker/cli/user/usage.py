"""`usage`."""

import csv
import io
from collections.abc import Sequence
from typing import Annotated

from cyclopts import Parameter

from broker.cli.arguments import options, values
from broker.cli.arguments.descriptions import described
from broker.cli.render import output
from broker.messages.replies import PoolUsage, UsageRow
from broker.messages.requests import SumUsage

_FIGURES = ("jobs", "core_hours", "gpu_hours", "cpu_efficiency", "memory_efficiency")
_FORMATS = (",", ",.2f", ",.2f", ".0%", ".0%")
_HEADERS = ("JOBS", "CORE-HOURS", "GPU-HOURS", "CPU EFFICIENCY", "MEMORY EFFICIENCY")
_POOL_HEADERS = ("ALLOCATIONS", "CORE-HOURS", "IDLE CORE-HOURS", "IDLE GPU-HOURS")


async def usage(
    *,
    by: Annotated[
        tuple[str, ...],
        Parameter(alias="--group-by", metavar="GROUP", show_default=False),
        described(SumUsage, "group_by"),
    ] = (),
    cluster: Annotated[values.Cluster, described(SumUsage, "cluster")] = None,
    account: Annotated[
        str | None, Parameter(alias="-A", metavar="NAME"), described(SumUsage, "account")
    ] = None,
    label: Annotated[values.Labels, described(SumUsage, "labels")] = (),
    since: values.Moment = None,
    until: Annotated[values.Moment, described(SumUsage, "until")] = None,
    csv: bool = False,
    json: options.Json = False,
) -> None:
    """Sum what finished jobs consumed.

    Parameters
    ----------
    since
        Only jobs that ended from this time on, or in this last span, such as 30d.
    csv
        Print CSV, for spreadsheets.
    """
    if csv and json:
        raise options.UsageError("give --csv or --json, not both")
    parts = (group.partition(":") for group in values.items(by))
    groups = list(dict.fromkeys(kind.lower() + colon + key for kind, colon, key in parts))
    labels = values.pairs("--label", label)
    start, end = values.moment("--since", since), values.moment("--until", until)
    async with options.connect() as client:
        rows = await client.usage(
            groups, cluster=cluster, account=account, labels=labels, since=start, until=end
        )
        in_table = not (json or csv or labels)
        pools = (
            await client.pool_usage(cluster=cluster, account=account, since=start, until=end)
            if in_table
            else []
        )
    if json:
        output.print_json(rows)
    elif csv:
        output.write(as_csv(groups, rows).encode())
    elif rows:
        headers = (*(group if ":" in group else group.upper() for group in groups), *_HEADERS)
        output.table(headers, (_cells(groups, row) for row in rows), right=_HEADERS)
    else:
        output.note("no finished job has been measured")
    if pools:
        output.say()
        output.table(("CLUSTER", "POOL", *_POOL_HEADERS), map(_pool_cells, pools), right=_POOL_HEADERS)


def _pool_cells(row: PoolUsage) -> list[str]:
    hours = (row.core_hours, row.idle_core_hours, row.idle_gpu_hours)
    shown = ("-" if figure is None else f"{figure:,.2f}" for figure in hours)
    return [row.cluster, row.pool, f"{row.allocations:,}", *shown]


def _cells(groups: Sequence[str], row: UsageRow) -> list[str]:
    figures = zip((getattr(row, name) for name in _FIGURES), _FORMATS, strict=True)
    shown = ["-" if figure is None else format(figure, form) for figure, form in figures]
    return [*(row.group.get(group) or "-" for group in groups), *shown]


def as_csv(groups: Sequence[str], rows: Sequence[UsageRow]) -> str:
    sheet = io.StringIO()
    # Text is quoted, or a spreadsheet that splits at semicolons would start a cell in the middle of a label.
    writer = csv.writer(sheet, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow([*groups, *_FIGURES])
    for row in rows:
        named = (_not_a_formula(row.group.get(group) or "") for group in groups)
        writer.writerow([*named, *(getattr(row, name) for name in _FIGURES)])
    return sheet.getvalue()


def _not_a_formula(value: str) -> str:
    starts_one = value.startswith(("\t", "\r", "\n")) or value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if starts_one else value
