"""Making scheduler output that could not be read known: in the log, a metric and the site's health."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

import structlog

from broker import metrics
from broker.config import Site
from broker.executors import unreadable
from broker.services.site.health import Health

Query = Literal["poll", "accounting", "usage", "inventory"]

# A row that stays unreadable is quoted again after so many seconds.
_REPEAT = 3600
_NUMBERS = re.compile(r"[0-9a-f]*\d[0-9a-f]*")


class Unreadable:
    def __init__(self, site: Site, health: Health) -> None:
        self._site, self._health = site, health
        self._log = structlog.get_logger(cluster=site.cluster, site=site.name)
        self._commands: dict[Query, set[str]] = {}
        self._quoted: dict[int, float] = {}
        for query in get_args(Query):
            # The counter must exist at zero, or Prometheus's `increase` misses the first row.
            metrics.UNREADABLE_ROWS.labels(site.name, query)

    @contextmanager
    def reading(self, query: Query) -> Iterator[None]:
        """Take what parsers report in the block. The warning lasts until such a query is read whole."""
        answered, rows = False, list[unreadable.Row]()
        try:
            with unreadable.reading(query) as rows:
                yield
            answered = True
        finally:
            if rows or answered:
                self._take(query, rows)

    def _take(self, query: Query, rows: list[unreadable.Row]) -> None:
        self._commands[query] = {row.command for row in rows}
        commands = ", ".join(sorted(set().union(*self._commands.values())))
        # Tenants see a site's health, and a row may be another's, so only the log quotes it.
        self._health.warn(
            f"some output of {commands} cannot be read; the log quotes it" if commands else None
        )
        if not rows:
            return
        metrics.UNREADABLE_ROWS.labels(self._site.name, query).inc(len(rows))
        now = time.monotonic()
        self._quoted = {shape: when for shape, when in self._quoted.items() if now - when < _REPEAT}
        # Ids and times differ from row to row and from poll to poll, but they do not make a fault a new one.
        shapes = {hash((row.command, _NUMBERS.sub("", row.text))): row for row in reversed(rows)}
        if new := [row for shape, row in shapes.items() if shape not in self._quoted]:
            row = new[-1]
            self._log.warning(
                "cannot read scheduler output", command=row.command, row=row.text, rows=len(rows)
            )
        self._quoted = dict.fromkeys(shapes, now) | self._quoted
