"""`rerun`."""

from typing import Annotated

from cyclopts import Parameter

from broker.cli.arguments import flags, options, values
from broker.cli.arguments.descriptions import described
from broker.cli.arguments.options import UsageError
from broker.cli.render import describe, output
from broker.cli.user import waiting
from broker.messages.job import Changes
from broker.messages.requests import Rerun

_NO_RESOURCES = flags.ResourceFlags()


async def rerun(
    job_id: values.JobId | None = None,
    /,
    *,
    label: values.Labels = (),
    cluster: Annotated[values.Cluster, Parameter(help="The cluster to run on instead.")] = None,
    queue: Annotated[flags.Queue, described(Changes, "queue")] = None,
    qos: Annotated[str | None, Parameter(metavar="NAME"), described(Changes, "qos")] = None,
    force: Annotated[bool, described(Rerun, "force")] = False,
    wait: Annotated[bool, Parameter(alias="-w")] = False,
    json: options.Json = False,
    resources: flags.ResourceFlags = _NO_RESOURCES,
) -> int:
    """Make new jobs from those that did not complete and from their cancelled descendants, and print the ids.

    Parameters
    ----------
    job_id
        The job.
    label
        Instead of an id: every job with all these labels that did not complete.
    wait
        Wait for the new jobs to end.
    """
    labels = values.pairs("--label", label)
    if bool(job_id) == bool(labels):
        raise UsageError("give either a job id or --label")
    changes = flags.given(cluster=cluster, queue=queue, qos=qos) | resources.fields()
    async with options.connect() as client:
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
