"""Serving the dashboard's files. They hold no data, so they need no token."""

import hashlib
from functools import partial
from pathlib import Path

from aiohttp import web

FOLDER = Path(__file__).with_name("dashboard")
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
# The last two directives make the browser refuse every way of turning a string into markup or code.
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": POLICY,
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    # The browser asks each time whether its copy is current, so it never keeps files from before an upgrade.
    "Cache-Control": "no-cache",
}


def add_routes(router: web.UrlDispatcher) -> None:
    for file in FOLDER.rglob("*"):
        if file.suffix in _TYPES:
            name, body = file.relative_to(FOLDER).as_posix(), file.read_bytes()
            serve = partial(_serve, body, _TYPES[file.suffix], hashlib.sha256(body).hexdigest()[:32])
            router.add_get("/" if name == "index.html" else f"/dashboard/{name}", serve)


async def _serve(body: bytes, content_type: str, version: str, call: web.Request) -> web.Response:
    if any(known.value == version for known in call.if_none_match or ()):
        response = web.Response(status=304, headers=_HEADERS)
    else:
        response = web.Response(body=body, content_type=content_type, charset="utf-8", headers=_HEADERS)
    response.etag = version
    return response
