"""What a scheduler provides for listing its cluster, and for working out what a job needs from it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from itertools import pairwise

from msgspec import Struct

from broker.config import Cluster
from broker.executors.interface import CommandResult, RunCommand, SchedulerError
from broker.executors.launch_plan import LaunchPlan
from broker.jobs.caps import SubmitLimits
from broker.messages.inventory import When
from broker.placement.inventory import Inventory
from broker.placement.requirements import Requirements

_SECTION = re.compile(r"\n#hb# (\S+) (\d+)\n")


class DryRun(Struct, frozen=True):
    """What the scheduler's own check says. `now` means only that it has no objection."""

    when: When
    words: str


class InventoryReader(ABC):
    """Each site has its own reader, which may keep the settings that seldom change between listings."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster

    @abstractmethod
    async def listing(self, run: RunCommand, thorough: bool) -> Inventory:
        """List the cluster in at most three queries, or raise SchedulerError.

        With `thorough`, the settings that seldom change are read again.
        """

    @abstractmethod
    def requirements(self, plan: LaunchPlan, inventory: Inventory) -> Requirements:
        """What the job needs, with no I/O.

        The answer is cached, so it may depend only on the plan's command line and header, and the inventory.
        """

    def limits(self, plan: LaunchPlan, inventory: Inventory | None) -> SubmitLimits:
        """The caps that the job falls under, with no I/O. Any that is left out is learnt from refusals."""
        job = plan.spec.job
        return SubmitLimits(scope="/".join(name or "" for name in (job.queue, job.account, job.qos)))

    def shared_as(self, line: str) -> str | None:
        """Return a key under which the answer to this query of `listing` may be shared between sites.

        Logins that return the same key would get the same answer. With None, the answer is not shared.
        """
        return None

    async def dry_run(self, run: RunCommand, plan: LaunchPlan) -> DryRun | None:
        """Ask the scheduler to check the job. Returns None if it cannot, and may raise SchedulerError."""
        return None


class NoInventory(InventoryReader):
    """Stands in where a scheduler cannot be listed. No job is ruled out there, and none is expected soon."""

    async def listing(self, run: RunCommand, thorough: bool) -> Inventory:
        return Inventory(nodes=[], queues=[])

    def requirements(self, plan: LaunchPlan, inventory: Inventory) -> Requirements:
        return Requirements(unclear="this scheduler does not list its nodes")


async def ask(
    run: RunCommand, needed: Mapping[str, str], optional: Mapping[str, str] | None = None
) -> dict[str, str]:
    """Run several commands as one query. An optional one that fails is left out of the answer."""
    commands = {**needed, **(optional or {})}
    steps = [
        # Once the scheduler has failed to answer, each further command would only wait as long again.
        f"{{ {command}; }}{'' if name in needed else ' 2>/dev/null'}; s=$?; printf '\\n#hb# {name} %s\\n' $s"
        + ('; [ $s = 0 ] || exit "$s"' if name in needed else "")
        for name, command in commands.items()
    ]
    return sections(await run(f"(export LC_ALL=C; {'; '.join(steps)})"), list(commands))


def sections(output: CommandResult, names: list[str]) -> dict[str, str]:
    pieces = _SECTION.split(output.stdout)
    if output.status or pieces[1::3] != names:
        said = output.stderr.strip() or (output.status and len(pieces) > 3 and pieces[-4].strip())
        raise SchedulerError((said or "the listing was cut short")[-2000:])
    return {name: text for text, name, status in zip(*[iter(pieces)] * 3, strict=False) if status == "0"}


def option_values(plan: LaunchPlan, *options: str) -> list[str]:
    """The word after each of these options in the submit command, or an empty one if it is not there."""
    given = dict(pairwise(plan.submission.argv))
    return [given.get(option, "") for option in options]


def number(text: str | None) -> float | None:
    return float(text) if text and re.fullmatch(r"-?\d{1,20}(\.\d*)?", text, re.ASCII) else None


def count(text: str | None) -> int | None:
    return int(text) if text and text.isascii() and text.isdigit() and len(text) < 19 else None
