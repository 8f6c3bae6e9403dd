import asyncio
import json
from contextlib import ExitStack
from typing import get_args

import pytest
from aiohttp import web

from broker import config
from broker.messages.requests import Request
from broker.web import limits, streams
from broker.web.listener import listening
from broker.web.routes import ROUTES
from broker.web.tokens import Tokens
from sandbox import ports
from tests.support.commands import command, refusal_to_start, write_config

HASH = config.token_hash("secret")


def test_every_type_of_request_has_a_route():
    assert {route.request for route in ROUTES} == set(get_args(Request))


async def test_a_new_token_is_accepted_under_its_hash_in_either_case(tmp_path):
    made = json.loads((await command(tmp_path / "absent.toml", "token", "--json")).out)
    tokens = Tokens(config.parse({"token_hashes": [made["hash"].upper()]}))
    assert (await tokens.grant(f"bearer {made['token']}", None)).caller.tenant == "default"


async def test_the_listener_does_not_start_without_a_way_to_authenticate(tmp_path):
    file = write_config(tmp_path, api_listen="127.0.0.1:1", database_url=f"sqlite:///{tmp_path}/broker.db")
    assert "nobody could authenticate" in await refusal_to_start(file)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"token_hashes": ["secret"]}, "not the token"),
        ({"token_hashes": [HASH], "tenants": {"a": {}}}, "under its tenant"),
        ({"tenants": {"a": {"token_hashes": [HASH]}, "b": {"token_hashes": [HASH]}}}, "the same hash"),
        ({"oidc": {"issuer": "http://id.example.org", "audience": "a"}}, "https://"),
    ],
)
def test_unsafe_settings_are_refused(settings, message):
    with pytest.raises(config.ConfigError, match=message) as raised:
        config.parse(settings)
    assert "secret" not in str(raised.value)


def test_one_tenant_cannot_take_all_streams(monkeypatch):
    monkeypatch.setattr(limits, "MAX_STREAMS", 4)
    allowed = limits.Limits()
    with ExitStack() as streams:
        for tenant, refused in (("aa", "a"), ("bb", "c")):
            for name in tenant:
                streams.enter_context(allowed.stream(name))
            with pytest.raises(limits.OverLimit):
                streams.enter_context(allowed.stream(refused))
    with allowed.stream("a"):
        pass


async def test_a_reader_that_stops_reading_is_dropped(monkeypatch):
    monkeypatch.setattr(limits, "WRITE_TIMEOUT", 0.2)
    dropped = asyncio.Event()

    async def endless():
        try:
            while True:
                yield bytes(1024**2)
        finally:
            dropped.set()

    async def handler(call):
        return await streams.respond(call, {}, endless(), float("inf"))

    app, port = web.Application(), ports.reserve()
    app.router.add_get("/", handler)
    async with listening(app, "test", f"127.0.0.1:{port}"):
        _, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"GET / HTTP/1.1\r\nHost: test\r\n\r\n")
        await asyncio.wait_for(dropped.wait(), 30)
        writer.close()
