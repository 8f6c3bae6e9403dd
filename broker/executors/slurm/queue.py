"""The poll: one squeue for all the login's jobs, with the waiting tasks of an array on one row."""

import shlex

from broker.executors.interface import Output, SchedulerError
from broker.executors.slurm import indexes, states, tags, values
from broker.messages.records import Record
from broker.rules.evidence import Seen, Sighting

_FIELDS = (
    "ArrayJobID", "HetJobID", "ArrayTaskID", "State", "exit_code", "PriorityLong", "SubmitTime",
    "EligibleTime", "StartTime", "EndTime", "NodeList", "NumNodes", "NumCPUs", "tres-alloc", "TimeLimit",
    "RestartCnt", "Reason", "Partition", "QOS", "Account",
)  # fmt: skip
_GAP = "\x1f"


def command(fence: str) -> str:
    """squeue escapes nothing, so free text stands between fences that no job's author can know."""
    layout = f"{f':{_GAP},'.join(_FIELDS)}:{fence},STDOUT:{fence},Comment:{fence}"
    # The heading stays: it tells an empty queue from no answer.
    return f'{values.FORMATS} squeue --user="$me" --all --states=all --Format={shlex.quote(layout)}'


def read(output: Output, fence: str, prefix: str) -> list[Sighting]:
    pieces = output.stdout.split(fence)
    if output.status or len(pieces) < 4 or len(pieces) % 3 != 1 or pieces[-1].strip():
        raise SchedulerError(f"squeue: {output.words if output.status else 'its answer is incomplete'}")
    found, components = [], []
    for row, log_path, comment in zip(pieces[3::3], pieces[4::3], pieces[5::3], strict=False):
        tag = tags.in_queue(comment, log_path)
        if tag and tag.startswith(prefix):
            fields = row.lstrip().split(_GAP, len(_FIELDS) - 1)
            if not fields[0].isdecimal():
                raise SchedulerError(f"squeue: cannot read the id of the job tagged {tag}")
            try:
                sighting = _sighting(fields, tag)
            except ValueError:
                found.append(Sighting(native_id=fields[0], tag=tag, seen=Seen.BUSY))
                continue
            if fields[1].isdecimal() and fields[1] not in ("0", fields[0]):
                components.append((fields[1], sighting))
            # An array whose last waiting tasks were cancelled by index leaves a row that stands for none.
            elif sighting.indexes or not tags.is_array(log_path) or not sighting.over:
                found.append(sighting)
    leaders = {sighting.native_id: sighting for sighting in found} if components else {}
    for leader, component in sorted(components, key=lambda pair: int(pair[1].native_id)):
        if leader in leaders:
            states.add_component(leaders[leader], component)
    # A task's own row wins over a range.
    return sorted(found, key=lambda sighting: len(sighting.indexes or "") <= 1)


def _sighting(fields: list[str], tag: str) -> Sighting:
    (
        native_id, _, tasks, state, status, priority, submitted, eligible, start, end, nodes, node_count,
        cpus, resources, limit, restarts, why, partition, qos, account,
    ) = fields  # fmt: skip
    _, gpus, memory = values.allocation(resources)
    walltime = values.seconds(limit)
    record = Record(
        native_state=state,
        queue=values.text(partition),
        account=values.text(account),
        qos=values.text(qos),
        priority=values.number(priority),
        submitted_at=values.time(submitted),
        eligible_at=values.time(eligible),
        nodes=values.text(nodes),
        node_count=values.number(node_count.partition("-")[0]),
        cpus=values.amount(cpus),
        gpus=gpus,
        memory_bytes=memory,
        walltime_seconds=None if walltime is None else int(walltime),
        restarts=values.number(restarts),
    )
    sighting = states.sighting(native_id, tag, record, why, *values.exit_status(status))
    # Until they have happened, squeue's start and end are estimates.
    if sighting.seen is Seen.QUEUED:
        record.expected_start = values.time(start)
    elif record.nodes and sighting.seen not in (Seen.HELD, Seen.STUCK):
        record.started_at = values.time(start)
    if sighting.over:
        record.ended_at = values.time(end)
    if values.text(tasks):
        sighting.indexes = indexes.parse(tasks).values
    return sighting
