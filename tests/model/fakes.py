"""Putting the model's stand-ins in the place of the broker's own parts."""

import time
from contextlib import contextmanager
from importlib.metadata import EntryPoint

import pytest
import structlog

from broker.executors import registry
from tests.model import pools, worker


@contextmanager
def fakes():
    """Gives a list that collects the broker's log."""
    with (
        pytest.MonkeyPatch.context() as patch,
        structlog.testing.capture_logs([lambda _, __, entry: entry | {"at": time.monotonic()}]) as entries,
    ):
        entry = EntryPoint("model", "tests.model.scheduler:PLUGIN", registry.GROUP)
        patch.setitem(registry.installed(), "model", entry)
        patch.setattr("broker.services.site.context.ShellPool", worker.ShellPool)
        patch.setattr("broker.spool.pools.exchange", pools.exchange)
        patch.setattr("broker.spool.pools.runner_script", pools.runner_script)
        # Nearly every round finds nothing new, and 25 of them a second would take most of the tests' time.
        patch.setattr("broker.services.site.pools.feeder._SHORTEST_INTERVAL", 0.5)
        yield entries
