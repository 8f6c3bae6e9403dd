"""Where a job carries the broker's tag, and how it is read back.

squeue shows it in the comment, and also in the name of Slurm's own log file, because scripts do overwrite
their comment. sacct keeps neither by default, but it keeps the sbatch command line.
"""

import re

from broker.executors.interface import TAG_LENGTH

_TAG = rf"([a-z]-[a-z0-9-]{{{TAG_LENGTH - 2}}})"
_IN_COMMENT = re.compile(rf"{_TAG}(?: |\Z)")
_IN_LOG_NAME = re.compile(rf"slurm\.{_TAG}\.[%jAa\d_]+\.log")
_IN_COMMAND = re.compile(rf" --parsable --ignore-pbs --comment={_TAG} ")


def flags(tag: str, comment: str | None) -> list[str]:
    """The first flags of every sbatch, ahead of any text from a user."""
    return ["--parsable", "--ignore-pbs", f"--comment={tag} {comment}" if comment else f"--comment={tag}"]


def log_name(tag: str, *, array: bool) -> str:
    return f"slurm.{tag}.{'%A_%a' if array else '%j'}.log"


def is_array(log_path: str) -> bool:
    name = log_path.rpartition("/")[2]
    return "_" in name and _IN_LOG_NAME.fullmatch(name) is not None


def in_queue(comment: str, log_path: str) -> str | None:
    match = _IN_LOG_NAME.fullmatch(log_path.rpartition("/")[2]) or _IN_COMMENT.match(comment)
    return match[1] if match else None


def in_command(submit_line: str) -> str | None:
    match = _IN_COMMAND.search(submit_line)
    return match[1] if match else None
