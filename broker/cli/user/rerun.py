"""`rerun`."""

from typing import Annotated

from cyclopts import Parameter

from broker.cli.arguments import filters, flags, options, values
from broker.cli.arguments.descriptions import described
from broker.cli.arguments.options import UsageError
from broker.cli.render import describe, output
from broker.cli.user import bulk, waiting
from broker.messages.job import Changes
from broker.messages.requests import Rerun

_NO_RESOURCES = flags.ResourceFlags()


async def rerun(
    job_id: values.JobId | None = None,
    /,
    *,
    ran_on: Annotated[
        str | None, Parameter(metavar="NAME", group=filters.GROUP, help="Only jobs on this cluster.")
    ] = None,
    chosen: filters.FilterFlags = filters.NONE,
    everything: filters.All = False,
    yes: filters.Yes = False,
    cluster: Annotated[values.Cluster, Parameter(help="The cluster to run on instead.")] = None,
    queue: Annotated[flags.Queue, described(Changes, "queue")] = None,
    qos: Annotated[str | None, Parameter(metavar="NAME"), described(Changes, "qos")] = None,
    force: Annotated[bool, described(Rerun, "force")] = False,
    wait: Annotated[bool, Parameter(alias="-w")] = False,
    json: options.Json = False,
    resources: flags.ResourceFlags = _NO_RESOURCES,
) -> int:
    """Make new jobs from those that did not complete and from their cancelled descendants, and print the ids.

    With filters other than --label, or for all tenants, it prints only how many it made.

    Parameters
    ----------
    job_id
        The job.
    wait
        Wait for the new jobs to end.
    """
    queries = chosen.filters(ran_on)
    filtered, labels = bulk.wanted([job_id] if job_id else [], queries, everything), queries[0].labels
    changes = flags.given(cluster=cluster, queue=queue, qos=qos) | resources.fields()
    async with options.connect() as client:
        if filtered and not bulk.by_labels(client, queries):
            if wait or force:
                raise UsageError("--wait and --force go with no other filter than one tenant's --label")
            queries, total = await bulk.confirmed(client, "rerun", queries, yes)
            return await bulk.act(client, "rerun", queries, total, json, changes or None)
        if filtered and bulk.can_ask():
            await bulk.confirmed(client, "rerun", queries, yes)
        reply = await client.rerun(job_id, labels=labels or None, changes=changes or None, force=force)
        count, made = reply.matched or 0, reply.jobs[::-1]
        if not count:
            output.note(f"nothing to rerun with the labels {describe.pairs(labels)}")
        elif count > len(made):
            if wait:
                output.error(f"made {count:,} jobs, which is too many to wait for here; use `wait --label`")
                return 1
            output.note(f"made {count:,} jobs, of which these are {len(made):,}")
        if wait and made:
            return await waiting.until_ended(client, [job.job_id for job in made], json=json)
    for job in made:
        if json:
            output.print_json(job)
        else:
            output.write(f"{job.job_id}\n".encode())
    return 0
