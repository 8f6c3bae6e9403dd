"""The client for scripts and notebooks."""

import asyncio
import functools
import os
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Concatenate, ParamSpec, Self, TypeVar

from broker.client.calls import TraceSource
from broker.client.client import Client, http_url, with_defaults
from broker.client.errors import ClientError
from broker.client.events import EventStream
from broker.messages.events import Event

P = ParamSpec("P")
T = TypeVar("T")


class _Session:
    """A connected Client. Its event loop has a thread of its own, so heartbeats never stop."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self._pid = os.getpid()
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="hpc-broker client", daemon=True)
        self._thread.start()
        try:
            self.run(client.__aenter__)
        except BaseException:
            self.close()
            raise

    @property
    def inherited(self) -> bool:
        return os.getpid() != self._pid

    def close(self) -> None:
        if not self._closing.is_set():
            self.run(self.client.__aexit__)
            self._loop.call_soon_threadsafe(self._closing.set)
            self._thread.join()

    def run(self, start: Callable[[], Awaitable[T]]) -> T:
        if self.inherited:
            raise ClientError("this iterator was made before a fork; call the client again for a new one")
        if self._closing.is_set():
            raise ClientError("the client is closed")

        async def work() -> T:
            return await start()

        # The task gets a copy of this thread's context variables, and with them the current trace.
        future = asyncio.run_coroutine_threadsafe(work(), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # This stops the work if Ctrl-C interrupted the wait.

    def iterate(self, source: AsyncIterator[T]) -> Iterator[T]:
        try:
            while True:
                yield self.run(source.__anext__)
        except StopAsyncIteration:
            return

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closing.wait())


def _call(
    method: Callable[Concatenate[Client, P], Awaitable[T]],
) -> Callable[Concatenate["BlockingClient", P], T]:
    @functools.wraps(method)
    def blocking(self: "BlockingClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        session = self._session()
        return session.run(lambda: method(session.client, *args, **kwargs))

    return blocking


def _generator(
    method: Callable[Concatenate[Client, P], AsyncGenerator[T]],
) -> Callable[Concatenate["BlockingClient", P], Iterator[T]]:
    @functools.wraps(method)
    def blocking(self: "BlockingClient", /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        # The loop closes a generator that is dropped half-way.
        session = self._session()
        return session.iterate(method(session.client, *args, **kwargs))

    return blocking


def _subscription(
    method: Callable[Concatenate[Client, P], EventStream],
) -> Callable[Concatenate["BlockingClient", P], AbstractContextManager[Iterator[Event]]]:
    @contextmanager
    @functools.wraps(method)
    def blocking(self: "BlockingClient", /, *args: P.args, **kwargs: P.kwargs) -> Iterator[Iterator[Event]]:
        session = self._session()
        stream = method(session.client, *args, **kwargs)
        session.run(stream.__aenter__)
        try:
            yield session.iterate(stream)
        finally:
            if not session.inherited:
                session.run(stream.__aexit__)

    return blocking


class BlockingClient:
    """`Client` without `async` and `await`. It connects when made; end it with `with` or `close()`.

    Threads may share it. After a fork, the child opens a connection of its own at its first call.
    """

    def __init__(
        self,
        amqp_url: str | None = None,
        tenant: str | None = None,
        namespace: str | None = None,
        *,
        url: str | None = None,
        token: str | Callable[[], str] | None = None,
        timeout: float = 60,
        traceparent: TraceSource | None = None,
        tracestate: TraceSource | None = None,
    ) -> None:
        # A forked child may have another working directory, so the configuration is read only here.
        if url := http_url(amqp_url, url):
            amqp_url = None
        else:
            amqp_url, namespace = with_defaults(amqp_url, namespace)
        self._make_client = functools.partial(
            Client,
            amqp_url,
            tenant,
            namespace,
            url=url,
            token=token,
            timeout=timeout,
            traceparent=traceparent,
            tracestate=tracestate,
        )
        self._closed = False
        # A forked child has none of its parent's threads, and must not touch its parent's connection. So each
        # process has its own session. Those of ancestors are kept, or their finalizers would run here.
        self._sessions: dict[int, _Session] = {}
        self._locks: dict[int, threading.Lock] = {}
        self._session()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed = True
        if session := self._sessions.get(os.getpid()):
            session.close()

    def _session(self) -> _Session:
        pid = os.getpid()
        with self._locks.setdefault(pid, threading.Lock()):
            if self._closed:
                raise ClientError("the client is closed")
            if pid not in self._sessions:
                self._sessions[pid] = _Session(self._make_client())
            return self._sessions[pid]

    request = _call(Client.request)
    submit = _call(Client.submit)
    submit_many = _call(Client.submit_many)
    get = _call(Client.get)
    list = _call(Client.list)
    history = _call(Client.history)
    cancel = _call(Client.cancel)
    cancel_labelled = _call(Client.cancel_labelled)
    hold = _call(Client.hold)
    release = _call(Client.release)
    signal = _call(Client.signal)
    update = _call(Client.update)
    rerun = _call(Client.rerun)
    count = _call(Client.count)
    bulk = _call(Client.bulk)
    drain = _call(Client.drain)
    pause = _call(Client.pause)
    resume = _call(Client.resume)
    tenants = _call(Client.tenants)
    audit = _call(Client.audit)
    usage = _call(Client.usage)
    pool_usage = _call(Client.pool_usage)
    clusters = _call(Client.clusters)
    nodes = _call(Client.nodes)
    explain = _call(Client.explain)
    logs = _call(Client.logs)
    results = _call(Client.results)
    fetch = _call(Client.fetch)
    wait = _call(Client.wait)
    wait_many = _call(Client.wait_many)
    as_ended = _generator(Client.as_ended)
    follow = _generator(Client.follow)
    events = _subscription(Client.events)
