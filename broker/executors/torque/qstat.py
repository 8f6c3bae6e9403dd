"""Reading `qstat -x`, which on Torque means XML.

Control characters and stray bytes go through unescaped, so one job can make an XML parser refuse the whole
document. Markup is escaped, however, which makes the tags safe to match as text.
"""

import re
from collections.abc import Iterator
from html import unescape

from broker.executors import unreadable
from broker.executors.interface import CommandResult, SchedulerError
from broker.executors.pbs_family.executor import complete

# -t prints each task of an array in place of the array.
MINE = 'qstat -f -x -t -u "$me"'

_LEAF = re.compile(r"<([\w.-]+)>([^<]*)</")
_GROUPS = ("Resource_List", "resources_used")
_UNKNOWN_JOB = 153


def records(output: CommandResult) -> Iterator[str]:
    complete(output.stderr, "Unknown Job Id")
    text = output.stdout
    if output.status not in (0, _UNKNOWN_JOB) or (output.status and "Unknown Job Id" not in output.stderr):
        raise SchedulerError(output.stderr.strip()[-2000:] or f"qstat exited with {output.status}")
    if text.strip() and not text.rstrip().endswith(("</Data>", "<Data/>")):
        raise SchedulerError("qstat's answer was cut short")
    head, *jobs = text.split("<Job>")
    if leaf := _LEAF.search(head.replace("<Data></", "")):
        unreadable.report("qstat", leaf[0])  # No more is quoted, since it may be a job's environment.
        raise SchedulerError("qstat lists jobs in a form that cannot be read")
    return iter(jobs)


def attributes(record: str) -> dict[str, str]:
    """Named as in qstat's plain format."""
    found: dict[str, str] = {}
    for group in _GROUPS:
        before, _, rest = record.partition(f"<{group}>")
        inside, _, after = rest.partition(f"</{group}>")
        found |= {f"{group}.{name}": value for name, value in _LEAF.findall(inside)}
        record = before + after
    # The first of a name wins: later ones are parts of other groups.
    found |= reversed(_LEAF.findall(record))
    found.pop("Variable_List", None)
    return {name: unescape(value) if "&" in value else value for name, value in found.items()}
