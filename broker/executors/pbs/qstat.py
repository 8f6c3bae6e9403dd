"""Asking qstat about many jobs in one go, and knowing whether the answer is whole.

The format is `-f -w`: one line for each attribute, whatever it holds. The JSON is often invalid.
"""

import re
import shlex
from collections.abc import Iterable
from datetime import UTC, datetime

from msgspec import Struct

from broker.executors.interface import CommandResult, SchedulerError
from broker.executors.pbs_family.executor import complete

_KEPT = (
    "job_state|substate|queue|comment|depend|Hold_Types|Account_Name|Priority|Output_Path|Submit_arguments|"
    "Exit_status|run_count|exec_host|ctime|etime|stime|obittime|estimated.start_time|array_index|"
    "array_indices_remaining|array_indices_submitted|Resource_List[.][^ ]*|resources_used[.][^ ]*"
)
# Leaves out variables, and the queued tasks of an array, which its own record gives as ranges.
_FILTER = (
    "/^(Job Id: |status )/ { if (keep) print job; job = $0; keep = 1; task = /\\[[0-9]/ } "
    "task && /^    job_state = Q/ { keep = 0 } "
    f'keep && /^    ({_KEPT}) = / {{ job = job "\\n" $0 }} '
    'END { if (keep) print job; print "end" }'
)
# Without history `-x` prints nothing and exits 0, even for a running job.
_HISTORY = (
    "server=$(qstat -B -f) || exit; "
    "case $server in *'job_history_enable = True'*) x=-x;; *) x=;; esac; echo \"history $x\""
)
# An unknown job, a finished one, and one whose number has passed to another user.
_HARMLESS = r"Unknown Job Id|Job has finished|Unauthorized Request +\d"
_STATUS = re.compile(r"^status (\d+)$", re.MULTILINE)
_ATTRIBUTE = re.compile(r"^    (\S+) = (.*)$", re.MULTILINE)

LIVE = 'qselect -u "$me"'


class Listing(Struct):
    history: bool
    jobs: dict[str, dict[str, str]]  # The keys are ids. An array comes before its tasks.
    preamble: str  # An earlier command on the same line printed this.


def created_since(time: float) -> str:
    return f'TZ=UTC0 qselect $x -u "$me" -tc.ge.{datetime.fromtimestamp(max(time, 0), UTC):%Y%m%d%H%M}'


def command(ids: Iterable[str], selection: str | None = None, options: str = "-E -t") -> str:
    """Lists `ids`, and those that the command `selection` prints. -E makes them one request to the server."""
    stat = f'[ $# = 0 ] || TZ=UTC0 qstat $x {options} -f -w "$@"; printf "\\nstatus %s\\n" $?'
    return (
        f"({_HISTORY}; export x LC_ALL=C; found=$({selection or ':'}) || exit; "
        f"printf '%s\\n' \"$found\" {shlex.join(ids)} | sort -u | xargs sh -c {shlex.quote(stat)} sh | "
        f"awk {shlex.quote(_FILTER)})"
    )


def parse(output: CommandResult) -> Listing:
    complete(output.stderr, _HARMLESS)
    preamble, begun, text = f"\n{output.stdout}".partition("\nhistory ")
    whole = begun and text.endswith("\nend\n") and "xargs:" not in output.stderr
    if output.status or not whole or set(_STATUS.findall(text)) - {"0", "35", "153", "159"}:
        raise SchedulerError(output.stderr.strip()[-2000:] or "qstat's answer was cut short")
    records = (record.partition("\n") for record in text.split("\nJob Id: ")[1:])
    jobs = {name.strip(): dict(_ATTRIBUTE.findall(body)) for name, _, body in records}
    return Listing(text.startswith("-x"), jobs, preamble)
