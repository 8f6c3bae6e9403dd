"""Torque's directives, its qsub command line, and its refusals."""

import re
from itertools import groupby, pairwise
from shlex import quote

from broker.executors.interface import (
    CommandResult,
    Directives,
    Indexes,
    Numbering,
    SubmitCommand,
    SubmitResult,
    SubmitSpec,
)
from broker.executors.pbs_family import directives, layout, qsub, start
from broker.executors.torque import nodes
from broker.messages import index_ranges
from broker.messages.states import Code, Refusal
from broker.messages.torque import TorqueOptions

# The server takes a request for higher indexes, and makes no tasks for them.
MAX_NATIVE_INDEX = 99_999
_LONGEST_LIST = 200

_GRAMMAR = directives.Grammar(
    letters="a:A:b:c:C:d:D:e:EfF:hi:Ij:J:k:K:l:L:m:M:nN:o:p:P:q:r:S:t:T:u:v:Vw:W:Xxz",
    refused={
        "-x": "a brokered job has no terminal",
        "-P": "the job must run as the cluster's login",
        "-J": "on Torque an array is -t, or job.array",
        "-D": "the job must see the broker's spool",
        "-F": "give the script's arguments as job.args",
    },
    ignored=("-b",),
)
# Torque has no step.
_ARRAY = re.compile(r"([\d,-]+)(?:%([1-9]\d{0,6}))?", re.ASCII)
_MAIL = {"begin": "b", "end": "e", "fail": "af"}
_EXPANDED = {"PBS_JOBID": "{full_id}", "PBS_JOBNAME": "{name}", "PBS_ARRAYID": "{index}", "USER": "{user}"}
_PATH_FIELDS = {form % name: field for name, field in _EXPANDED.items() for form in ("${{%s}}", "$%s")}
_HOME = re.compile(r"^(?:\$HOME|\$\{\{HOME\}\})/")
_SUBMIT_DIR = re.compile(r"^(?:\$PBS_O_WORKDIR|\$\{\{PBS_O_WORKDIR\}\})/")

# qsub exits with the server's error number modulo 256.
_NEVER = {
    *(154, 155, 156, 168, 186, 189, 208, 209, 222, 235, 236, 27),  # a bad attribute, resource or value
    *(159, 176, 177, 199, 203),  # the user, group or account is not allowed
    *(172, 183, 190, 191, 193, 216),  # no such queue or node, or over the limits
    *(226, 231, 232, 233, 239, 240, 241),  # the queue does not take this kind of job
}
_LATER = {175, 200, 228}  # The queue is disabled or full, or the user has too much queued.
_OWN_REFUSAL = (
    r"^usage: qsub|administratively rejected|submit filter returned an error|attr=value pair|illegal"
)


def read(script: str) -> Directives:
    found = directives.read(script, _GRAMMAR)
    if "select" in directives.listed(found, "-l"):
        raise directives.refuse(
            "-l select", "Torque accepts it and then gives the job one processor; use nodes="
        )
    submit_dir = directives.take(found, "-w")
    found.workdir = directives.take(found, "-d") or submit_dir
    if (text := directives.take(found, "-t")) is not None:
        found.array = _indexes(text)
    for stream, letter in (("stdout", "o"), ("stderr", "e")):
        if (path := getattr(found, stream)) is not None:
            path = directives.template(path, f"{{name}}.{letter}{{id}}", _PATH_FIELDS)
            path = _HOME.sub("~/", _SUBMIT_DIR.sub("./", path))
            if "$" in path:
                known = ", ".join(f"${name}" for name in (*_EXPANDED, "HOME", "PBS_O_WORKDIR"))
                raise directives.refuse(f"-{letter} {getattr(found, stream)}", f"a path may use only {known}")
            setattr(found, stream, path)
    found.task_suffix = "-{index}"
    return found


def _indexes(text: str) -> Indexes:
    match = _ARRAY.fullmatch(text)
    values = index_ranges.expand(match[1], MAX_NATIVE_INDEX + 1) if match else None
    if not match or not values or values[-1] > MAX_NATIVE_INDEX:
        reason = f"must be indexes or ranges up to {MAX_NATIVE_INDEX}, such as 1-4,7%2"
        raise directives.refuse(f"-t {text}", reason, Code.INVALID)
    return Indexes(values, int(match[2]) if match[2] else None)


def submission(spec: SubmitSpec) -> SubmitCommand:
    job, section = spec.job, spec.job.torque or TorqueOptions()
    for field, resource in (("qos", "qos"), ("reservation", "advres")):
        if getattr(job, field):
            hint = f"under Moab or Maui use torque.resources.{resource}"
            raise Refusal(Code.UNSUPPORTED, f"job.{field}: Torque itself has none; {hint}")
    layout.check(job.resources, "Torque", "job.resources")
    command = qsub.command(spec, _MAIL)
    if job.exclusive:
        command.flags["-n"] = None
    numbering = Numbering()
    if spec.array:
        command.flags["-t"], numbering = _array(spec.array, spec.job.array is not None)
    resources = nodes.overlaid(directives.listed(spec.directives, "-l"), job.resources, section.nodes)
    resources |= {name.lower(): str(value) for name, value in section.resources.items()}
    command.flags.pop("-L", None)
    argv = command.argv(resources)
    # Each -L adds a request, so none replaces another.
    argv += [word for option in spec.directives.options if option[0] == "-L" for word in option]
    _check_quoting(argv)
    return SubmitCommand(argv=argv, numbering=numbering, launch=_launch(spec))


def _launch(spec: SubmitSpec) -> list[str]:
    task = "-$PBS_ARRAYID" if spec.array else ""
    name = quote(spec.name.replace("/", "_").replace("\n", "_"))
    stdout, stderr = (f'{name}".{letter}${{hb_id%%[!0-9]*}}{task}"' for letter in "oe")
    lines = start.launch(spec, task, stdout, stderr, "-$hb_index" if spec.array else "")
    if spec.name == spec.directives.name != qsub.job_name(spec):
        lines.append(f'export PBS_JOBNAME={quote(spec.name)}"{task}"')
    return lines


def _array(array: Indexes, requested: bool) -> tuple[str, Numbering]:
    """Return the value of `-t`, and how Torque will number the tasks.

    Torque has no step, so indexes with gaps must be listed. If they are too high, or that list would be long,
    the tasks are numbered from 0 instead. `requested` says that the request gives the array, not a directive.
    """
    values, numbering = array.values, Numbering()
    # A directive's list is kept however long it is, unless its indexes are evenly spaced.
    long_list = (requested or isinstance(values, range)) and len(values) > _LONGEST_LIST
    if values[-1] > MAX_NATIVE_INDEX or (long_list and values[-1] - values[0] >= len(values)):
        values, numbering = range(len(values)), Numbering.counting(values)
    if values[-1] - values[0] + 1 == len(values):
        text = f"{values[0]}-{values[-1]}"
    else:
        runs = (
            [value for _, value in run] for _, run in groupby(enumerate(values), lambda at: at[1] - at[0])
        )
        text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return text + (f"%{array.max_running}" if array.max_running else ""), numbering


def _check_quoting(argv: list[str]) -> None:
    """qsub hands its arguments to a site's submit filter through a shell, in single quotes that it does not
    escape, and with none round what follows a `-C`. It also looks for `--` options in any place."""
    for flag, value in pairwise(argv):
        if "'" in value or value == "-C" or value.startswith("--"):
            field = "job.account" if flag == "-A" else f"job.script: `#PBS {flag}`"
            raise Refusal(Code.UNSUPPORTED, f"{field}: Torque's qsub cannot safely carry {value[:80]!r}")


def submit_result(output: CommandResult) -> SubmitResult:
    return qsub.submit_result(output, _NEVER, _LATER, _OWN_REFUSAL)
