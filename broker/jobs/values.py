"""Checking the value that a script wrote to $HPC_RESULT, and adding it to the script's outcome."""

import msgspec
from msgspec.structs import replace

from broker.jobs.model import Outcome
from broker.jobs.polls import Ending
from broker.messages.events import MAX_RESULT_BYTES
from broker.messages.states import Reason, State

# Parsers in some languages refuse JSON that is nested much deeper, and so would refuse the whole event.
MAX_DEPTH = 32
_WORDS_KEPT = 1000


def wanted(ending: Ending) -> bool:
    """Whether the spool may hold something to add. The exit record says so, unless that record is missing."""
    if ending.attempt is None or not ending.started:
        return False
    exit = ending.attempt.exit
    return exit.left_file or exit.from_report if exit else ending.outcome.state is State.COMPLETED


def apply(ending: Ending, value: bytes | None, failure: str | None) -> None:
    """Add what was read in the spool: the first bytes of $HPC_RESULT, or the message of a failed launch."""
    exit = ending.attempt and ending.attempt.exit
    if failure is not None:
        ending.outcome = _with_launch_failure(ending.outcome, failure)
    elif value is not None:
        ending.outcome = with_result(ending.outcome, value)
    elif exit and exit.left_file and not exit.launch_error:
        ending.outcome = replace(ending.outcome, result_error="$HPC_RESULT cannot be read on the login node")


def with_result(outcome: Outcome, data: bytes) -> Outcome:
    """A bad value is reported, but changes no state, because the script's work may be sound all the same."""
    if len(data) > MAX_RESULT_BYTES:
        return replace(outcome, result_error="$HPC_RESULT is over the limit of 64 KiB; use `outputs`")
    try:
        value = msgspec.json.decode(data.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        return replace(outcome, result_error=f"$HPC_RESULT is not JSON ({error}); it starts {data[:80]!r}")
    if _too_deep(value):
        return replace(outcome, result_error=f"$HPC_RESULT is nested over {MAX_DEPTH} levels deep")
    try:
        msgspec.msgpack.encode(value)
    except OverflowError:  # Replies in MessagePack could not carry it.
        return replace(outcome, result_error="$HPC_RESULT has an integer of over 64 bits; write it as text")
    return replace(outcome, result=msgspec.json.encode(value).decode())


def _with_launch_failure(outcome: Outcome, text: str) -> Outcome:
    """The text's first line names the step that failed, and the rest is the end of standard error."""
    step, _, words = text.partition("\n")
    if outcome.reason != Reason.LAUNCH_FAILURE or not step:
        return outcome
    words = words.replace("\0", "").strip()[-_WORDS_KEPT:]
    return replace(outcome, message=f"{step}: {words}" if words else step)


def _too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [
            inner
            for outer in level
            if isinstance(outer, dict | list)
            for inner in (outer.values() if isinstance(outer, dict) else outer)
        ]
        if not level:
            return False
    return any(isinstance(inner, dict | list) for inner in level)
