import time
from importlib.metadata import EntryPoint

import pytest
import structlog

from broker.executors import registry
from tests.model import pools, worker


@pytest.fixture
def log(monkeypatch):
    """Puts the fakes in place, and collects the broker's log."""
    entry = EntryPoint("model", "tests.model.scheduler:PLUGIN", registry.GROUP)
    monkeypatch.setitem(registry.installed(), "model", entry)
    monkeypatch.setattr("broker.services.site.context.ShellPool", worker.ShellPool)
    monkeypatch.setattr("broker.spool.pools.exchange", pools.exchange)
    monkeypatch.setattr("broker.spool.pools.runner_script", pools.runner_script)
    # Nearly every round finds nothing new, and 25 of them a second would take most of the tests' time.
    monkeypatch.setattr("broker.services.site.pools.feeder._SHORTEST_INTERVAL", 0.5)
    with structlog.testing.capture_logs([lambda _, __, entry: entry | {"at": time.monotonic()}]) as entries:
        yield entries
