"""The machine's own Chromium, driven by Playwright, which downloads nothing."""

import shutil
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright, expect

CHROMIUM = shutil.which("chromium")
TIMEOUT = 60_000
# The resolver rule makes every name and address but loopback fail, whichever part of the browser asks.
_OFFLINE = (
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
)


@asynccontextmanager
async def chromium():
    expect.set_options(timeout=TIMEOUT)
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(
            executable_path=CHROMIUM, args=[*_OFFLINE, "--disable-gpu"]
        ) as browser,
    ):
        yield browser


@asynccontextmanager
async def tab(browser, url, **options):
    """It has its own cookies. Leaving it checks that no script failed and no other host was asked."""
    faults = []

    def logged(message):
        # The browser logs each call that is refused or fails, which the dashboard deals with.
        expected = message.location["url"].startswith(f"{url}/v1/") or "net::ERR_CONNECTION" in message.text
        if message.type == "error" and not expected:
            faults.append(message.text)

    defaults = {"viewport": {"width": 1360, "height": 860}, "locale": "en-GB", "reduced_motion": "reduce"}
    async with await browser.new_context(base_url=url, **defaults | options) as context:
        context.set_default_timeout(TIMEOUT)
        page = await context.new_page()
        page.on("console", logged)
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("request", lambda request: request.url.startswith(f"{url}/") or faults.append(request.url))
        try:
            yield page
        finally:
            print(*faults, sep="\n")
        assert not faults
