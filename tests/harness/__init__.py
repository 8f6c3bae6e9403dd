"""Real workers, as processes, on real servers."""

from tests.harness.events import EventLog
from tests.harness.rig import GATE, Rig
from tests.harness.servers import QUICK, Servers
from tests.harness.waiting import until
from tests.harness.worker import Worker

__all__ = ["GATE", "QUICK", "EventLog", "Rig", "Servers", "Worker", "until"]
