"""The one object through which every front end reaches the broker."""

import time
from collections.abc import Collection, Mapping, Sequence

import structlog
from msgspec import Struct

from broker.api import audit, bulk, clusters, logs, maintenance, queries, roles, submits
from broker.api.calls import INTERNAL_ERROR, Caller, Command, Sites, error
from broker.api.dashboard import ANSWERERS
from broker.api.downloads import Downloads
from broker.api.event_log import EventLog
from broker.api.recorder import Recorder
from broker.api.sessions import Sessions
from broker.api.turns import FairQueries
from broker.config import Config
from broker.database import controls
from broker.database.engine import Database, DatabaseUnavailable
from broker.messages.dashboard import Question
from broker.messages.files import StoredFile
from broker.messages.replies import JobStatus, Reply
from broker.messages.requests import Fetch, Get, Query
from broker.messages.selection import Selection
from broker.messages.states import FINAL_STATES, Refusal
from broker.placement.cluster_view import RequirementsSource
from broker.staging.stores.interface import FileStore

log = structlog.get_logger()


class Api:
    """`execute` and `query` return a refusal as an `Error` reply, and the other methods raise it.

    Any method may raise DatabaseUnavailable.
    """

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
        fair = self._fair = FairQueries(database, sites)
        self.sessions = Sessions(database, fair)
        self.downloads = Downloads(fair, stores)
        self.events = EventLog(database, fair, lambda: bool(self.config.tenants))
        self.reconfigure(config, validate, requirements, stores)

    def reconfigure(
        self,
        config: Config,
        validate: submits.Validator,
        requirements: RequirementsSource,
        stores: Mapping[str, FileStore],
    ) -> None:
        """Answer later requests by these settings. Front ends read `config` anew at each use."""
        self.config, self.downloads.stores, fair = config, stores, self._fair
        self._recorder = Recorder(config, self._database, validate)
        self._handlers = {
            **queries.handlers(config, fair),
            **clusters.handlers(config, fair, requirements),
            **maintenance.handlers(config, fair),
            "count": bulk.count_handler(config, fair),
            "audit": audit.handler(fair),
            "logs": logs.handler(config, fair),
            "fetch": self.downloads.fetch,
        }

    async def execute(self, commands: Sequence[Command]) -> list[Reply]:
        """Record submits and control requests in one transaction, and return their replies in order."""
        refusals = [roles.refusal(self.config, command.caller, command.request) for command in commands]
        parts = [
            [] if refusal else roles.for_each_tenant(self.config, command)
            for command, refusal in zip(commands, refusals, strict=True)
        ]
        refused = [(command, why) for command, why in zip(commands, refusals, strict=True) if why]
        await self._recorder.audit_refusals(refused)
        replies = iter(await self._recorder.record([command for part in parts for command in part]))
        return [
            refusal or roles.merged([next(replies) for _ in part])
            for refusal, part in zip(refusals, parts, strict=True)
        ]

    async def forget_deliveries(self, keys: Collection[tuple[str, str]]) -> None:
        """Drop these delivery keys, each with its tenant, once their messages cannot come again."""
        # A cancel for all tenants has a key under each of them. Other requests have it under the name given.
        each = {(name, key) for tenant, key in keys for name in self.config.tenant_names(tenant)}
        await self._database.write(controls.forget, each.union(keys))

    async def get_when_ended(self, caller: Caller, request: Get, timeout: float) -> Reply:
        """Answer `get` once the job or task has ended, or after `timeout` seconds. May raise a Refusal."""
        tasks, deadline = request.index is not None, time.monotonic() + timeout
        ends = Selection(job_ids=frozenset([request.job_id]), states=FINAL_STATES, tasks=tasks)
        async with self.events.subscribe(caller, ends) as subscription:
            while True:
                reply, left = await self.query(caller, request), deadline - time.monotonic()
                if not isinstance(reply, JobStatus) or reply.state.final or left <= 0:
                    return reply
                await subscription.next(left)

    async def output(self, caller: Caller, request: Fetch) -> StoredFile:
        """The one file that the request names, for `downloads.content`. Raises a Refusal."""
        if refusal := roles.refusal(self.config, caller, request):
            raise Refusal(refusal.code, refusal.message)
        return await self.downloads.file(caller, request.job_id, request.path or "")

    async def for_dashboard(self, caller: Caller, name: str, question: Question) -> Struct:
        """Answer one of `ANSWERERS`. Raises a Refusal."""
        read = ANSWERERS[name].read
        return await self._fair.scan(caller, name, read, self.config, caller.tenant, question)

    async def query(self, caller: Caller, request: Query) -> Reply:
        try:
            return roles.refusal(self.config, caller, request) or await self._handlers[request.type](
                caller, request
            )
        except Refusal as refusal:
            return error(refusal)
        except DatabaseUnavailable:
            raise
        except Exception:
            log.exception("could not handle a request", tenant=caller.tenant, type=request.type)
            return INTERNAL_ERROR
