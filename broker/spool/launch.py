"""Writing out how a job is to start: the batch script for the scheduler, and the wrapper's launch file."""

import re
from collections.abc import Mapping, Sequence
from shlex import quote
from string import Formatter

from broker.executors.interface import JobShell, SubmitCommand
from broker.executors.launch_plan import LaunchPlan
from broker.jobs.model import Numbering

# As the kernel reads it: a program, and at most one argument.
_SHEBANG = re.compile(r"#![ \t]*(\S+)[ \t]*([^\n]*)")
# bash refuses to set these, or keeps its own value.
_RESERVED = re.compile(r"E?UID|PPID|GROUPS|RANDOM|SECONDS|LINENO|SHELLOPTS|BASH(?:OPTS|PID|_VERSINFO)")


def _shell_word(template: str, shell: JobShell) -> str:
    values = {
        "id": shell.own_id,
        "array_id": "$hb_id",
        "full_id": shell.full_id,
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
    value = f"$(({numbering.offset} + {numbering.scale} * {shell.index}))"
    if numbering.listed:
        return f'$(set -- {" ".join(map(str, numbering.listed))}; shift {value}; echo "$1")'
    return value


def _into_directories(plan: LaunchPlan) -> list[str]:
    """Only the node can tell whether a path names a directory."""
    name = quote(plan.spec.name.replace("/", "_").replace("\n", "_"))
    letters = {"stdout": "o", "stderr": "o" if plan.spec.directives.join else "e"}
    return [
        f'if [ -d "$hb_{stream}" ] || [ -z "${{hb_{stream}##*/}}" ]; then '
        f'hb_{stream}=${{hb_{stream}%/}}/{name}".{letter}$hb_id${{hb_index:+.$hb_index}}"; fi'
        for stream, letter in letters.items()
    ]


def _exports(env: Mapping[str, str]) -> tuple[list[str], str]:
    """The lines that set the variables, and a command through which the script must then be started."""
    reserved = [name for name in env if _RESERVED.fullmatch(name)]
    lines = ["export " + quote(f"{'hb_' * (name in reserved)}{name}={value}") for name, value in env.items()]
    # env itself reads each value from a variable of another name, so it still shows in no command line.
    renames = [*(f"-u hb_{name}" for name in reserved), *(f"{name}=${{hb_{name}}}" for name in reserved)]
    return lines, f"/usr/bin/env -S {quote(' '.join(renames))}" if reserved else ""


def batch_name(plan: LaunchPlan, shell: JobShell, number: int) -> str:
    """A script that submits itself again needs its file for later legs. Any other is removed with the job."""
    asks = shell.path_commands and re.search(
        rf"\b(?:{'|'.join(shell.path_commands)})\b", plan.spec.job.script
    )
    return f"{'kept' if asks else 'script'}.{number}.sh"


def launch_file(plan: LaunchPlan, shell: JobShell, number: int, dropped: Sequence[int] = ()) -> str:
    """What the wrapper reads. The job's variables are set here alone, so no command line shows them."""
    job, order = plan.spec.job, plan.spec
    shebang = _SHEBANG.match(job.script)
    interpreter, option = (shebang[1], shebang[2].strip()) if shebang else ("bash", "")
    variables = {
        "id": f'"{shell.native_id}"',
        "index": _index(plan.submission.numbering, shell) if order.array else "",
        "dropped": quote("".join(f" {index} " for index in dropped)),
        "size": len(job.script.encode()),
        "batch": batch_name(plan, shell, number),
        "interpreter": quote(interpreter),
        "option": quote(option),
        "workdir": quote(plan.paths.workdir),
        "stdin": _shell_word(plan.stdin, shell),
        "stdout": _shell_word(plan.paths.stdout, shell),
        "stderr": _shell_word(plan.paths.stderr, shell),
        "log": plan.submission.log and f"$hb_dir/{plan.submission.log}",
        "log_id": "",
        "append": "1" * order.directives.append,
        "umask": "",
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
    exports, renaming = _exports(env)
    command = [
        f'{renaming} $hb_env "$hb_interpreter" ${{hb_option:+"$hb_option"}} "$hb_dir/script.$hb_try"',
        *map(quote, job.args),
    ]
    return "\n".join(
        [
            *(f"hb_{name}={value}" for name, value in variables.items()),
            *(_into_directories(plan) if order.directives.into_directories else ()),
            *plan.submission.launch,
            "hb_exec() {",
            *([f'if [ -e "$hb_dir/updated" ]; then\n{shell.after_update}fi'] if shell.after_update else ()),
            f"set -- {' '.join(command)}",
            'export HPC_ARRAY_INDEX="$hb_index"' if order.array else "unset HPC_ARRAY_INDEX",
            *exports,
            'exec "$@"',
            "}",
            "hb_whole=1\n",
        ]
    )


def batch_script(plan: LaunchPlan, submission: SubmitCommand, wrapper: str, number: int) -> str:
    """What the scheduler is given. With none of the user's script, only the header can be a directive.

    dash would drop the login's exported functions, and `bash -p` hands them on untouched. The last two lines
    are valid in csh as well, since Grid Engine may read the script with any shell.
    """
    has_bash = plan.spec.has_bash
    return "\n".join(
        [
            "#!/bin/bash -p" if has_bash else "#!/bin/sh",
            *submission.header,
            *submission.commands,
            f"test -r {quote(wrapper)} || exit 97",
            f"exec {'/bin/bash --posix -p' if has_bash else '/bin/sh'} {quote(wrapper)} "
            f"{quote(plan.spec.log_dir)} {number}",
        ]
    )
