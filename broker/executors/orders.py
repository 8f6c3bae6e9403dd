"""Weighing a request against its script's directives, and writing out how the wrapper is to run it."""

import posixpath
import re
from collections.abc import Callable, Sequence
from shlex import quote
from string import Formatter

from msgspec import Struct

from broker.executors.interface import TAG_LENGTH, Executor, Indexes, JobShell, Order, Submission
from broker.messages.job import Job
from broker.rules.tracked import Numbering, Paths

# As the kernel reads it: a program, and at most one argument.
_SHEBANG = re.compile(r"#![ \t]*(\S+)[ \t]*([^\n]*)")


class Place(Struct, frozen=True, kw_only=True):
    """Where on a cluster one job is to live."""

    job_id: str
    tag: str
    folder: str  # in the spool
    default_workdir: str
    absolute: Callable[[str], str]  # resolves a path against the login's home


class Plan(Struct, kw_only=True):
    order: Order
    submission: Submission
    job_id: str
    paths: Paths
    stdin: str


def plan(executor: Executor, job: Job, place: Place, hold: bool | None = None) -> Plan:
    """Raises a Refusal for a request or directive that this scheduler cannot take."""
    directives = executor.directives(job.script)
    array = Indexes(job.array.indexes(), job.array.max_running) if job.array else directives.array
    name = job.name or directives.name or place.job_id
    if job.workdir or not directives.workdir:
        workdir = place.absolute(job.workdir or place.default_workdir)
    elif directives.workdir.startswith(("/", "~")):
        workdir = place.absolute(directives.workdir)
    else:
        # Relative to where `sbatch` would have been run, which here is the default directory.
        workdir = posixpath.normpath(
            posixpath.join(place.absolute(place.default_workdir), directives.workdir)
        )

    def resolve(template: str) -> str:
        template = "".join(
            _literal(text)
            + ("" if field is None else _literal(name) if field == "name" else _field(field, spec))
            for text, field, spec, _ in Formatter().parse(template)
        )
        if template.startswith("~/"):
            return _literal(place.absolute("~")) + template[1:]
        return posixpath.join(_literal(workdir), template)

    stem = f"{place.job_id}.{{index}}" if array else place.job_id
    stdout = _requested(job.stdout, array) or directives.stdout or f"{stem}.out"
    stderr = (
        _requested(job.stderr, array) or (stdout if directives.join else directives.stderr) or f"{stem}.err"
    )
    stdin = _requested(job.stdin, array, shared=True) or directives.stdin or "/dev/null"
    held = next((choice for choice in (hold, job.hold) if choice is not None), directives.hold)
    order = Order(
        job=job,
        directives=directives,
        tag=place.tag,
        name=name,
        workdir=workdir,
        log_dir=place.folder,
        hold=held,
        array=array,
    )
    paths = Paths(workdir, resolve(stdout), resolve(stderr))
    return Plan(
        order=order,
        submission=executor.submission(order),
        job_id=place.job_id,
        paths=paths,
        stdin=resolve(stdin),
    )


def trial(executor: Executor, job: Job) -> Plan:
    """Plan a job for no place in particular, to learn whether and how the scheduler could take it."""
    tag = "t-".ljust(TAG_LENGTH, "0")
    place = Place(
        job_id="job",
        tag=tag,
        folder="/tmp",
        default_workdir="/",
        absolute=lambda path: posixpath.join("/", path),
    )
    return plan(executor, job, place)


def vet(executor: Executor, job: Job) -> Sequence[int] | None:
    """Raise a Refusal if the scheduler could not take the job. Returns the indexes, if it is an array."""
    array = trial(executor, job).order.array
    return array.values if array else None


def _literal(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _field(name: str, spec: str | None) -> str:
    return f"{{{name}:{spec}}}" if spec else f"{{{name}}}"


def _requested(path: str | None, array: Indexes | None, shared: bool = False) -> str | None:
    """A request's path is plain text, but for `{index}` in an array. No two tasks write one file."""
    if path is None or array is None or path == "/dev/null":
        return path and _literal(path)
    if "{index}" in path:
        return "{index}".join(map(_literal, path.split("{index}")))
    return _literal(path) + ("" if shared else ".{index}")


def _shell_word(template: str, shell: JobShell) -> str:
    values = {
        "id": shell.own_id,
        "array_id": "$hb_id",
        "index": "${hb_index:-0}",
        "node": "$(uname -n | cut -d. -f1)",
        "user": "$(id -un)",
    }
    word = ""
    for text, field, spec, _ in Formatter().parse(template):
        word += quote(text) if text else ""
        if field is not None:
            value = f'"{values[field]}"'
            word += f'"$(printf %0{int(spec)}d {value})"' if spec else value
    return word


def _index(numbering: Numbering, shell: JobShell) -> str:
    if numbering.plain:
        return str(numbering.offset)
    return f"$(({numbering.offset} + {numbering.scale} * {shell.index}))"


def _into_directories(plan: Plan) -> list[str]:
    """Only the node can tell whether a path names a directory."""
    name = quote(plan.order.name.replace("/", "_").replace("\n", "_"))
    letters = {"stdout": "o", "stderr": "o" if plan.order.directives.join else "e"}
    return [
        f'if [ -d "$hb_{stream}" ] || [ -z "${{hb_{stream}##*/}}" ]; then '
        f'hb_{stream}=${{hb_{stream}%/}}/{name}".{letter}$hb_id${{hb_index:+.$hb_index}}"; fi'
        for stream, letter in letters.items()
    ]


def launch_file(plan: Plan, shell: JobShell, dropped: Sequence[int] = ()) -> str:
    """What the wrapper reads. The job's variables are set here alone, so no command line shows them."""
    job, order = plan.order.job, plan.order
    shebang = _SHEBANG.match(job.script)
    interpreter, option = (shebang[1], shebang[2].strip()) if shebang else ("bash", "")
    variables = {
        "id": f'"{shell.native_id}"',
        "index": _index(plan.submission.numbering, shell) if order.array else "",
        "dropped": quote("".join(f" {index} " for index in dropped)),
        "size": len(job.script.encode()),
        "interpreter": quote(interpreter),
        "workdir": quote(plan.paths.workdir),
        "stdin": _shell_word(plan.stdin, shell),
        "stdout": _shell_word(plan.paths.stdout, shell),
        "stderr": _shell_word(plan.paths.stderr, shell),
        "append": "1" * order.directives.append,
        "reserved": quote(" ".join(map(str, shell.reserved_exits))),
        "by_file": "1" * shell.signals_by_file,
    }
    env = {
        shell.submit_dir_variable: plan.paths.workdir,
        **order.directives.env,
        **job.env,
        "HPC_JOB_ID": plan.job_id,
        "HPC_JOB_NAME": order.name,
    }
    command = [
        '$hb_env "$hb_interpreter"',
        option and quote(option),
        '"$hb_dir/script.$hb_try"',
        *map(quote, job.args),
    ]
    return "\n".join(
        [
            *(f"hb_{name}={value}" for name, value in variables.items()),
            *(_into_directories(plan) if order.directives.into_directories else ()),
            "hb_exec() {",
            *([f'if [ -e "$hb_dir/updated" ]; then\n{shell.after_update}fi'] if shell.after_update else ()),
            f"set -- {' '.join(command)}",
            'export HPC_ARRAY_INDEX="$hb_index"' if order.array else "unset HPC_ARRAY_INDEX",
            *(f"export {quote(f'{name}={value}')}" for name, value in env.items()),
            'exec "$@"',
            "}",
            "hb_whole=1\n",
        ]
    )


def batch_script(plan: Plan, wrapper: str, number: int) -> str:
    """What the scheduler is given. With none of the user's script, only the header can be a directive."""
    return "\n".join(
        [
            "#!/bin/sh",
            *plan.submission.header,
            f"[ -r {quote(wrapper)} ] || exit 97",
            f"exec /bin/sh {quote(wrapper)} {quote(plan.order.log_dir)} {number}",
        ]
    )
