"""Which jobs a rerun makes anew, and what their requests are."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from msgspec.structs import replace

from broker.jobs.model import JobRecord, Task
from broker.messages.files import Input
from broker.messages.job import After, Array, Changes, Job
from broker.messages.states import Code, Reason, Refusal, State

_NUMBERED = re.compile(r"(.+)-rerun([1-9]\d{0,5})")
_MAX_ID_LENGTH = 128


def next_id(job_id: str) -> str:
    """`align` is followed by `align-rerun1`, and that by `align-rerun2`."""
    match = _NUMBERED.fullmatch(job_id)
    stem, number = (match[1], int(match[2]) + 1) if match else (job_id, 1)
    ending = f"-rerun{number}"
    if len(stem + ending) > _MAX_ID_LENGTH:
        stem = f"{stem[:100]}-{hashlib.sha256(stem.encode()).hexdigest()[:12]}"
    return stem + ending


def is_lost(job: JobRecord) -> bool:
    """Whether the job, or some task of it, may still be running."""
    return job.state is State.LOST or bool((job.counts or {}).get(State.LOST))


def ended_for_parent(job: JobRecord) -> bool:
    return (
        job.state is State.CANCELLED and job.outcome is not None and job.outcome.reason == Reason.DEPENDENCY
    )


def check_named(job: JobRecord, rerun_as: str | None, force: bool) -> None:
    """Raise a Refusal unless the job that a request names can be rerun."""
    if rerun_as:
        raise Refusal(Code.CONFLICT, f"job {job.job_id} has already been rerun, as {rerun_as}")
    if not job.state.final or job.state is State.COMPLETED:
        raise Refusal(
            Code.CONFLICT, f"job {job.job_id} is {job.state}; a rerun needs one that ended otherwise"
        )
    if is_lost(job) and not force:
        raise Refusal(Code.CONFLICT, f"job {job.job_id} is lost and may still run; `force` reruns it anyway")


def unmet(edge: After, parent: State) -> bool:
    """Whether a parent that has ended in this state keeps its child from running."""
    return edge.on != "ended" and edge.on != parent.value


def descendants(
    chosen: Collection[str],
    candidates: Mapping[str, Sequence[After]],
    states: Mapping[str, State],
    latest: Callable[[str], str],
) -> list[str]:
    """The candidates that were cancelled, or are about to be, because of a job that is or has been rerun.

    `states` has the states of the candidates' parents that have ended. Any other parent counts as cancelled.
    """
    children = defaultdict(list)
    for child, edges in candidates.items():
        for edge in edges:
            if unmet(edge, states.get(edge.job_id, State.CANCELLED)):
                children[latest(edge.job_id)].append(child)
    found, todo = dict.fromkeys(chosen), list(chosen)
    while todo:
        for child in children.pop(todo.pop(), ()):
            if child not in found:
                found[child] = None
                todo.append(child)
    return [job_id for job_id in found if job_id in candidates]


def remade(
    job: JobRecord,
    submitted: Job,
    tasks: Iterable[Task],
    changes: Changes | None,
    latest: Callable[[str], str],
) -> Job:
    """The request of a job's rerun. It keeps updates and raised resources, and names its parents' reruns."""
    request = replace(job, placed_queue=None).current(submitted)
    if changes:
        request = changes.applied(request)
    tasks = list(tasks)
    unfinished = [task.index for task in tasks if task.state is not State.COMPLETED]
    array = request.array
    if _in_part(request, len(tasks) - len(unfinished), len(tasks)):
        array = array.only(unfinished) if array else Array(indexes=unfinished)
    return replace(
        request,
        array=array,
        hold=False if job.hold is False else request.hold,
        after=[replace(edge, job_id=latest(edge.job_id)) for edge in request.after],
        inputs=[_rewired(item, latest) for item in request.inputs],
    )


def _in_part(request: Job, completed: int, tasks: int) -> bool:
    """Whether only some tasks of the array run again.

    With `only_on_success`, a failed array has stored nothing for its completed tasks, so all run again.
    """
    return 0 < completed < tasks and not any(output.only_on_success for output in request.outputs)


def _rewired(item: Input, latest: Callable[[str], str]) -> Input:
    return replace(item, from_job=latest(item.from_job)) if item.from_job else item


def parent_in_key(item: Input, tenant: str) -> str:
    """The job whose outputs the input's key would name, if that job stores them under the default prefix."""
    return (item.key or "").removeprefix(f"{tenant}/").partition("/")[0]


def following(item: Input, tenant: str, parent: JobRecord, parents_request: Job, rerun: str) -> Input:
    """Point a key at the outputs of the parent's rerun. It would otherwise fetch what the failed job left."""
    if not any(output.store == item.store and not output.prefix for output in parents_request.outputs):
        return item
    counts = parent.counts or {}
    if _in_part(parents_request, counts.get(State.COMPLETED, 0), sum(counts.values())):
        raise Refusal(
            Code.UNSUPPORTED,
            f"the input {item.key} would lack some tasks' outputs, since only part of {parent.job_id} is "
            "rerun; only an input with `from_job` can follow that",
        )
    shared = f"{tenant}/" if (item.key or "").startswith(f"{tenant}/") else ""
    return replace(item, key=shared + rerun + (item.key or "").removeprefix(shared + parent.job_id))
