"""Calls to the HTTP API. Requests are idempotent, so one is sent again after a lost connection."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, TypeVar

import aiohttp
import msgspec
from yarl import URL

from broker.client.errors import ClientError, NoAnswer, Unreachable
from broker.client.retrying import pauses
from broker.messages.http import Identity
from broker.messages.replies import Error
from broker.messages.states import Code, Refusal

T = TypeVar("T")
Token = str | Callable[[], str]

FAULTS = (aiohttp.ClientError, OSError)
# A proxy answers with these while no worker is behind it, or when it wants fewer calls.
_TRANSIENT = (429, 502, 503, 504)
_CALLS_AT_ONCE = 64
_CONNECT_TIMEOUT = 10
# The worker sends a heartbeat every 15 s, so a longer silence means that the connection is dead.
_SILENCE = 45


class Connection:
    def __init__(self, url: str, token: Token, tenant: str | None, timeout: float) -> None:
        try:
            parsed = URL(url.strip())
        except ValueError:
            parsed = URL()
        if parsed.scheme not in ("http", "https") or not parsed.host or parsed.user:
            raise Refusal(Code.INVALID, "the API's URL must look like https://broker.example.org")
        self._base = parsed.with_path(parsed.path.rstrip("/").removesuffix("/v1") + "/v1")
        self._token, self.timeout = token, timeout
        self._tenant = [("tenant", tenant)] if tenant else []
        self._session: aiohttp.ClientSession | None = None
        # Streams are exempt from this limit. Otherwise a client with many open streams could send nothing.
        self._calls = asyncio.Semaphore(_CALLS_AT_ONCE)

    async def open(self) -> Identity:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT),
            trust_env=True,
        )
        try:
            try:
                async with asyncio.timeout(self.timeout), self._call("GET", "identity") as response:
                    found = await self.read(response, msgspec.json.Decoder(Identity))
            except FAULTS as fault:
                raise self.unreachable(fault) from None
            if isinstance(found, Error):
                raise Unreachable(f"{self._base}: {found.message}")
        except BaseException:
            await self.close()
            raise
        return found

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def post(
        self, path: str, body: bytes, headers: Mapping[str, str], decoder: msgspec.json.Decoder[T]
    ) -> T | Error:
        fault, pause = None, pauses()
        headers = {**headers, "Content-Type": "application/json"}
        try:
            async with self._calls, asyncio.timeout(self.timeout):
                while True:
                    try:
                        async with self._call("POST", path, headers, data=body) as response:
                            return await self.read(response, decoder)
                    except FAULTS as error:
                        fault = error
                    await asyncio.sleep(next(pause))
        except TimeoutError:
            if fault:
                raise self.unreachable(fault) from None
            raise NoAnswer(f"{self._base} did not answer in {self.timeout:g} s") from None

    def events(
        self, filters: Sequence[tuple[str, str]], position: str | None
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT, sock_read=_SILENCE)
        headers = {"Last-Event-ID": position} if position else {}
        return self._call("GET", "events", headers, filters, timeout=timeout)

    async def read(self, response: aiohttp.ClientResponse, decoder: msgspec.json.Decoder[T]) -> T | Error:
        body = await response.read()
        with suppress(ValueError, RecursionError):
            return decoder.decode(body) if response.ok else msgspec.json.decode(body, type=Error)
        status = f"{response.status} {response.reason}"
        if response.status in _TRANSIENT:
            raise ConnectionError(status)
        raise ClientError(f"{self._base} answered {status}, but not with a reply of the broker")

    def unreachable(self, fault: BaseException | None) -> Unreachable:
        return Unreachable(f"{self._base} cannot be reached: {str(fault or '') or 'no answer in time'}")

    def _call(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str] | None = None,
        query: Sequence[tuple[str, str]] = (),
        **options: Any,
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        if self._session is None or self._session.closed:
            raise ClientError("the client is not open")
        token = (self._token if isinstance(self._token, str) else self._token()).strip()
        if not token.isprintable():
            raise Unreachable("the token must be one line of text")
        return self._session.request(
            method,
            self._base / path,
            params=[*self._tenant, *query],
            headers={**(headers or {}), "Authorization": f"Bearer {token}"},
            allow_redirects=False,
            **options,
        )
