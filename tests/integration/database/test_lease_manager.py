"""The lease manager on a real database, with services that the test supplies."""

import asyncio
import time

from broker.database import leases
from broker.worker import lease_manager
from tests.support import until


async def test_a_lease_lost_with_rabbitmq_is_left_to_others_however_slow_the_database(database, monkeypatch):
    pause, slowness = 0.3, 0.4
    monkeypatch.setattr(lease_manager, "_LEAVE_TO_OTHERS", pause)
    monkeypatch.setattr(lease_manager, "RENEWAL", 0.05)
    renew, rounds = leases.renew, []

    def slow_renew(db, *arguments):
        began = time.monotonic()
        time.sleep(slowness)
        holdings = renew(db, *arguments)
        renew(db, "another worker", [], 60)
        rounds.append((began, time.monotonic(), bool(holdings.held)))
        return holdings

    async def service(_lease, stop):
        stop.set()  # This spares the test the manager's wait after a failure.
        raise ConnectionError("RabbitMQ is out of reach")

    def given_up_and_taken_again():
        given_up = [ended for _, ended, held in rounds if not held]
        return given_up and [began - given_up[0] for began, _, held in rounds if held and began > given_up[0]]

    monkeypatch.setattr(leases, "renew", slow_renew)
    manager = lease_manager.LeaseManager(database, {}, [{"relay": service}], lambda _: None)
    running = asyncio.create_task(manager.run())
    try:
        waited, *_ = await until(given_up_and_taken_again, "the lease to be taken again")
    finally:
        running.cancel()
        await asyncio.wait([running])
    assert waited >= pause
