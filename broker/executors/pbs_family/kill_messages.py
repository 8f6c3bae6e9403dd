"""What a node writes to a job's own log when it kills the job for passing a limit.

Where the server forgets jobs as they end, nothing else tells that from any other signal. The log holds none
of the script's output, and is copied to the spool before the job leaves the queue.
"""

import re
import shlex
from collections.abc import Sequence

from broker.executors.interface import AccountingQuery
from broker.jobs.evidence import SchedulerRow, SchedulerState
from broker.messages.states import Reason

_PREFIX = "=>> PBS: job killed: "
_KILL = re.compile(
    rf"/([\w-]+)(?:\.err)?\.log(?:[.-](\d{{1,10}}))?:{_PREFIX}((\w+) .*exceeded limit.*)$", re.MULTILINE
)
_REASONS = {
    **dict.fromkeys(("walltime", "cput", "pcput"), Reason.TIME_LIMIT),
    **dict.fromkeys(("mem", "vmem", "pvmem"), Reason.OUT_OF_MEMORY),
}


def command(queries: Sequence[AccountingQuery]) -> str:
    """The command that prints these messages. It always succeeds, since a missing log proves nothing."""
    folders = shlex.join(job.log_dir for job in queries if job.native_id)
    search = f"find \"$@\" -name '*.log*' -size +0 -exec grep -a '^{_PREFIX}' /dev/null {{}} +"
    listed = f"printf './%s\\n' {folders} | xargs sh -c {shlex.quote(search)} sh"
    return f'(cd "$spool" && {listed}) 2>/dev/null || :' if folders else ":"


def kills(text: str, queries: Sequence[AccountingQuery]) -> list[SchedulerRow]:
    ids = {job.tag: job.native_id for job in queries if job.native_id}
    return [
        SchedulerRow(
            native_id=ids[tag],
            tag=tag,
            state=SchedulerState.ENDED,
            indexes=(int(index),) if index else None,
            reason=_REASONS.get(limit, Reason.SIGNAL),
            message=f"job killed: {words[:200]}",
        )
        for tag, index, words, limit in _KILL.findall(text)
        if tag in ids
    ]
