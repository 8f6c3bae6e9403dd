"""Real workers, as processes, on real servers."""

from tests.support.events import EventLog
from tests.support.rig import GATE, Rig
from tests.support.servers import QUICK, Servers
from tests.support.waiting import until
from tests.support.worker import Worker

__all__ = ["GATE", "QUICK", "EventLog", "Rig", "Servers", "Worker", "until"]
