"""The client for scripts and notebooks. Its event loop has a thread of its own, so heartbeats never stop."""

import asyncio
import functools
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Concatenate, ParamSpec, Self, TypeVar

from broker import config
from broker.client.client import Client
from broker.client.errors import ClientError
from broker.client.events import EventStream
from broker.messages.events import Event

P = ParamSpec("P")
T = TypeVar("T")


def _call(
    method: Callable[Concatenate[Client, P], Awaitable[T]],
) -> Callable[Concatenate["BlockingClient", P], T]:
    @functools.wraps(method)
    def blocking(self: "BlockingClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._run(lambda: method(self._client, *args, **kwargs))

    return blocking


def _generator(
    method: Callable[Concatenate[Client, P], AsyncGenerator[T]],
) -> Callable[Concatenate["BlockingClient", P], Iterator[T]]:
    @functools.wraps(method)
    def blocking(self: "BlockingClient", /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        # The loop closes a generator that is dropped half-way.
        return self._iterate(method(self._client, *args, **kwargs))

    return blocking


def _subscription(
    method: Callable[Concatenate[Client, P], EventStream],
) -> Callable[Concatenate["BlockingClient", P], AbstractContextManager[Iterator[Event]]]:
    @contextmanager
    @functools.wraps(method)
    def blocking(self: "BlockingClient", /, *args: P.args, **kwargs: P.kwargs) -> Iterator[Iterator[Event]]:
        stream = method(self._client, *args, **kwargs)
        self._run(stream.__aenter__)
        try:
            yield self._iterate(stream)
        finally:
            self._run(stream.__aexit__)

    return blocking


class BlockingClient:
    """`Client` without `async` and `await`. It connects when made; end it with `with` or `close()`."""

    def __init__(
        self,
        amqp_url: str | None = None,
        tenant: str = config.DEFAULT_TENANT,
        namespace: str | None = None,
        *,
        timeout: float = 60,
        traceparent: Callable[[], str | None] | None = None,
    ) -> None:
        self._client = Client(amqp_url, tenant, namespace, timeout=timeout, traceparent=traceparent)
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="hpc-broker client", daemon=True)
        self._thread.start()
        try:
            self._run(self._client.__aenter__)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._closing.is_set():
            self._run(self._client.__aexit__)
            self._loop.call_soon_threadsafe(self._closing.set)
            self._thread.join()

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
    usage = _call(Client.usage)
    clusters = _call(Client.clusters)
    nodes = _call(Client.nodes)
    explain = _call(Client.explain)
    logs = _call(Client.logs)
    wait = _call(Client.wait)
    wait_many = _call(Client.wait_many)
    as_ended = _generator(Client.as_ended)
    follow = _generator(Client.follow)
    events = _subscription(Client.events)

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closing.wait())

    def _run(self, start: Callable[[], Awaitable[T]]) -> T:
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

    def _iterate(self, source: AsyncIterator[T]) -> Iterator[T]:
        try:
            while True:
                yield self._run(source.__anext__)
        except StopAsyncIteration:
            return
