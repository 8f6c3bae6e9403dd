"""`submit` and `explain`, which take the same description of a job."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from broker.cli.arguments import drafts, options, values
from broker.cli.arguments.descriptions import described
from broker.cli.arguments.flags import FileFlags, JobFlags, ResourceFlags, merged
from broker.cli.arguments.options import UsageError
from broker.cli.render import describe, output
from broker.cli.render.progress import progress
from broker.cli.user import waiting
from broker.messages.job import Job
from broker.messages.replies import Explanation, JobStatus
from broker.messages.requests import Explain
from broker.messages.states import Refusal

if TYPE_CHECKING:
    from broker.client import Client

_NO_JOB_FLAGS, _NO_RESOURCES, _NO_FILES = JobFlags(), ResourceFlags(), FileFlags()


async def submit(
    *scripts: Annotated[Path, Parameter(name="FILE")],
    wrap: Annotated[str | None, Parameter(metavar="COMMAND")] = None,
    id: Annotated[str | None, Parameter(alias="--job-id", metavar="JOB_ID")] = None,
    wait: Annotated[bool, Parameter(alias="-w")] = False,
    follow: Annotated[bool, Parameter(alias="-f")] = False,
    timeout: waiting.Timeout = None,
    json: options.Json = False,
    job: JobFlags = _NO_JOB_FLAGS,
    resources: ResourceFlags = _NO_RESOURCES,
    files: FileFlags = _NO_FILES,
) -> int:
    """Submit scripts, or the jobs of a JSON Lines file, and print their ids.

    Parameters
    ----------
    scripts
        Scripts, or files with a submit request on each line. `-` is standard input.
    wrap
        Instead of a file: a command line to run under bash.
    id
        The job's id, or how the ids of several scripts begin. A command that has one is safe to repeat.
    wait
        Wait for the end, and exit with the job's code.
    follow
        Wait, and show the job's output as it comes.
    timeout
        Give up waiting after so many seconds, or a span such as 2h, with exit status 124.
    """
    limit, wait = values.seconds("--timeout", timeout), wait or follow
    if bool(scripts) == (wrap is not None):
        raise UsageError("give either files (scripts, JSON Lines, or `-` for standard input) or --wrap")
    if limit and not wait:
        raise UsageError("--timeout needs --wait; a job's own time limit is --walltime")
    base_id = drafts.new_id(scripts) if id is None else id
    fields = merged(job.fields(), resources.fields() | files.fields())
    if wrap is None:
        jobs, has_scripts = drafts.read(scripts, fields, base_id)
    else:
        wrapped = drafts.validate("--wrap", {"job_id": base_id, "job": {"script": f"{wrap}\n"}}, fields)
        jobs, has_scripts = {base_id: wrapped.job}, True
    if id and not has_scripts:
        raise UsageError("--id is for scripts; each line of a JSON Lines file has its own `job_id`")
    if follow and (json or len(jobs) > 1 or any(one.array for one in jobs.values())):
        raise UsageError("--follow shows one job's output, so it takes neither several, an array nor --json")
    async with options.connect() as client:
        again = (
            f"repeat the command with `--id {base_id}`" if has_scripts and not id else "repeat the command"
        )
        accepted = await _send(client, jobs, again)
        refused = int(len(accepted) < len(jobs))
        if not wait:
            for status in accepted:
                if json:
                    output.print_json(status)
                else:
                    output.write(f"{status.job_id}\n".encode())
        if not wait or not accepted:
            return refused
        if not json:
            output.note("submitted", accepted[0].job_id if len(accepted) == 1 else f"{len(accepted):,} jobs")
        job_ids = [status.job_id for status in accepted]
        return await waiting.until_ended(client, job_ids, timeout=limit, json=json, follow=follow) or refused


async def _send(client: "Client", jobs: dict[str, Job], again: str) -> list[JobStatus]:
    from broker.client import NoWorker

    with progress("submitting", len(jobs), wanted=len(jobs) > 1) as bar:

        def count(*_: object) -> None:
            bar.done += 1

        try:
            results = await client.submit_many(jobs, on_result=count)
        except NoWorker:
            raise
        except BaseException:
            # With a new random id, trying again would run the script a second time.
            output.note(f"What was sent may still run. To be sure of one run and no more, {again}.")
            raise
    for job_id, result in zip(jobs, results, strict=True):
        if isinstance(result, Refusal):
            output.refusal(job_id, result)
    return [result for result in results if isinstance(result, JobStatus)]


async def explain(
    subject: Annotated[str | None, Parameter(metavar="JOB_ID|FILE")] = None,
    /,
    *,
    confirm: Annotated[bool, described(Explain, "confirm")] = False,
    json: options.Json = False,
    job: JobFlags = _NO_JOB_FLAGS,
    resources: ResourceFlags = _NO_RESOURCES,
) -> None:
    """Say why a job waits, or where a new one could start.

    Parameters
    ----------
    subject
        A submitted job, or a script. With neither, the options alone describe the job.
    """
    fields = merged(job.fields(), resources.fields())
    about: str | Job
    if subject is None:
        about = drafts.validate("the options", {"job_id": "x", "job": {"script": "true"}}, fields).job
    elif subject == "-" or "." in subject or "/" in subject or Path(subject).is_file():
        about, *others = drafts.read([Path(subject)], fields, "x")[0].values()
        if others:
            raise UsageError(f"{subject}: explain takes one job, and this has {len(others) + 1:,}")
    elif fields:
        raise UsageError(
            f"there is no file {subject!r}, and a submitted job takes no options that describe one"
        )
    else:
        about = subject
    async with options.connect() as client:
        explanation = await client.explain(about, confirm=confirm)
    (output.print_json if json else _show)(explanation)


def _show(explanation: Explanation) -> None:
    for line in (explanation.message or "").splitlines():
        output.say(line)
    rows: list[tuple[output.Cell, ...]] = []
    for verdict in explanation.clusters:
        reasons = [*verdict.reasons, *(f"not as preferred: {unmet}" for unmet in verdict.unmet)]
        if verdict.dry_run:
            reasons.append(f"dry run: {describe.one_line(verdict.dry_run)}")
        if listed := describe.age(verdict.age_seconds):
            settings = describe.age(verdict.settings_age_seconds)
            reasons.append(f"listed {listed}" + f"; settings read {settings}" * bool(settings))
        first, *rest = [line for reason in reasons for line in reason.splitlines()] or [""]
        rows.append((verdict.cluster, describe.state(verdict.verdict), first))
        rows += [(None, None, reason) for reason in rest]
    output.table(("CLUSTER", "STARTS", "WHY"), rows)
