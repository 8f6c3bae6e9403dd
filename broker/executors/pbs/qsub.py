"""OpenPBS's directives, its qsub command line, and its refusals."""

import re

from broker.executors.interface import (
    CommandResult,
    Directives,
    Indexes,
    Numbering,
    SubmitCommand,
    SubmitResult,
    SubmitSpec,
)
from broker.executors.inventory_reader import count
from broker.executors.pbs import select
from broker.executors.pbs_family import directives, layout, qsub, start
from broker.messages import index_ranges
from broker.messages.job import MAX_TASKS
from broker.messages.pbs import PbsOptions
from broker.messages.states import Code, Refusal

_GRAMMAR = directives.Grammar(
    letters="a:A:c:C:e:fhIj:J:k:l:m:M:N:o:p:P:q:r:R:S:t:u:v:VW:Xz",
    refused={"-t": "that is Torque's array option; use -J or job.array"},
    ignored=("-f",),
)
# Unlike the others, PBS takes one range and no list.
_ARRAY = re.compile(r"(\d+-[\d:]+)(?:%([1-9]\d{0,6}))?", re.ASCII)
# With an index near the largest integer, the server takes seconds over every request of every user.
_MAX_NATIVE_INDEX = 999_999
_MAIL = {"begin": "b", "end": "e", "fail": "a"}

# qsub exits with the server's error number modulo 256.
_NEVER = {
    *(154, 155, 156, 166, 184, 187, 206, 207, 220, 238, 241, 12, 40),  # a bad attribute, resource or value
    *(159, 174, 175, 197, 201),  # the user, group or account is not allowed
    *(170, 181, 188, 189, 191, 236),  # no such queue or reservation, or over its limits
    *(3, 4, 5, 6, 7, 51, 58, 59, 61, 69),  # a bad array, `select`, `place` or walltime range
    32,  # a site's hook
}
_LATER = {173, 198, 38, 39}  # The queue is disabled or full, or the user has too much queued.
_OWN_REFUSAL = r"^usage: qsub|^qsub: +(directive error|illegal|cannot send environment|cannot be used with)"


def read(script: str) -> Directives:
    found = directives.read(script, _GRAMMAR)
    if (text := directives.take(found, "-J")) is not None:
        found.array = _indexes(text)
    fields = {"^array_index^": "{index}"}
    for stream, ending in (("stdout", "OU"), ("stderr", "ER")):
        if (path := getattr(found, stream)) is not None:
            setattr(found, stream, directives.template(path, f"{{full_id}}.{ending}", fields))
    return found


def _indexes(text: str) -> Indexes:
    match = _ARRAY.fullmatch(text)
    if not match or not (values := index_ranges.expand(match[1], MAX_TASKS)):
        reason = f"must be FIRST-LAST[:STEP][%LIMIT], with at most {MAX_TASKS:,} tasks"
        raise directives.refuse(f"-J {text}", reason, Code.INVALID)
    return Indexes(values, int(match[2]) if match[2] else None)


def submission(spec: SubmitSpec) -> SubmitCommand:
    job, section = spec.job, spec.job.pbs or PbsOptions()
    if job.qos:
        raise Refusal(
            Code.UNSUPPORTED, "job.qos: PBS has none; if the site has such a resource, use pbs.resources"
        )
    layout.check(job.resources, "PBS", "job.resources")
    command = qsub.command(spec, _MAIL, ".^array_index^" if spec.array else "")
    command.flags["-f"] = None  # Without this, qsub leaves a process that holds the connection open.
    if section.project:
        command.flags["-P"] = section.project
    if job.reservation:
        if job.queue:
            raise Refusal(Code.UNSUPPORTED, "job.reservation: on PBS it is a queue, so leave out job.queue")
        command.flags["-q"] = qsub.queue_name(re.split(r"[.\[]", job.reservation)[0], "job.reservation")
    numbering, throttle = Numbering(), count(command.attributes.get("max_run_subjobs"))
    if spec.array:
        if command.flags.get("-r") == "n":
            field = "job.requeue" if job.requeue is False else "job.script: `#PBS -r n`"
            raise Refusal(Code.UNSUPPORTED, f"{field}: PBS takes only arrays that it may run again")
        command.flags["-J"], numbering = _range(spec.array)
        if spec.array.max_running:
            command.attributes["max_run_subjobs"] = str(spec.array.max_running)
    resources = select.overlaid(directives.listed(spec.directives, "-l"), job.resources, section.chunks)
    resources = select.placed(resources, job.exclusive, section.place)
    resources |= {name.lower(): str(value) for name, value in section.resources.items()}
    if job.resources.walltime and "max_walltime" not in section.resources:
        for name in {"min_walltime", "max_walltime"} - set(section.resources):
            resources.pop(name, None)  # With these, the scheduler would choose the limit.
    launch = start.launch(spec, ".$PBS_ARRAY_INDEX", '"$PBS_JOBID.OU"', '"$PBS_JOBID.ER"')
    return SubmitCommand(
        argv=command.argv(resources), numbering=numbering, launch=launch, max_running=throttle
    )


def _range(array: Indexes) -> tuple[str, Numbering]:
    first, last, numbering = array.values[0], array.values[-1], Numbering()
    step = array.values[1] - first if last > first else 1
    if last > _MAX_NATIVE_INDEX or not isinstance(index_ranges.compact(array.values), range):
        first, last, step, numbering = 0, len(array.values) - 1, 1, Numbering.counting(array.values)
    if first == last:
        # `3-3` is refused, but a step that jumps over the end gives a true array of one.
        return f"{first}-{first + 1}:2", numbering
    return f"{first}-{last}:{step}", numbering


def submit_result(output: CommandResult) -> SubmitResult:
    return qsub.submit_result(output, _NEVER, _LATER, _OWN_REFUSAL)
