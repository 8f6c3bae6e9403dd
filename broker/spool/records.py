"""Reading what is left in the spool: the wrapper's records, and the results of submissions."""

import re

from broker.executors.interface import CommandResult, Executor
from broker.jobs.evidence import Deferred, Exit, Rejected, SubmitResult, Unclear, WrapperRecord

_RECORD = re.compile(r"(\w+),([^,]+),(\d*),(\d{1,6}),(\d+)(?:,(\d+),(\w+),([01])(,result)?)?", re.ASCII)
LAUNCH_ERRORS = {
    "script": "the script in the spool is incomplete; is the file system full?",
    "run": "the compute node cannot record the start in the spool, or the job has started before",
    "workdir": "the compute node cannot enter the working directory",
    "stdin": "the compute node cannot read the file for standard input",
    "stdout": "the compute node cannot write the file for standard output",
    "stderr": "the compute node cannot write the file for standard error",
    "interpreter": "the compute node does not have the interpreter that the script's first line names",
    "software": "a prologue, a module or the container failed",
}
WORKDIR_HANGS = "its working directory hung the batch that it was in; is that file system down?"
_NO_ROOM = re.compile("No space left|quota exceeded|Stale file handle|Input/output error", re.IGNORECASE)


def wrapper_record(name: str) -> WrapperRecord | None:
    match = _RECORD.fullmatch(name)
    if not match:
        return None
    uid, native_id, index, start, time, code, how, stopped, has_result = match.groups()
    left_file = bool(has_result) or how == "software"
    exit = code and Exit(
        int(code), int(time), how == "killed", stopped == "1", LAUNCH_ERRORS.get(how), left_file
    )
    return WrapperRecord(uid, native_id, int(index) if index else None, int(start), int(time), exit or None)


def submit_result(executor: Executor, uid: str, text: str) -> SubmitResult:
    stdout, begun, rest = text.rpartition(f"\n{uid} status ")
    status, _, rest = rest.partition("\n")
    stderr = rest.removesuffix(f"\n{uid} end\n")
    if not begun or stderr == rest:
        return Unclear("the submit command has not finished, or was cut off")
    if status == "hung":
        return Deferred(WORKDIR_HANGS)
    if status == "workdir":
        message = f"cannot make the working directory: {stderr}"
        return Deferred(message) if _NO_ROOM.search(stderr) else Rejected(message)
    output = CommandResult(int(status), stdout, stderr)
    if output.status == 127 and not stdout and "not found" in stderr:
        return Deferred(f"{output.words}; does the cluster need a `setup` line?", down=True)
    return executor.submit_result(output)
