"""The one object through which every front reaches the broker."""

from collections.abc import Collection, Mapping, Sequence

import structlog

from broker.api import clusters, logs, queries, submits
from broker.api.calls import INTERNAL_ERROR, Caller, Command, Sites, error
from broker.api.downloads import Downloads
from broker.api.recorder import Recorder
from broker.api.turns import FairQueries
from broker.config import Config
from broker.database import controls
from broker.database.engine import Database, DatabaseUnavailable
from broker.messages.replies import Reply
from broker.messages.requests import Query
from broker.messages.states import Refusal
from broker.placement.cluster_view import RequirementsSource
from broker.staging.stores.interface import FileStore

log = structlog.get_logger()


class Api:
    """A refusal is returned as an `Error` reply. The only exception raised is DatabaseUnavailable."""

    def __init__(
        self,
        config: Config,
        database: Database,
        sites: Sites,
        validate: submits.Validator,
        requirements: RequirementsSource,
        stores: Mapping[str, FileStore],
    ) -> None:
        self._database = database
        self._recorder = Recorder(config, database, validate)
        fair = FairQueries(database, sites)
        self.downloads = Downloads(fair, stores)
        self._handlers = {
            **queries.handlers(config, fair),
            **clusters.handlers(config, fair, requirements),
            "logs": logs.handler(config, fair),
            "fetch": self.downloads.fetch,
        }

    async def execute(self, commands: Sequence[Command]) -> list[Reply]:
        """Record submits and control requests in one transaction, and return their replies in order."""
        return await self._recorder.record(commands)

    async def forget_deliveries(self, keys: Collection[tuple[str, str]]) -> None:
        """Drop these delivery keys, each with its tenant, once their messages cannot come again."""
        await self._database.write(controls.forget, keys)

    async def query(self, caller: Caller, request: Query) -> Reply:
        try:
            return await self._handlers[request.type](caller, request)
        except Refusal as refusal:
            return error(refusal)
        except DatabaseUnavailable:
            raise
        except Exception:
            log.exception("could not handle a request", tenant=caller.tenant, type=request.type)
            return INTERNAL_ERROR
