"""qdel, qhold, qrls and qalter. They print refusals on stdout, and their exit codes tell little."""

import re
import shlex
from collections.abc import Iterator, Sequence

from more_itertools import chunked

from broker.executors.interface import CommandResult, SchedulerError, Target
from broker.executors.sge import qstat, qsub, resources, values
from broker.executors.sge.settings import GridEngineNames
from broker.messages.job import Changes, Job
from broker.messages.states import Code, Refusal

_COMMANDS = {"cancel": "qdel", "hold": "qhold", "release": "qrls"}
_PER_CALL = 1000
_AWAY = re.compile(
    r"commlib error|unable to (?:send message to|contact) qmaster|failed receiving gdi"
    r"|SGE_ROOT|cell directory|: (?:command )?not found"
)
_DONE = re.compile(r"has deleted|has registered|already in deletion|forced the deletion|^modified ")
_SUBJECT = re.compile(r'(?:job|task)s? "?(\d+)(?:\.|"? task "?)?(\d+)?')
_SLOT_FIELDS = {
    f"resources.{name}" for name in ("nodes", "max_nodes", "tasks", "tasks_per_node", "cpus_per_task")
}


def command(action: str, targets: Sequence[Target]) -> str:
    calls = map(shlex.join, chunked(_words(targets), _PER_CALL))
    # A command that was killed must not be taken for one that succeeded without printing anything.
    return "; ".join(f'LC_ALL=C {_COMMANDS[action]} {ids} 2>&1; echo "ended $?"' for ids in calls)


def _words(targets: Sequence[Target]) -> Iterator[str]:
    tasks: dict[str, list[int]] = {}
    for target in targets:
        if target.index is None:
            yield target.native_id
        else:
            tasks.setdefault(target.native_id, []).append(target.index)
    for native_id, indexes in tasks.items():
        yield from (f"{native_id}.{index}" for index in sorted(indexes))


def refusals(output: CommandResult, targets: Sequence[Target]) -> dict[Target, str]:
    if output.status or _AWAY.search(output.stdout):
        raise SchedulerError(re.sub(r"\n?ended \d+", "", output.words))
    said: dict[Target, str] = {}
    for text, status in re.findall(r"(.*?)^ended (\d+)$", output.stdout, re.DOTALL | re.MULTILINE):
        complaints = [line for line in text.splitlines() if line.strip() and not _DONE.search(line)]
        named = [(match, line) for line in complaints if (match := _SUBJECT.search(line))]
        if int(status) >= 124 or (status != "0" and not named):
            raise SchedulerError("\n".join(complaints)[-2000:] or f"exit status {status}")
        if status != "0":
            said |= {Target(match[1], int(match[2]) if match[2] else None): line for match, line in named}
    return {
        target: words
        for target in targets
        if (words := said.get(target) or said.get(Target(target.native_id)))
    }


def alteration(rows: list[qstat.Row], job: Job, changes: Changes, names: GridEngineNames) -> list[str]:
    """The qalter command for a job that qstat shows as `rows`, or nothing if it already is as asked."""
    after = changes.applied(job)
    resources.refuse_foreign(after)
    changed = set(changes.named())
    if any("q" not in row.state for row in rows):
        fields = ", ".join(f"`{name}`" for name in sorted(changed))
        raise Refusal(
            Code.CONFLICT, f"{fields}: Grid Engine takes no change into account once a job has started"
        )
    row = rows[0]
    flags = ["-q", qsub.queue_list(changes.queue)] if changes.queue else []
    stale = {"h_rt"} if changes.resources.walltime else set()
    if changes.resources.memory or changed & _SLOT_FIELDS:
        stale.add(names.memory_resource)
    if changes.resources.gpus is not None or changed & _SLOT_FIELDS:
        stale.add(names.gpu_resource or "")

    # An environment that the broker chose is chosen afresh.
    given = row.environment
    if given and changed & _SLOT_FIELDS and _chosen(job, names) == given:
        given = None
    layout = resources.slots(after, names, given)
    if changed & _SLOT_FIELDS and (layout.environment or row.environment):
        flags += ["-pe", layout.environment or names.parallel_environment, layout.count]
    wanted = {
        name: value for name, value in resources.requests(after, names, layout).items() if name in stale
    }
    if wanted:
        # `-l` replaces the whole list, with what directives, defaults and the site's scripts put there.
        flags += ["-l", values.request_list(row.hard | wanted)]
    return ["qalter", "-hard", *flags, row.id] if flags else []


def _chosen(job: Job, names: GridEngineNames) -> tuple[str | None, str] | None:
    try:
        layout = resources.slots(job, names, None)
    except Refusal:
        # The job's old size was possible only with the parallel environment that its script names.
        return None
    return layout.environment, layout.count


def check_altered(output: CommandResult) -> None:
    said = f"{output.stdout}\n{output.stderr}".strip()
    if _AWAY.search(said) or output.status >= 124:
        raise SchedulerError(said[-2000:] or output.words)
    if output.status:
        raise Refusal(Code.CONFLICT, said[-2000:] or output.words)
