"""`history` and `events`."""

from typing import Annotated

from cyclopts import Parameter
from rich.text import Text

from broker.cli.arguments import options, values
from broker.cli.render import describe, output
from broker.config import ALL_TENANTS


async def history(
    job_id: Annotated[str | None, Parameter(metavar="JOB_ID")] = None,
    /,
    *,
    since: values.Moment = None,
    json: options.Json = False,
) -> None:
    """Show past events, oldest first.

    Parameters
    ----------
    job_id
        Only this job's changes of state. Without it, all the tenant's events.
    since
        Only from this time on, or in this last span, such as 2h.
    """
    start = values.moment("--since", since)
    async with options.connect() as client:
        past = await client.history(job_id, since=start)
    if json:
        output.print_json(past)
    elif past:
        rows = ((describe.time(event.time), *describe.event(event)) for event in past)
        output.table(("TIME", "JOB", "EVENT", "CLUSTER", "DETAIL"), rows)
    else:
        output.note("no events")


async def events(
    *job_ids: values.JobId,
    state: values.States = (),
    cluster: values.Cluster = None,
    label: values.Labels = (),
    since: values.Moment = None,
    tasks: Annotated[bool, Parameter(negative="--no-tasks")] = True,
    operators: bool = False,
    json: options.Json = False,
) -> None:
    """Show events as they happen, until Ctrl-C.

    Parameters
    ----------
    job_ids
        Only these jobs'.
    state
        Only changes to these states.
    cluster
        Only on this cluster.
    label
        Only of jobs with all these labels.
    since
        First catch up from this time, or on this last span, such as 2h.
    tasks
        Include the tasks of arrays.
    operators
        Include the health of clusters and nodes.
    """
    states, labels = values.states(state), values.pairs("--label", label)
    start = values.moment("--since", since)
    widths = [16, 10, 6]
    async with (
        options.connect() as client,
        client.events(
            job_ids,
            states=states,
            cluster=cluster,
            labels=labels,
            since=start,
            tasks=tasks,
            operators=operators,
        ) as stream,
    ):
        async for event in stream:
            if json:
                output.print_json(event)
                continue
            *cells, detail = map(output.text, describe.event(event))
            if client.tenant == ALL_TENANTS and (tenant := getattr(event, "tenant", None)):
                cells[0] = output.text(f"{tenant}/") + cells[0]
            widths = [max(width, min(cell.cell_len, 40)) for width, cell in zip(widths, cells, strict=True)]
            for width, cell in zip(widths, cells, strict=True):
                cell.pad_right(max(0, width - cell.cell_len))
            shown = Text("  ").join([output.text(describe.time(event.time), "dim"), *cells, detail])
            shown.rstrip()
            output.say(shown)
