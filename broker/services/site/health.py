"""Finding out whether a site can be used and, if not, why, and storing and announcing that."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, get_args

import structlog
from msgspec.structs import replace

from broker.backoff import Backoff
from broker.config import Site
from broker.database import sites
from broker.database.sites import SiteStatus
from broker.database.wakeups import Wakeup
from broker.jobs import views
from broker.jobs.pacing import idle_interval
from broker.jobs.pools.scaling import Failures
from broker.messages.events import ClusterHealth
from broker.messages.inventory import PoolInfo
from broker.services.job_faults import RECENT_FAULTS
from broker.services.table import PersistentJobTable
from broker.spool.directory import Spool
from broker.ssh.login import SshError

# The parts that can fail. A fault in one also breaks those after it, so only the first is reported.
Source = Literal["ssh", "settings", "spool", "poll", "submit"]

# A spool that has been full must take this many files, or the site would flap as single files come and go.
_ROOM_TO_RECOVER = 32
_PROBE_INTERVAL = 10


class Health:
    def __init__(self, site: Site, table: PersistentJobTable, spool: Spool) -> None:
        self._site, self._table, self._spool = site, table, spool
        self._problems: dict[Source, str] = {}
        self._unheard: set[Source] = {"ssh", "poll"}  # The site is not `up` until each of these has reported.
        self._held_back: dict[str, str] = {}
        self._pools: dict[str, PoolInfo] = {}
        self._failing_pools: dict[str, Failures] | None = None  # None leaves what an earlier holder stored.
        self._warning: str | None = None
        self._changed, self._suspected = Wakeup(), asyncio.Event()
        self._reachable = asyncio.Event()
        self._changes: list[tuple[Source, bool]] = []
        self.quiet: Callable[[], float] = lambda: 0  # For how long nothing has happened to the site's jobs.
        self.down_since: float | None = None  # This is on the monotonic clock.
        self.recoveries: Counter[Source] = Counter()

    @property
    def cause(self) -> str | None:
        return self._problems.get(self._source) if self._source else None

    @property
    def _source(self) -> Source | None:
        return next((source for source in get_args(Source) if source in self._problems), None)

    def problem(self, source: Source) -> str | None:
        return self._problems.get(source)

    def tell(self, source: Source, problem: str | None) -> None:
        """Record that a part has this problem, or with None that it works."""
        had = source in self._problems
        if problem:
            self._problems[source] = problem
        else:
            self._problems.pop(source, None)
        if problem or had or source in self._unheard:
            self._unheard.discard(source)
            self.down_since = (self.down_since or time.monotonic()) if self._problems else None
            self._changed.notify()
        if had != bool(problem):
            self.recoveries[source] += had
            self._changes.append((source, had))
            self._table.changed.notify()
        if source == "ssh":
            (self._reachable.clear if problem else self._reachable.set)()

    def take_changes(self) -> list[tuple[Source, bool]]:
        """The sources that have failed or recovered since the last call, each with whether it recovered."""
        changes, self._changes = self._changes, []
        return changes

    async def until_reachable(self) -> None:
        await self._reachable.wait()

    def hold_back(self, reasons: dict[str, str]) -> None:
        """Say why each of these tenants' jobs wait, although the site is up."""
        if reasons != self._held_back:
            self._held_back = reasons
            self._changed.notify()

    def show_pools(self, pools: dict[str, PoolInfo], failing: dict[str, Failures]) -> None:
        if (pools, failing) != (self._pools, self._failing_pools):
            self._pools, self._failing_pools = pools, failing
            self._changed.notify()

    def warn(self, warning: str | None) -> None:
        """Say what is amiss, although it does not keep the site from working."""
        if warning != self._warning:
            self._warning = warning
            self._changed.notify()

    def suspect(self) -> None:
        """Have the site probed. One command that was cut off is not enough to call it down."""
        self._suspected.set()

    async def probe(self) -> None:
        """Try the login and the spool: at the start, on suspicion, while jobs use it, and until they work."""
        backoff = Backoff(0.5, 4)
        while True:
            try:
                spool_problem = await self._spool.probe(_ROOM_TO_RECOVER if self.problem("spool") else 1)
            except SshError as error:
                self.tell("ssh", str(error))
            else:
                self.tell("spool", spool_problem)
                self.tell("ssh", None)
            if self.problem("ssh") or self.problem("spool"):
                # While a login is needed a probe reaches no server, and the operator wants to see the effect.
                await asyncio.sleep(0.5 if self._spool.shells.needs_login else backoff.next())
                continue
            backoff.reset()
            lost = asyncio.create_task(self._spool.shells.lost())
            lost.add_done_callback(lambda task: None if task.cancelled() else self.suspect())
            try:
                await self._until_probe_is_due()
            finally:
                lost.cancel()

    async def _until_probe_is_due(self) -> None:
        while True:
            longest = self._site.settings.poll_interval
            with suppress(TimeoutError):
                async with asyncio.timeout(
                    idle_interval(self.quiet(), min(_PROBE_INTERVAL, longest), longest)
                ):
                    await self._suspected.wait()
            if self._suspected.is_set() or self._spool.in_use():
                self._suspected.clear()
                return

    async def watch_job_faults(self) -> None:
        """Have the warning about an internal error shown, and in time taken away."""
        with RECENT_FAULTS.wakeups.listen(self._site.name) as wakeup:
            while True:
                await wakeup.wait(RECENT_FAULTS.seconds_left(self._site.name) or None)
                self._changed.notify()

    async def report(self) -> None:
        database, lease = self._table.database, self._table.lease
        stored = (await database.read(sites.statuses)).get(lease.name, SiteStatus())
        while True:
            await self._changed.wait(None)
            status, event = self._status(stored), None
            if (status.health, status.source) != (stored.health, stored.source):
                status = replace(status, since=time.time())
                event = self._event(status)
            elif bool(status.warning) != bool(stored.warning):
                event = self._event(status)
            if status != stored:
                await database.write(sites.report, lease, status, event)
                stored = status

    def _status(self, stored: SiteStatus) -> SiteStatus:
        status = replace(stored, held_back=self._held_back, pools=self._pools)
        if self._failing_pools is not None:
            status = replace(status, failing_pools=self._failing_pools)
        if self._unheard and not self._problems:
            return status
        warning = "; ".join(filter(None, (self._warning, RECENT_FAULTS.warning(self._site.name)))) or None
        status = replace(status, cause=self.cause, source=self._source, warning=warning)
        if self._source == "ssh" and self._spool.shells.needs_login:
            return replace(status, health="login_needed")
        return replace(status, health="down" if self._problems else "up")

    def _event(self, status: SiteStatus) -> ClusterHealth:
        site = self._site
        log = structlog.get_logger(cluster=site.cluster, site=site.name)
        (log.warning if status.cause else log.info)(
            f"site {status.health}", cause=status.cause, warning=status.warning
        )
        return ClusterHealth(
            cluster=site.cluster,
            site=site.name,
            time=views.moment(time.time()),
            health=status.health,
            cause=status.cause,
            warning=status.warning,
        )
