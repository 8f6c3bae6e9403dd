"""Making a script start as it would if Grid Engine had started it, and not the wrapper."""

import re
from pathlib import PurePosixPath
from shlex import quote

from broker.executors.interface import SubmitSpec

_SHELLS = ("sh", "bash", "dash", "ksh", "zsh", "csh", "tcsh")
_SHEBANG = re.compile(r"#![ \t]*(?:\S*/env[ \t]+)?(\S+)")

# The shell that has read the profile would also have run the script, so its functions must be handed on.
_EXPORT_FUNCTIONS = (
    """for hb_name in $(compgen -A function -X '*[!A-Za-z0-9_]*'); do export -f "$hb_name"; done"""
)
# Whether `-S` or the first line chooses the interpreter is a setting of the queue.
_UNLESS_UNIX = 'grep -qx shell_start_mode=unix_behavior "$SGE_JOB_SPOOL_DIR/config" 2>/dev/null ||'


def _is_shell(path: str) -> bool:
    return PurePosixPath(path).name in _SHELLS


def _first_line(spec: SubmitSpec) -> str | None:
    match = _SHEBANG.match(spec.job.script)
    return match[1] if match else None


def batch_shell(spec: SubmitSpec) -> str:
    """The shell that reads the batch script, which decides whose profile the job reads."""
    if spec.directives.shell and not _is_shell(spec.directives.shell):
        # Like the program that was named, `env` reads no profile. It obeys the batch script's `#!` line.
        return "/usr/bin/env"
    for path in (spec.directives.shell, _first_line(spec)):
        if path and path.startswith("/") and _is_shell(path):
            return path
    return "/bin/bash" if spec.has_bash else "/bin/sh"


def commands(shell: str) -> list[str]:
    return [_EXPORT_FUNCTIONS] if PurePosixPath(shell).name == "bash" else []


def launch(spec: SubmitSpec, name: str) -> list[str]:
    """Return lines for the wrapper that choose the interpreter and correct Grid Engine's variables.

    Those variables would otherwise show the broker's tag and its spool, and not the job's name and paths.
    """
    lines = [
        f"export JOB_NAME={name} REQUEST={name} REQNAME={name}",
        'export SGE_CWD_PATH="$hb_workdir" JOB_SCRIPT="$hb_dir/script.$hb_try" SGE_STDIN_PATH="$hb_stdin"',
        'export SGE_STDOUT_PATH="$hb_stdout" SGE_STDERR_PATH="$hb_stderr"',
    ]
    if spec.array:
        # The tasks share the log, and nothing shows which task a line is about, so it is not copied.
        lines.append("hb_log=")
    shell, first = spec.directives.shell, _first_line(spec)
    choice = f"hb_interpreter={quote(shell or '')} hb_option="
    if shell:
        lines.append(f"export SHELL={quote(shell)}")
    if shell and not first:
        lines.append(choice)
    elif shell and first and (_is_shell(first) or not _is_shell(shell)):
        lines.append(f"{_UNLESS_UNIX} {choice}")
    return lines
