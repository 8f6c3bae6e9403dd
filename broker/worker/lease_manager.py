"""Holding this worker's share of the leases, and running the service of each while it is held."""

import asyncio
import secrets
import socket
import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence

import structlog

from broker import metrics
from broker.amqp.connection import FAULTS
from broker.database import leases, restores, serials, wakeups
from broker.database.engine import Database, DatabaseUnavailable
from broker.database.leases import Lease
from broker.jobs import restoring
from broker.worker import supervision

log = structlog.get_logger()

RENEWAL = 2
# A killed worker's sites are taken over this long after its last renewal, and at most one renewal later.
LIFETIME = 10
# When a service is stopped for new settings, or so that a new worker has its share, work in flight gets this
# many seconds to finish.
HANDOVER = 6
# If a service ended because this worker lost RabbitMQ, the worker does not take its lease again for this many
# seconds, so that a worker that still has RabbitMQ can.
_LEAVE_TO_OTHERS = 3
# How soon to try again for a lease whose row was locked.
_WHILE_LOCKED = 0.25

# A service runs under a lease, and returns soon after the event is set.
Service = Callable[[Lease, asyncio.Event], Awaitable[None]]


async def _retired(_lease: Lease, _stop: asyncio.Event) -> None:
    """Stands for a service that left the settings just as its lease was taken. Ending gives the lease up."""


class _LeasedService:
    def __init__(self, lease: Lease, service: Service) -> None:
        self.lease, self._stop = lease, asyncio.Event()
        self.lost_rabbitmq = False
        self.task = asyncio.create_task(self._serve(service))

    async def _serve(self, service: Service) -> None:
        try:
            await service(self.lease, self._stop)
        except Exception as error:
            outage = supervision.report(self.lease.name, error)
            self.lost_rabbitmq = any(isinstance(cause, FAULTS) for cause in supervision.causes(error))
            await supervision.pause(1 if outage else 5, self._stop)

    def stop(self, timeout: float) -> None:
        self._stop.set()
        asyncio.get_running_loop().call_later(timeout, self.task.cancel)


class LeaseManager:
    """Each group of services is shared out evenly among workers. `given_up` is told of a lost lease.

    `pinned` returns the leases that only this worker can serve. They stay with it, or come back to it.
    """

    def __init__(
        self,
        database: Database,
        written: serials.Written,
        groups: Sequence[Mapping[str, Service]],
        given_up: Callable[[str], None],
        pinned: Callable[[], Collection[str]] = tuple,
    ) -> None:
        self.name = f"{socket.gethostname()}-{secrets.token_hex(4)}"
        self.others = 0
        self._database, self._written, self._given_up = database.for_leases(), written, given_up
        self._pinned = pinned
        self._running: dict[str, _LeasedService] = {}
        self._wakeup = wakeups.Wakeup()
        self.replace(groups, ())
        self._held: set[str] = set()
        self._left_to_others: dict[str, float] = {}
        self._failed = True
        self._renewed = 0.0
        self._expiry: asyncio.TimerHandle | None = None

    def replace(self, groups: Sequence[Mapping[str, Service]], outdated: Collection[str]) -> None:
        """Run these services from now on. The `outdated` ones stop, and start again if still listed."""
        self._groups = [list(group) for group in groups]
        self._services = {name: service for group in groups for name, service in group.items()}
        for name in self._running.keys() & outdated:
            self._running[name].stop(HANDOVER)
        self._wakeup.notify()

    @property
    def reaches_database(self) -> bool:
        return not self._failed and time.monotonic() - self._renewed < 3 * RENEWAL

    async def run(self) -> None:
        # If no other worker is alive, every stored lease is a dead worker's and need not be waited for.
        if self._database.alone():
            await self._database.write(leases.retire, None)
        with self._database.wakeups.listen(wakeups.LEASES) as self._wakeup:
            try:
                while True:
                    rest: float = RENEWAL
                    try:
                        async with asyncio.timeout(LIFETIME):
                            rest = await self._round()
                    except (DatabaseUnavailable, TimeoutError) as error:
                        if not self._failed:
                            supervision.report("leases", error)
                        self._failed = True
                    await self._wakeup.wait(rest)
            finally:
                if self._expiry:
                    self._expiry.cancel()

    async def _round(self) -> float:
        """Renew the leases, start and stop services to match, and return the seconds to the next round."""
        began = time.monotonic()
        await self._look_for_restore()
        # A service that has ended gets a new epoch, which fences out any commit that it left under way.
        ended = [service for service in self._running.values() if service.task.done()]
        leaving = {service.lease.name for service in ended if service.lost_rabbitmq and self.others}
        unwanted = leaving | {name for name, until in self._left_to_others.items() if until > began}
        groups = [[name for name in group if name not in unwanted] for group in self._groups]
        holdings = await self._database.write(
            leases.renew, self.name, groups, LIFETIME, [service.lease for service in ended], self._pinned()
        )
        # The time counts from the commit, since only then can other workers see that the lease is free.
        self._left_to_others |= dict.fromkeys(leaving, time.monotonic() + _LEAVE_TO_OTHERS)
        self._failed, self._renewed, self.others = False, began, holdings.others
        if self._expiry:
            self._expiry.cancel()
        self._expiry = asyncio.get_running_loop().call_later(
            began + LIFETIME - time.monotonic(), self._expire
        )
        held = {lease.name: lease for lease in holdings.held}
        for name, service in list(self._running.items()):
            if held.get(name) != service.lease:
                if service.task.done():
                    del self._running[name]
                service.task.cancel()
        for name, lease in held.items():
            if name not in self._running:
                self._running[name] = _LeasedService(lease, self._services.get(name, _retired))
                self._running[name].task.add_done_callback(lambda _: self._wakeup.notify())
        for name in holdings.surplus:
            self._running[name].stop(HANDOVER)
        self._log_changes(held.keys())
        for name in holdings.superseded:
            self._given_up(name)
        return _WHILE_LOCKED if holdings.blocked else RENEWAL

    async def _look_for_restore(self) -> None:
        """Notice a restore, by checking that the database still has all that this worker has written.

        This must happen before a lease changes hands, because the next holder's writes would raise the serial
        again and hide the loss.
        """
        written = dict(self._written)
        try:
            await self._database.read(serials.check, written)
        except serials.WentBack:
            if cause := await self._database.write(restores.notice_unless_whole, written):
                metrics.RESTORES.inc()
                log.warning(restoring.NOTICED, cause=cause)
            self._written.update(dict.fromkeys(written, 0))

    def _log_changes(self, held: Collection[str]) -> None:
        for name in self._held.symmetric_difference(held):
            log.info("lease taken" if name in held else "lease given up", site=name)
            if name not in held and name not in self._pinned():
                self._given_up(name)
        self._held = set(held)
        metrics.LEASES.set(len(held))

    def _expire(self) -> None:
        """Stop all services, since another worker may hold the leases by now and the load would double."""
        if self._running:
            log.warning("the leases were not renewed in time, so their services start again")
        for service in self._running.values():
            service.task.cancel()

    async def hand_back(self, last: str, timeout: float) -> None:
        """Once `run` is cancelled: let the services finish their work in flight, `last` after the others."""
        others = [service for name, service in self._running.items() if name != last]
        for services, seconds in ((others, timeout), ([self._running.get(last)], timeout / 4)):
            for service in filter(None, services):
                service.stop(seconds)
            if tasks := [service.task for service in services if service]:
                await asyncio.wait(tasks, timeout=seconds + 0.1)
        try:
            async with asyncio.timeout(2):
                await self._database.write(leases.retire, self.name)
        except (DatabaseUnavailable, TimeoutError) as error:
            log.warning("the leases are left to run out", cause=str(error) or "the database was too slow")
