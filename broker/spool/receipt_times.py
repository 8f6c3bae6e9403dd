"""When each job's submit command returned, which is when its receipt in the spool was last written."""

import re
from collections.abc import Sequence
from shlex import join

from broker.jobs.model import JobRecord
from broker.spool.directory import Spool

_LINE = re.compile(r"^(\d+\.\d+) (\w+)(?:/try\.\d+)?$", re.MULTILINE)


async def read(spool: Spool, jobs: Sequence[JobRecord]) -> dict[str, float]:
    """By uid, and by the login node's clock. A receipt that is not there is left out."""
    if not jobs:
        return {}
    names = join(f"{job.uid}/try.{job.tries}" for job in jobs)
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
