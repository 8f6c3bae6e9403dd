"""Pulling a container image once for a whole site.

It is pulled on the login node before the job is submitted, because compute nodes often cannot reach a
registry, and because no allocation should sit idle during a pull.
"""

import asyncio
import re
import secrets
import time
from collections import defaultdict
from shlex import join, quote

from broker.config import ContainerRuntime
from broker.executors import containers
from broker.jobs.model import JobRecord
from broker.messages.software import Container
from broker.services.site.context import Context
from broker.spool.steps import FIND_MODULE
from broker.staging.files import Fault

# For this many seconds, jobs share one answer about an image. So a burst makes one pull, even if it fails.
_ANSWER_LIFETIME = 10
_TRANSIENT = re.compile(
    r"time[d ]*out|connection (?:refused|reset)|temporar|too ?many ?requests|unexpected EOF|"
    r"service unavailable|bad gateway",
    re.IGNORECASE,
)


class Images:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._answers: dict[str, tuple[float, str | None]] = {}  # Each has a time, and why the pull failed.
        self._pulling = asyncio.Lock()  # A pull takes a shell for long, and is heavy work for a login node.

    async def provide(self, job: JobRecord, container: Container) -> None:
        """Return once the site has the image. Raises a Fault, a Refusal or an SshError."""
        runtime = containers.runtime_for(self._context.settings, container)
        folder = self._context.spool.location(job).images
        file = f"{folder}/{containers.pulled_name(runtime, container.image)}"
        async with self._locks[file]:
            if file not in self._answers or time.monotonic() > self._answers[file][0] + _ANSWER_LIFETIME:
                failure = None
                if not (await self._context.spool.call([f"[ ! -s {quote(file)} ] || say present"])).of(
                    "present"
                ):
                    failure = await self._pull(runtime, container.image, folder, file)
                self._answers[file] = time.monotonic(), failure
        if failure := self._answers[file][1]:
            transient = bool(_TRANSIENT.search(failure))
            raise Fault(f"cannot pull {container.image}: {failure}", transient=transient)

    async def _pull(self, runtime: ContainerRuntime, image: str, folder: str, file: str) -> str | None:
        """Returns why it failed. The image gets its name only when it is whole."""
        context, limit = self._context, self._context.config.transfer_patience
        unfinished = f"{folder}/.unfinished-{secrets.token_hex(8)}"
        pull = [
            *(join(["module", "load", name]) for name in context.settings.module_names(runtime.modules)),
            *map(join, containers.pull_commands(runtime, image, f"{unfinished}/image")),
            join(["chmod", "a-w", f"{unfinished}/image"]),
            join(["mv", "-f", f"{unfinished}/image", file]),
        ]
        # A new bash has the login's `module` function, which the broker's own shell leaves unread.
        commands = "\n".join([*[FIND_MODULE] * bool(runtime.modules), " && ".join(pull)])
        minutes = int(limit // 60) + 2  # No pull that began so long ago can still be running.
        lines = [
            f"(umask 077 && mkdir -p -- {quote(unfinished)}) || exit",
            f"find {quote(folder)} -maxdepth 1 -name '.unfinished-*' -mmin +{minutes} -exec rm -rf {{}} +",
            f'"${{BASH:-/bin/sh}}" ${{BASH:+--norc}} -c {quote(commands)} >&2',
            f'status=$?; rm -rf -- {quote(unfinished)}; exit "$status"',
        ]
        script = "run " + quote("\n".join(lines))
        async with self._pulling, context.shells.shell() as shell:
            context.log.info("pulling an image", image=image)
            errors = (await shell.run(script, limit)).of("err")
        if not errors:
            return f"it did not finish within {limit:g} s"
        return (
            None if errors[0].fields == ["0"] else " ".join(errors[0].text.split())[-600:] or "no cause given"
        )
