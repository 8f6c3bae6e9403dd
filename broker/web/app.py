"""The handlers of the HTTP API. Each authenticates, reads a request, and passes it to `Api`."""

import math
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import msgspec
import structlog
from aiohttp import web
from multidict import MultiDict

from broker import tracing
from broker.amqp import codec
from broker.api import reporting
from broker.api.calls import INTERNAL_ERROR, Caller, Command, NewJob, Unreadable, error
from broker.api.dashboard import ANSWERERS
from broker.api.roles import may_operate
from broker.api.service import Api
from broker.config import Config
from broker.database.engine import DatabaseUnavailable
from broker.messages.dashboard import Session
from broker.messages.http import GetOptions, Identity, LogsOptions, Results
from broker.messages.replies import Error, JobStatus, Reply
from broker.messages.requests import MAX_REQUEST_BYTES, Fetch, Get, Logs, Query, Request, Submit
from broker.messages.selection import Selection
from broker.messages.states import Code, Refusal
from broker.web import cookies, limits, pages, reading, streams
from broker.web.batches import Batches
from broker.web.routes import PREFIX, ROUTES, STATUSES, Route
from broker.web.tokens import Tokens

log = structlog.get_logger()

_NO_DATABASE = Error(code=Code.UNAVAILABLE, message="the database cannot be reached at present; try again")
_DOWNLOAD = Route("GET", "/jobs/{job_id}/outputs/{path:.+}", Fetch)


class Call(NamedTuple):
    """An HTTP request whose token has been checked."""

    http: web.Request
    caller: Caller
    expires: float
    query: MultiDict[str]  # Handlers take out what they have dealt with, and the rest must fit the request.
    received: float
    check_again: Callable[[], Awaitable[None]]  # This raises once new settings have revoked the token.

    def take(self, *names: str) -> list[tuple[str, str]]:
        return [(name, value) for name in names for value in self.query.popall(name, [])]


Handler = Callable[[Call], Awaitable[web.StreamResponse]]


def application(config: Config, api: Api) -> web.Application:
    """Raises a ConfigError if nobody could authenticate."""
    front = _Front(config, api)
    app = web.Application(client_max_size=MAX_REQUEST_BYTES, middlewares=[_errors_as_json])
    app.on_response_prepare.append(_add_headers)
    handlers: list[tuple[str, str, Handler]] = [
        *((route.method, route.path, partial(front.routed, route)) for route in ROUTES),
        ("POST", "/jobs", front.submit_many),
        ("POST", "/requests", front.any_request),
        ("GET", "/events", front.events),
        ("GET", _DOWNLOAD.path, front.download),
        ("GET", "/identity", front.identity),
        *(("GET", f"/dashboard/{name}", partial(front.for_dashboard, name)) for name in ANSWERERS),
    ]
    for method, path, handler in sorted(handlers, key=lambda entry: entry[1]):
        app.router.add_route(method, PREFIX + path, partial(front.authenticated, handler))
    for method, change in (("GET", front.session), ("POST", front.sign_in), ("DELETE", front.sign_out)):
        app.router.add_route(method, f"{PREFIX}/dashboard/session", change)
    pages.add_routes(app.router)
    return app


class _Front:
    def __init__(self, config: Config, api: Api) -> None:
        self._api = api
        self._known_tokens, self._limits = Tokens(config), limits.Limits()
        self._cookie = cookies.SessionCookie(config.namespace)
        # Submits and control requests are batched separately, so that a cancel never waits behind a burst.
        self._submits, self._controls = Batches(api), Batches(api)

    @property
    def _tokens(self) -> Tokens:
        return self._known_tokens.following(self._api.config)

    async def authenticated(self, handler: Handler, http: web.Request) -> web.StreamResponse:
        received, query = time.monotonic(), MultiDict(http.query)
        if not http.raw_path.isprintable():  # Bytes that are not UTF-8 could not be quoted in an error.
            raise Refusal(Code.INVALID, "the URL is not text; percent-encode it as UTF-8")
        authorization, checked_until = await self._authorization(http)
        tenant, checked_against = query.pop("tenant", None), self._api.config
        grant = await self._tokens.grant(authorization, tenant)

        async def check_again() -> None:
            nonlocal checked_against
            if checked_against is not self._api.config:
                checked_against = self._api.config
                with suppress(Refusal):
                    if (await self._tokens.grant(authorization, tenant)).caller == grant.caller:
                        return
                raise ConnectionResetError("the token has been revoked")

        expires = min(grant.expires, checked_until)
        return await handler(Call(http, grant.caller, expires, query, received, check_again))

    async def _authorization(self, http: web.Request) -> tuple[str | None, float]:
        """Return the Authorization header and the time until which it may be relied on.

        If the request has a session cookie and no such header, the header is built from the session's token.
        """
        if "Authorization" in http.headers or not (secret := self._cookie.secret(http)):
            return http.headers.get("Authorization"), math.inf
        return f"Bearer {await self._api.sessions.token(secret)}", time.time() + cookies.STREAM_SECONDS

    async def session(self, http: web.Request) -> web.Response:
        grant, tenants = await self._tokens.choices((await self._authorization(http))[0])
        session = Session(user=grant.caller.user, tenants=tenants)
        return web.Response(body=msgspec.json.encode(session), content_type=codec.JSON)

    async def sign_in(self, http: web.Request) -> web.Response:
        """It takes only a token, so that a session cannot be used to make a longer one."""
        authorization = http.headers.get("Authorization", "")
        grant, _ = await self._tokens.choices(authorization)
        secret = await self._api.sessions.begin(authorization.partition(" ")[2].strip(), grant.expires)
        self._cookie.set(http, response := web.Response(status=204), secret)
        return response

    async def sign_out(self, http: web.Request) -> web.Response:
        if secret := self._cookie.secret(http):
            await self._api.sessions.end(secret)
        self._cookie.clear(response := web.Response(status=204))
        return response

    async def for_dashboard(self, name: str, call: Call) -> web.StreamResponse:
        question = reading.options(ANSWERERS[name].question, call.query.items())
        return await _respond(call, await self._api.for_dashboard(call.caller, name, question))

    async def routed(self, route: Route, call: Call) -> web.StreamResponse:
        if route.request is Get and (wait := reading.options(GetOptions, call.take("wait")).wait):
            get = _read_query(route, call)
            assert isinstance(get, Get)
            with self._limits.stream(call.caller.tenant):
                reply = await self._api.get_when_ended(call.caller, get, wait)
            try:
                await call.check_again()
            except ConnectionResetError as revoked:
                raise Refusal(Code.UNAUTHENTICATED, str(revoked)) from None
            return await _respond(call, reply)
        if route.request is Logs and reading.options(LogsOptions, call.take("follow")).follow:
            start = streams.last_event_id(call.http, dict(call.take("last_event_id")))
            logs = _read_query(route, call)
            assert isinstance(logs, Logs)
            return await self._event_stream(call, streams.followed_log(self._api, call.caller, logs, start))
        kind, path = str(route.request.__struct_config__.tag), call.http.match_info
        async with self._limits.body(call.caller.tenant, call.http) as body:
            read = partial(reading.request_json, route, path, call.query.items(), body)
            request = _decode(kind, read, path.get("job_id"))
            reply = await self._answer(call, request, len(body), is_query=issubclass(route.request, Query))
        return await _respond(call, reply)

    async def any_request(self, call: Call) -> web.StreamResponse:
        reading.refuse_query(call.query.items())
        async with self._limits.body(call.caller.tenant, call.http) as body:
            request = _decode(None, lambda: body)
            reply = await self._answer(call, request, len(body), is_query=request.type not in codec.COMMANDS)
        return await _respond(call, reply)

    async def submit_many(self, call: Call) -> web.StreamResponse:
        reading.refuse_query(call.query.items())
        async with self._limits.body(call.caller.tenant, call.http) as body:
            items = reading.batch_items(body)
            requests = [(_decode("submit", partial(reading.submit_json, item)), len(item)) for item in items]
            replies = await self._record(call, self._submits, requests)
        results = [reply for reply in replies if isinstance(reply, JobStatus | Error)]
        return await _respond(call, Results(results))

    async def events(self, call: Call) -> web.StreamResponse:
        after = streams.last_event_id(call.http, dict(call.take("last_event_id")))
        selection = reading.options(Selection, call.query.items())
        return await self._event_stream(
            call, streams.events(self._api, call.caller, selection, after.number if after else None)
        )

    async def download(self, call: Call) -> web.StreamResponse:
        reading.refuse_query(call.query.items())
        request = _read_query(_DOWNLOAD, call)
        assert isinstance(request, Fetch)
        with self._limits.stream(call.caller.tenant):
            file = await self._api.output(call.caller, request)
            headers = streams.download_headers(request.path or "", file.size)
            content = self._api.downloads.content(call.caller, file)
            return await streams.respond(call.http, headers, content, math.inf, call.check_again)

    async def identity(self, call: Call) -> web.StreamResponse:
        who = call.caller
        config = self._api.config
        identity = Identity(
            who.tenant, config.namespace, who.operator, who.read_only, may_operate(config, who)
        )
        return await _respond(call, identity)

    async def _event_stream(self, call: Call, chunks: streams.Chunks) -> web.StreamResponse:
        with self._limits.stream(call.caller.tenant):
            return await streams.respond(
                call.http, streams.EVENT_STREAM, chunks, call.expires, call.check_again
            )

    async def _answer(self, call: Call, request: Request | Unreadable, size: int, is_query: bool) -> Reply:
        if not is_query:
            batches = self._submits if isinstance(request, Submit) else self._controls
            return (await self._record(call, batches, [(request, size)]))[0]
        if isinstance(request, Unreadable):
            reply: Reply = request.error
        else:
            assert isinstance(request, Query)
            reply = await self._api.query(call.caller, request)
        trace = tracing.from_headers(call.http.headers)
        job = getattr(request, "job_id", None)
        reporting.report(request.type, call.caller.tenant, job, reply, call.received, trace, False)
        return reply

    async def _record(
        self, call: Call, batches: Batches, requests: Sequence[tuple[Request | Unreadable, int]]
    ) -> list[Reply]:
        trace = tracing.from_headers(call.http.headers)
        commands = [
            Command(call.caller, request, size, trace)
            for request, size in requests
            if not isinstance(request, Query)
        ]
        replies = await batches.execute(commands)
        for command, reply in zip(commands, replies, strict=True):
            kind, job = command.request.type, getattr(command.request, "job_id", None)
            reporting.report(kind, call.caller.tenant, job, reply, call.received, trace, True)
        return replies


def _read_query(route: Route, call: Call) -> Request:
    return codec.decode_request(reading.request_json(route, call.http.match_info, call.query.items(), b""))


def _decode(kind: str | None, read: Callable[[], bytes], job_id: str | None = None) -> Request | Unreadable:
    body = b""
    try:
        body = read()
        return codec.decode_request(body)
    except Refusal as refusal:
        named = job_id[:256] if job_id else codec.named_job(body, codec.JSON)
        return Unreadable(kind or codec.named_type(body), named, error(refusal))


async def _respond(call: Call, reply: msgspec.Struct) -> web.StreamResponse:
    if isinstance(reply, Error):
        return _error(reply)
    body = msgspec.json.encode(reply)
    response = web.StreamResponse(status=201 if isinstance(reply, NewJob) else 200)
    response.content_type, response.content_length = codec.JSON, len(body)
    await response.prepare(call.http)
    await limits.write(response, body)
    return response


def _error(reply: Error, status: int | None = None) -> web.Response:
    status = status or STATUSES.get(reply.code, 500)
    response = web.Response(body=msgspec.json.encode(reply), status=status, content_type=codec.JSON)
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    elif reply.code == Code.UNAVAILABLE:
        response.headers["Retry-After"] = "1"
    return response


@web.middleware
async def _errors_as_json(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        return await handler(request)
    except Refusal as refusal:
        return _error(error(refusal), refusal.status if isinstance(refusal, limits.OverLimit) else None)
    except DatabaseUnavailable:
        return _error(_NO_DATABASE)
    except web.HTTPException as fault:
        code = Code.NOT_FOUND if fault.status == 404 else Code.INVALID
        response = _error(
            Error(code=code, message=f"there is no such route for {request.method}"), fault.status
        )
        with suppress(KeyError):
            response.headers["Allow"] = fault.headers["Allow"]
        return response
    except ConnectionError:
        # The caller has gone or has stopped reading, so this response is never sent.
        if request.transport:
            request.transport.abort()
        return web.Response(status=408)
    except Exception:
        log.exception("could not handle a request", method=request.method, path=request.path[:200])
        return _error(INTERNAL_ERROR)


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.setdefault("Cache-Control", "no-store")
    response.headers["X-Content-Type-Options"] = "nosniff"
