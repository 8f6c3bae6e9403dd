"""Writing out how a job is to start: the batch script for the scheduler, and the wrapper's launch file."""

import re
from collections.abc import Callable, Mapping, Sequence
from shlex import quote
from string import Formatter

from broker.executors.interface import JobShell, SubmitCommand
from broker.executors.launch_plan import LaunchPlan
from broker.jobs.model import Numbering
from broker.spool import steps

# As the kernel reads it: a program, and at most one argument.
_SHEBANG = re.compile(r"#![ \t]*(\S+)[ \t]*([^\n]*)")
# bash refuses to set these, or keeps its own value. Names that start with hb_ are the launch file's own.
_RESERVED = re.compile(r"E?UID|PPID|GROUPS|RANDOM|SECONDS|LINENO|SHELLOPTS|BASH(?:OPTS|PID|_VERSINFO)|hb_.*")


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
            word += f'"$(printf %{int(spec)}s {value} | tr " " 0)"' if spec else value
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


def _exports(env: Mapping[str, str], word: Callable[[str], str] = quote) -> list[str]:
    """The commands that set the variables. A reserved name is set through `env` when the script starts."""
    lines, assignments = [], []
    for name, value in env.items():
        if _RESERVED.fullmatch(name):
            # env itself reads the value from a variable of another name, so it shows in no command line.
            lines.append(f'hb_unset="$hb_unset -u hb_{name}" hb_set="$hb_set"\' {name}=${{hb_{name}}}\'')
            name = f"hb_{name}"
        assignments.append(f"{name}={word(value)}")
    return [*lines, f"export {' '.join(assignments)}"] if assignments else []


def _on_one_line(text: str) -> str:
    return '"$hb_newline"'.join(map(quote, text.split("\n")))


def _item_lines(plan: LaunchPlan) -> list[str]:
    """Each task's item is a comment at the top of the file, so that a task parses none but its own."""
    array = plan.spec.job.array
    if not (array and array.items and plan.spec.array):
        return []
    items, lines = array.items_by_index(), []
    for index in plan.spec.array.values:
        arguments = " ".join(map(_on_one_line, items[index].args))
        commands = [
            f'hb_with_item() {{ hb_run "$@" {arguments}; }}',
            *_exports(items[index].env, _on_one_line),
        ]
        lines.append(f"#{index} {'; '.join(commands)}")
    return lines


_READ_ITEM = """hb_newline='
'
hb_item=$(LC_ALL=C command -p sed -n "/^#$hb_index /{s///p;q;};/^#/!q" "$hb_dir/launch.$hb_try")"""
_NO_INTERPRETER = "the interpreter that the script's first line names was not found"


def _own_variables(plan: LaunchPlan) -> list[str]:
    words = {
        "HPC_JOB_ID": quote(plan.job_id),
        "HPC_JOB_NAME": quote(plan.spec.name),
        # Each requeue by the scheduler is one more start, and counts as an attempt too.
        "HPC_ATTEMPT": f'"$(({plan.attempt - 1} + ${{hb_start:-1}}))"',
        "HPC_RESULT": '"$hb_result"',
        **plan.variables,
    }
    return [
        "export " + " ".join(f"{name}={word}" for name, word in words.items()),
        'export HPC_ARRAY_INDEX="$hb_index"' if plan.spec.array else "unset HPC_ARRAY_INDEX",
    ]


def _environment(plan: LaunchPlan, env: Mapping[str, str], has_items: bool) -> list[str]:
    """The body of `hb_environment`. The item is read first, because the job may have a PATH of its own."""
    lines = ["hb_unset= hb_set="]
    if has_items:
        lines += [steps.step("the task's item could not be read"), _READ_ITEM, '[ -n "$hb_item" ] || exit 97']
    return [*lines, *_exports(env), *['eval "$hb_item"'] * has_items, *_own_variables(plan)]


def _script(plan: LaunchPlan, has_items: bool) -> list[str]:
    """The body of `hb_script`, which becomes the job's script."""
    lines = []
    if steps.needed(plan):
        lines += [steps.step(_NO_INTERPRETER), '[ -x "$(command -v "$hb_program")" ] || exit 97']
    if steps.needed(plan) or has_items:
        lines.append(': >|"$hb_failure"')
    return [*lines, " ".join(["hb_with_item" if has_items else "hb_run", *map(quote, plan.spec.job.args)])]


# Each word is quoted by itself, because the job may have set IFS by now.
_WITH_RESERVED = '${hb_set:+"/usr/bin/env"} ${hb_set:+"-S"} ${hb_set:+"$hb_unset$hb_set"}'
_COMMAND = (
    '${hb_env:+"${hb_env% *}"} ${hb_env:+"${hb_env#* }"} '
    '"$hb_program" ${hb_option:+"$hb_option"} "$hb_dir/script.$hb_try"'
)


def _function(name: str, body: Sequence[str]) -> list[str]:
    return [f"{name}() {{", *body, "}"]


def _script_functions(plan: LaunchPlan, env: Mapping[str, str], has_items: bool) -> list[str]:
    return [
        *_function("hb_environment", _environment(plan, env, has_items)),
        *_function("hb_run", [f'exec {_WITH_RESERVED} {_COMMAND} "$@"']),
        *_function("hb_script", _script(plan, has_items)),
    ]


def batch_name(plan: LaunchPlan, shell: JobShell, number: int) -> str:
    """Return the batch script's file name.

    A script that may ask the scheduler for its own path, to submit itself again, gets a `kept` file that
    outlasts the job. Any other is removed with the job.
    """
    asks = shell.path_commands and re.search(
        rf"\b(?:{'|'.join(shell.path_commands)})\b", plan.spec.job.script
    )
    return f"{'kept' if asks else 'script'}.{number}.sh"


def launch_file(plan: LaunchPlan, shell: JobShell, number: int, dropped: Sequence[int] = ()) -> str:
    """What the wrapper reads. The job's variables are set here alone, so no command line shows them.

    Whatever runs a job sets $hb_dir and $hb_try, and reads this file. It then sets $hb_result and $hb_failure
    to two paths in $hb_dir that are new for this start, enters $hb_workdir, and calls `hb_exec` in a subshell
    with the job's streams. Afterwards, text in $hb_failure means that the script never began.
    """
    job, spec = plan.spec.job, plan.spec
    shebang = _SHEBANG.match(job.script)
    interpreter, option = (shebang[1], shebang[2].strip()) if shebang else ("bash", "")
    variables = {
        "id": f'"{shell.native_id}"',
        "index": _index(plan.submission.numbering, shell) if spec.array else "",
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
        "append": "1" * plan.appends,
        "umask": "",
        "reserved": quote(" ".join(map(str, shell.reserved_exits))),
        "by_file": "1" * shell.signals_by_file,
    }
    site_env = {shell.submit_dir_variable: plan.paths.workdir, **plan.site_env}
    env, items = {**spec.directives.env, **job.env}, _item_lines(plan)
    choice, functions, start = [], [], ["hb_program=$hb_interpreter"]
    if steps.needed(plan):
        # The site's variables are set before the prologue, and again over those of an image.
        inherited = (
            site_env if plan.container else {k: v for k, v in site_env.items() if _RESERVED.fullmatch(k)}
        )
        functions = [
            *_script_functions(plan, inherited | env, bool(items)),
            *_function("hb_prepare", steps.prepare(plan, [*_exports(site_env), *_own_variables(plan)])),
            '[ -z "${hb_again-}" ] || return 0',
        ]
        # The interpreter may come with a module or the image. The wrapper and the runner would refuse the job
        # if they could not find it beforehand, so they are given /bin/sh to look for.
        choice = ["hb_program=$hb_interpreter hb_interpreter=/bin/sh"]
        new_shell = "/bin/bash --norc" if spec.has_bash else "/bin/sh"
        start = [
            steps.step("the job's software was not prepared"),
            f"exec ${{hb_env-}} {new_shell} {steps.read_again('hb_prepare')}",
        ]
    elif items or any(map(_RESERVED.fullmatch, site_env | env)):
        functions = _script_functions(plan, site_env | env, bool(items))
        start += ["hb_environment", "hb_script"]
    else:
        # Most jobs need none of those functions, and a shell takes longer to read them than to run them.
        command = " ".join(["exec", _COMMAND, *map(quote, job.args)])
        start += [*_exports(site_env | env), *_own_variables(plan), command]
    updated = [f'if [ -e "$hb_dir/updated" ]; then\n{shell.after_update}fi'] if shell.after_update else []
    return "\n".join(
        [
            *items,
            *functions,
            " ".join(f"hb_{name}={value}" for name, value in variables.items()),
            *(_into_directories(plan) if spec.directives.into_directories else ()),
            *plan.submission.launch,
            *choice,
            *([] if plan.pool_share else _function("hb_is_warned", [shell.warns_of_stop])),
            *_function("hb_exec", [*updated, *start]),
            "hb_whole=1\n",
        ]
    )


def batch_script(
    plan: LaunchPlan, shell: JobShell, submission: SubmitCommand, wrapper: str, number: int
) -> str:
    """Return the script that the scheduler is given, which starts the wrapper.

    It has none of the user's script, so the scheduler finds no directive but those in the header. dash would
    drop the login's exported functions, and `bash -p` hands them on untouched.
    """
    has_bash = plan.spec.has_bash
    arguments = f"{quote(plan.spec.log_dir)} {number}"
    if has_bash and shell.obeys_first_line:
        # This saves starting bash again. A site's submit command may have added lines that set options.
        start = f"set +aeuC -o posix -- {arguments}; . {quote(wrapper)}"
    else:
        # This is valid in csh as well, since Grid Engine may read the script with any shell.
        start = f"exec {'/bin/bash --posix -p' if has_bash else '/bin/sh'} {quote(wrapper)} {arguments}"
    return "\n".join(
        [
            "#!/bin/bash -p" if has_bash else "#!/bin/sh",
            *submission.header,
            *submission.commands,
            f"test -r {quote(wrapper)} || exit 97",
            start,
        ]
    )
