"""The operator's commands that run a worker or look after its store."""

from typing import Literal

import uvloop

from broker.cli import options
from broker.config import ConfigError
from broker.worker import logs, main


def worker(*, log_level: Literal["debug", "info", "warning", "error"] = "info") -> None:
    """Run a worker until SIGTERM or Ctrl-C.

    Parameters
    ----------
    log_level
        The least that is logged.
    """
    config = options.settings()
    if not config.clusters:
        raise ConfigError(
            "clusters: there are none; add a [clusters.NAME] table to broker.toml, or pass --config"
        )
    logs.configure(log_level)
    uvloop.run(main.run(config))
