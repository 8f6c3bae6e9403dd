"""An object store, against answers that the sandbox's server does not give."""

import asyncio
from urllib.parse import quote

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from broker import config
from broker.staging.stores.settings import open_store

SECRET = "s3cr3t/value"
KEYS = {"access_key_id": "someone", "secret_access_key": SECRET}


@pytest.mark.parametrize("status", [200, 501])
async def test_a_server_that_ignores_or_lacks_conditional_writes_is_not_trusted_with_one(status):
    written = []

    async def answer(request):
        written.append(request.path)
        return web.Response(
            status=status if "If-None-Match" in request.headers else 200, headers={"ETag": "1"}
        )

    async with RawTestServer(answer) as server:
        options = {"endpoint": str(server.make_url("")), "access_key_id": "a", "secret_access_key": "b"}
        store = open_store("data", config.FileStore(url="s3://bucket", options=options))

        assert not await store.create("result", b"half", 4, "spare")
    assert written and "/bucket/result" not in written


def opened(table):
    return open_store("data", config.FileStore(**table))


@pytest.mark.parametrize(("status", "transient"), [(403, False), (400, False), (429, True), (503, True)])
async def test_what_a_server_echoes_goes_no_further(status, transient):
    async def echo(reader, writer):
        body = b"<Error><Code>Nope</Code>" + await reader.readuntil(b"\r\n\r\n")
        writer.write(
            b"HTTP/1.1 %d X\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % (status, len(body))
        )
        writer.write(body)
        writer.close()

    async with await asyncio.start_server(echo, "127.0.0.1", 0) as server:
        endpoint = {"endpoint": f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"}
        tables = [
            {"url": "s3://bucket", "options": KEYS | endpoint | {"session_token": SECRET}},
            {
                "url": "az://box",
                "options": endpoint | {"account_name": "a", "sas_key": f"sig={quote(SECRET)}"},
            },
        ]
        faults = await asyncio.gather(*(opened(table).probe() for table in tables), return_exceptions=True)

    for fault in faults:
        assert fault.transient is transient
        assert str(fault).startswith(f"cannot list data:/: the store answered {status} ")
        assert not [word for word in ("s3cr3t", "someone", "127.0.0.1") if word in str(fault)]
