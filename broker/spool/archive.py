"""Listing a tenant's default working directories, and moving old ones into folders by date."""

import math
import re
import time
from collections.abc import Mapping
from shlex import join

from more_itertools import map_reduce

from broker.spool.directory import Spool
from broker.ssh.shell import remote_code

# No job's id starts with a dot, so the archive itself is neither listed nor in the way of a job.
_NAME = re.compile(r"^[A-Za-z0-9][\w-]*$", re.MULTILINE | re.ASCII)
_DESTINATION = ".archive/%Y/%m-%d"


async def names(spool: Spool, folder: str) -> list[str]:
    """The entries of the folder that could be jobs' ids. A folder that is missing has none."""
    answer = await spool.call([remote_code("spool/scripts/archive.sh"), join(["list_workdirs", folder])])
    return _NAME.findall(answer.of("workdirs")[0].text)


async def move(spool: Spool, folder: str, ended: Mapping[str, float], unchanged: float) -> str | None:
    """Archive those of these jobs' directories that have not changed for so many seconds.

    `ended` has the time of each job's end, by its id. Returns the first error, if there was one.
    """
    by_day = map_reduce(ended, lambda job_id: time.strftime(_DESTINATION, time.gmtime(ended[job_id])))
    minutes = str(math.ceil(unchanged / 60))
    lines = [join(["archive", folder, day, minutes, *job_ids]) for day, job_ids in by_day.items()]
    answer = await spool.call([remote_code("spool/scripts/archive.sh"), "fence", *lines])
    return next((frame.text.strip() for frame in answer.of("errors") if frame.text.strip()), None)
