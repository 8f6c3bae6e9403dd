"""Cutting a job's output into pieces."""

import base64
import codecs

from msgspec import Struct

from broker.jobs.model import Attempt, JobRecord, Progress
from broker.messages.replies import Log
from broker.messages.states import Code, Reason, Refusal


class Span(Struct, frozen=True):
    """Bytes of a file, where they start, and the file's size when they were read."""

    offset: int
    data: bytes
    size: int


def nothing(offset: int, *, end: bool) -> Log:
    return Log(text="", offset=offset, next_offset=offset, size=0, end=end)


def attempt_for(run: Progress, number: int | None) -> Attempt | None:
    """The attempt with that number, or else the latest that has begun. Raises a Refusal."""
    if number is None:
        return next((one for one in reversed(run.attempts) if one.start), None)
    if number > run.attempt:
        raise Refusal(Code.NOT_FOUND, f"there is no attempt {number}; the latest is {run.attempt}")
    # The starts that a scheduler's requeues caused share their attempt's files.
    return next((one for one in run.attempts if one.number <= number < one.number + one.start), None)


def has_ended(run: Progress, attempt: Attempt | None, number: int | None) -> bool:
    """Whether no more output is to come, from the attempt that was asked for or else from any."""
    if run.outcome is not None or number is None:
        return run.outcome is not None
    return attempt.outcome is not None if attempt else number < run.attempt


def piece(span: Span, *, ended: bool) -> Log:
    """`ended` must have been true before the span was read, or the job's last output could be missed."""
    end = ended and span.offset + len(span.data) >= span.size
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    text = decoder.decode(span.data, final=end)
    data = span.data[: len(span.data) - len(decoder.getstate()[0])]
    return Log(
        text=text,
        base64=None if text.encode() == data else base64.b64encode(data).decode(),
        offset=span.offset,
        next_offset=span.offset + len(data),
        size=span.size,
        end=end,
    )


def start_of_last(lines: int, data: bytes) -> int | None:
    """Where the last so many lines begin, as `tail` counts. None if they may begin before `data`."""
    before, *last = data.removesuffix(b"\n").rsplit(b"\n", lines)
    return len(before) + 1 if len(last) == lines else None


def without_file(job: JobRecord, run: Progress, offset: int, now: float, grace_period: float) -> Log:
    """The answer for a run that has started, when its file is not to be seen. Raises a Refusal."""
    if run.outcome and run.outcome.reason == Reason.LAUNCH_FAILURE:
        return nothing(offset, end=True)
    if run.outcome is None or now < run.time + grace_period:  # A shared file system may be late.
        return nothing(offset, end=False)
    raise Refusal(Code.NOT_FOUND, f"that output of job {job.job_id} is no longer on {job.cluster}")
