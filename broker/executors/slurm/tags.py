"""Where a job carries the broker's tag, and how it is read back.

The tag is in the name of Slurm's own log file, which is given as the job's output and as its input. squeue
shows both, and a site's filter that rewrites the output seldom touches the input. sacct keeps neither by
default, but it keeps the sbatch command line. The comment and the script's path are not used: the first
belongs to the user, and the second would pass to any job that submits itself again.

Jobs from release 0.1.0 have the tag at the start of the comment as well.
"""

import re

from broker.executors.interface import TAG_PATTERN

_TAG = rf"({TAG_PATTERN})"
_IN_COMMENT = re.compile(rf"{_TAG}(?: |\Z)")
_IN_LOG_NAME = re.compile(rf"slurm\.{_TAG}\.(?:job|all_tasks|[%jAa\d_]+)\.log")
_IN_COMMAND = re.compile(rf" --parsable --ignore-pbs (?:--comment={_TAG} |--input=.*?/slurm\.{_TAG}\.)")


def flags(folder: str, name: str) -> list[str]:
    """The first flags of every sbatch, ahead of any text from a user."""
    # A backslash turns patterns off, and then only backslashes need doubling.
    folder = folder.replace("\\", "\\\\") if "\\" in folder else folder.replace("%", "%%")
    files = [f"--{stream}={folder}/{name}" for stream in ("input", "output", "error")]
    # Tasks and attempts share the file.
    return ["--parsable", "--ignore-pbs", *files, "--open-mode=append"]


def log_name(tag: str, *, array: bool) -> str:
    """The name of Slurm's own log. It has no job id, so that the file can be made before the job is."""
    return f"slurm.{tag}.{'all_tasks' if array else 'job'}.log"


def in_queue(comment: str, log_path: str, input_path: str) -> tuple[str | None, bool]:
    """The tag of a row of squeue, and whether the name of its log shows it to be an array."""
    for path in (log_path, input_path):
        if match := _IN_LOG_NAME.fullmatch(path.rpartition("/")[2]):
            return match[1], "_" in match[0]
    match = _IN_COMMENT.match(comment)
    return (match[1] if match else None), False


def in_command(submit_line: str) -> str | None:
    match = _IN_COMMAND.search(submit_line)
    return (match[1] or match[2]) if match else None
