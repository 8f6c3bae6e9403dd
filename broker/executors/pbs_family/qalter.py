"""Cancelling, holding, releasing and altering jobs."""

import re
import shlex
from collections.abc import Mapping, Sequence

from broker.executors.interface import CommandResult, RunCommand, SchedulerError, Target
from broker.executors.pbs_family import attributes, qsub
from broker.messages.states import Code, Refusal

_ID = re.compile(r"\d+(?:\[\d*\])?(?:\.[\w.:-]+)?$")
_UNKNOWN_JOB = 153


def _reached(output: CommandResult) -> CommandResult:
    if qsub.away(output.stderr + output.stdout) or output.status in (126, 127):
        raise SchedulerError(output.words)
    return output


async def cancel(run: RunCommand, targets: Sequence[Target], for_tasks: str | None) -> dict[Target, str]:
    """Run qdel, and return its error for each target that it refused. Each such line ends with the job's id.

    If `for_tasks` is given, that command is run first on the targets that are single tasks of an array.
    """
    ids = {attributes.job_id(target): target for target in targets}
    line = f"printf '%s\\n' {shlex.join(ids)} | xargs qdel"
    if for_tasks and (tasks := [name for name, target in ids.items() if target.index is not None]):
        line = f"printf '%s\\n' {shlex.join(tasks)} | xargs {for_tasks} >/dev/null 2>&1; {line}"
    output = _reached(await run(line))
    refused = {}
    unexplained = False
    for line in filter(None, map(str.strip, output.stderr.split("\n"))):
        named = _ID.fullmatch(line.rpartition(" ")[2])
        if named and named[0] in ids:
            refused[ids[named[0]]] = line
        else:
            unexplained |= line.startswith("qdel:") and not named
    if output.status and (unexplained or not output.stderr.strip()):
        raise SchedulerError(output.words)
    # Any other complaint is about a single task of an array that was cancelled as a whole, and is no refusal.
    return refused


async def each(run: RunCommand, command: str, targets: Sequence[Target]) -> dict[Target, str]:
    """Run `command` with `$id` set to each job: qhold and qrls do not always say which job they refuse."""
    ids = {attributes.job_id(target): target for target in targets}
    output = await run(
        f"for id in {shlex.join(ids)}; do said=$({{ {command}; }} 2>&1); code=$?; "
        "printf '%s %s ' \"$id\" $code; printf %s \"$said\" | tr '\\n' ' '; echo; "
        "case $said in *'connect to'*) break;; esac; done"
    )
    refused = {}
    for line in output.stdout.split("\n"):
        name, code, said = (*line.split(" ", 2), "", "")[:3]
        if code.isdigit() and (target := ids.pop(name, None)) and code != "0":
            refused[target] = _words(_reached(CommandResult(int(code), "", said)))
    if ids:
        raise SchedulerError(output.words)
    return refused


def _words(output: CommandResult) -> str:
    silent = output.status == _UNKNOWN_JOB and not output.stderr.strip()
    return "Unknown Job Id" if silent else qsub.words(output)


async def alter(
    run: RunCommand, native_id: str, now: Mapping[str, str], resources: Mapping[str, str], queue: str | None
) -> None:
    """Set some resources and move the job, or leave it as it was. `now` are its present attributes."""

    async def attempt(*argv: str) -> str | None:
        output = _reached(await run(shlex.join([*argv, native_id])))
        return _words(output) if output.status else None

    def former(name: str) -> str:
        return f"{name}={now.get(f'Resource_List.{name}', '')}"

    change = ["qalter", *qsub.resource_flags(resources)]
    if queue == now.get("queue"):
        queue = None
    refusal = await attempt(*change) if resources else None
    if queue and not refusal:
        refusal = await attempt("qmove", queue)
        undo = [word for name in resources for word in ("-l", former(name))]
        if refusal and undo and await attempt("qalter", *undo):
            refusal += "; the resources were changed all the same"
    elif queue and not await attempt("qmove", queue):
        # The new resources may fit only the new queue.
        refusal = await attempt(*change)
        if refusal and await attempt("qmove", now.get("queue", "")):
            refusal += f"; the job was moved to {queue} all the same"
    if refusal:
        raise Refusal(Code.CONFLICT, refusal)
