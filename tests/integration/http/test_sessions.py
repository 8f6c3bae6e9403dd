"""A browser's session, and the dashboard's files, as HTTP sees them."""

import time

import pytest

from broker.config import token_hash
from broker.database.engine import open_database
from tests.integration.database import rows

pytestmark = pytest.mark.side_by_side("world")

SESSION = "/dashboard/session"
OURS = {"X-Requested-With": "dashboard", "Sec-Fetch-Site": "same-origin"}


async def sign_in(world, token):
    async with world.open("POST", SESSION, token) as response:
        assert response.status == 204
        (cookie,) = response.cookies.values()
    return {"Cookie": f"{cookie.key}={cookie.value}"}


async def test_a_session_works_on_any_worker_until_it_is_signed_out(world):
    cookie = await sign_in(world, "viewer")
    status, who = await world.call("GET", "/identity", None, 1, cookie)
    assert (status, who["tenant"], who["read_only"]) == (200, "physics", True)
    assert (await world.call("POST", "/jobs/j/cancel", None, 1, cookie | OURS))[1]["code"] == "forbidden"
    assert (await world.call("POST", SESSION, None, 1, cookie | OURS))[0] == 401
    async with world.open("DELETE", SESSION, None, 1, cookie | OURS) as response:
        assert [one["max-age"] for one in response.cookies.values()] == ["0"]
    assert (await world.call("GET", "/identity", None, 0, cookie))[0] == 401


async def test_the_cookie_is_closed_to_scripts_and_neither_it_nor_the_database_has_the_token(world):
    token = world.issuer.sign(tenant=["physics", "biology"], access={"roles": ["hpc-user"]}, pad="x" * 4000)
    for origin, secure in (("http://localhost", False), ("https://hpc.example.org", True)):
        async with world.open("POST", SESSION, token, headers={"Origin": origin}) as response:
            (cookie,) = response.cookies.values()
        assert (cookie["httponly"], cookie["samesite"], bool(cookie["secure"])) == (True, "Strict", secure)
    header = {"Cookie": f"{cookie.key}={cookie.value}"}
    assert (await world.call("GET", SESSION, None, 1, header))[1]["tenants"] == ["biology", "physics"]
    assert (await world.call("GET", "/dashboard/attention?tenant=clusterless", None, 1, header))[0] == 403
    database = open_database(world.rig.settings["database_url"])
    stored = (await database.read(rows.dump))["sessions"]
    await database.close()
    own = [row for row in stored if row[1] == token_hash(token)]
    assert [row[3] < time.time() + 3600 for row in own] == [True, True]  # They end when the JWT does.
    assert token[-40:] not in f"{stored}{cookie.value}"
    assert cookie.value not in str(stored)


async def test_no_other_site_can_use_a_session(world):
    cookie = await sign_in(world, "physics")
    for method, path, headers, expected in (
        ("POST", "/jobs/absent/hold", OURS, 404),
        ("POST", "/jobs/absent/hold", {}, 403),
        ("POST", "/jobs/absent/hold", OURS | {"Sec-Fetch-Site": "same-site"}, 403),
        ("GET", "/jobs", {"Sec-Fetch-Site": "cross-site"}, 403),
        ("DELETE", SESSION, {}, 403),
        ("GET", "/jobs", {}, 200),
        ("GET", "/jobs", {"Cookie": cookie["Cookie"] + "x"}, 401),
    ):
        assert (await world.call(method, path, None, 0, cookie | headers))[0] == expected, (path, headers)
    async with world.open(
        "OPTIONS", "/jobs/absent/hold", None, headers={"Origin": "http://localhost"}
    ) as reply:
        assert not [name for name in reply.headers if name.lower().startswith("access-control")]


async def test_the_page_needs_no_token_and_has_a_strict_policy(world):
    async with world.session.get(world.urls[0]) as page:
        policy, version = page.headers["Content-Security-Policy"], page.headers["ETag"]
        assert (page.status, page.content_type) == (200, "text/html")
    assert policy.startswith("default-src 'none'; script-src 'self';")
    assert "unsafe" not in policy
    async with world.session.get(world.urls[1], headers={"If-None-Match": version}) as again:
        assert again.status == 304
    for name in ("attention", "search?text=x", "session"):
        assert (await world.call("GET", f"/dashboard/{name}", None))[0] == 401
    for name in ("activity?hours=0", "search?text=%00", "tasks?job_id=a.b", "graph?job_id=a&x=1"):
        assert (await world.call("GET", f"/dashboard/{name}"))[1]["code"] == "invalid"
