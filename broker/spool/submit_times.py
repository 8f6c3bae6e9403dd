"""When each allocation's submit command returned, which is when its result was written to the spool."""

import re
from collections.abc import Sequence
from shlex import join

from broker.jobs.model import Allocation
from broker.spool.directory import Spool

_LINE = re.compile(r"^(\d+\.\d+) (\w+)(?:/try\.\d+)?$", re.MULTILINE)


async def read(spool: Spool, allocations: Sequence[Allocation]) -> dict[str, float]:
    """The times by uid, on the login node's clock. A result that is not there is left out."""
    if not allocations:
        return {}
    names = join(f"{one.uid}/try.{one.submissions}" for one in allocations)
    # The file server stamps files by its own clock, so one that is touched now shows how far off that is.
    answer = await spool.call(
        [
            'say times; cd "$spool/jobs" || exit',
            "touch . && date '+%s.%N login' && stat -c '%.3Y server' .",
            f"printf '%s\\n' {names} | xargs stat -c '%.3Y %n'",
        ]
    )
    times = {name: float(time) for time, name in _LINE.findall(answer.of("times")[0].text)}
    login = times.pop("login", 0)
    ahead = times.pop("server", login) - login
    return {uid: time - ahead for uid, time in times.items()}
