"""Cancel, hold, release and signal, and which jobs Slurm refused."""

import re
import shlex
from collections.abc import Iterator, Sequence

from more_itertools import chunked

from broker.executors.interface import CommandResult, SchedulerError, Target
from broker.executors.slurm import indexes
from broker.ssh.shell import remote_code

_PER_COMMAND = 1000
# Without --verbose, scancel says nothing of jobs that are gone.
_COMMANDS = {"cancel": "scancel --verbose", "hold": "scontrol hold", "release": "scontrol release"}
_JOB = r"(?P<id>\d+)(?:_\[?(?P<tasks>[\d,:%-]+)\]?|\+\d+)?"
_ANSWERS = (
    re.compile(rf"scancel: error: Kill job error on job id {_JOB}: (?P<words>.+)"),
    re.compile(rf"{_JOB}: (?P<words>.+)"),
    re.compile(rf"(?P<words>.+) for job {_JOB}"),
)
_FINE = "No error"
_FINISHED = re.compile(r"already (?:finished|completing or completed)")
_GONE = re.compile(r"already completing or completed|Invalid job id")
_AWAY = re.compile(
    r"Unable to contact slurm controller|Socket timed out|Zero Bytes were|standby mode"
    r"|Communication \w+ failure|authentication (?:error|credential)|Connection (?:refused|reset|timed out)"
    r"|Unexpected (?:message|missing)|Rate limit exceeded|Connection (?:rejected|forced closed)"
)
# While an array has waiting tasks, Slurm signals the running task that was named, and yet tells scancel
# to try again. So that answer means success for a task. Any other job that gets it is not running.
_SEND = """\
job=$1
send() {
    said=$(without_retries scancel --verbose "$1" --signal="$2" "$job" 2>&1) && return
    case $said in *'transitional state'*) [ "$job" = "${job#*_}" ] || return 0 ;; esac
    printf '%s\\n' "$said" | tail -n 1 >&2
    return 1
}
"""
# Slurm treats KILL as a cancel, so VTALRM (26) is sent instead, and the wrapper turns it into KILL. A stopped
# wrapper cannot do that, so CONT follows.
_KILL = "send --batch 26 && { send --full CONT 2>/dev/null || :; }"


def command(action: str, targets: Sequence[Target]) -> str:
    chunks = chunked(targets, _PER_COMMAND)
    return "; ".join(f"{_COMMANDS[action]} {shlex.join(_names(chunk))}" for chunk in chunks)


def _names(targets: Sequence[Target]) -> Iterator[str]:
    tasks: dict[str, set[int]] = {}
    for target in targets:
        if target.index is None:
            yield target.native_id
        else:
            tasks.setdefault(target.native_id, set()).add(target.index)
    for native_id, chosen in tasks.items():
        yield name(native_id, sorted(chosen))


def name(native_id: str, tasks: Sequence[int] | None) -> str:
    if tasks is None:
        return native_id
    return (
        f"{native_id}_{tasks[0]}" if len(tasks) == 1 else f"{native_id}_[{indexes.spell(tasks, steps=False)}]"
    )


def refusals(output: CommandResult, targets: Sequence[Target]) -> dict[Target, str]:
    if _AWAY.search(output.stderr):
        raise SchedulerError(output.words)
    whole: dict[str, str] = {}
    by_task: dict[str, dict[int, str]] = {}
    for line in f"{output.stderr}\n{output.stdout}".splitlines():
        if match := next(filter(None, (pattern.fullmatch(line) for pattern in _ANSWERS)), None):
            if match["tasks"]:
                tasks = indexes.parse(match["tasks"]).values
                # If one task of a list is gone, scancel reports an error for the whole list, but still ends
                # the others.
                blanket = line.startswith("scancel") and len(tasks) > 1 and _GONE.search(match["words"])
                words = _FINE if blanket else match["words"]
                by_task.setdefault(match["id"], {}).update(dict.fromkeys(tasks, words))
            elif match["words"] != _FINE:
                whole[match["id"]] = match["words"]
    if output.status and not whole and not by_task:
        raise SchedulerError(output.words)

    refused = {}
    for target in targets:
        said = by_task.get(target.native_id, {})
        answer = _of_array(said) if target.index is None else said.get(target.index)
        if (words := answer or whole.get(target.native_id, _FINE)) != _FINE:
            refused[target] = words
    return refused


def _of_array(said: dict[int, str]) -> str | None:
    """An action on an array has worked if the only tasks that refused it had already finished."""
    answers = list(dict.fromkeys(said.values()))
    real = [words for words in answers if words != _FINE and not _FINISHED.search(words)]
    return next(iter(real), _FINE if _FINE in answers else next(iter(answers), None))


def signal_command(target: Target, signal: str) -> list[str]:
    # The wrapper passes on what it can catch. The rest must reach every process directly.
    scope = "--full" if signal in ("STOP", "CONT") else "--batch"
    send = _KILL if signal == "KILL" else shlex.join(["send", scope, signal])
    job = name(target.native_id, None if target.index is None else [target.index])
    return ["sh", "-c", remote_code("executors/slurm/retries.sh") + _SEND + send, "sh", job]
