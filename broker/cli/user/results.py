"""`fetch` and `results`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from broker.cli.arguments import options, values
from broker.cli.render import describe, output


async def fetch(
    job_id: values.JobId,
    path: str | None = None,
    /,
    *,
    to: Annotated[Path | None, Parameter(alias="-o", metavar="FOLDER")] = None,
    json: options.Json = False,
) -> None:
    """Download the outputs that a job stored, and print their names. It needs no store credentials.

    Parameters
    ----------
    job_id
        The job.
    path
        Only this file or folder, by its path in the job's working directory.
    to
        Where to put them. Files of the same name are replaced. Default: a folder named after the job.
    """
    async with options.connect() as client:
        try:
            saved = await client.fetch(job_id, to or Path(job_id), path=path)
        except OSError as error:
            raise options.UsageError(f"{error.filename2 or error.filename}: {error.strerror}") from None
    if json:
        output.print_json([str(file) for file in saved])
    else:
        output.write("".join(f"{output.clean(str(file))}\n" for file in saved).encode())


async def results(job_id: values.JobId, /, *, json: options.Json = False) -> None:
    """Show what each finished task of an array, or a plain job, wrote to $HPC_RESULT.

    Parameters
    ----------
    job_id
        The job.
    """
    async with options.connect() as client:
        ends = await client.results(job_id)
    if json:
        for end in ends.values():
            output.print_json(end)
        return
    rows = (
        (index, describe.state(end.state), describe.result(end) or describe.detail(end))
        for index, end in ends.items()
    )
    output.table(("INDEX", "STATE", "RESULT"), rows)
