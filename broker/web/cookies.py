"""The cookie of a browser's session, and the checks that keep other sites from using it."""

from aiohttp import web

from broker.api.sessions import LIFETIME
from broker.messages.states import Code, Refusal

# A page of another origin cannot send a header of its own choosing, because no CORS preflight is allowed.
HEADER = "X-Requested-With"
# A stream that was opened with a session ends after so many seconds, so the session is checked again.
STREAM_SECONDS = 60


class SessionCookie:
    def __init__(self, namespace: str) -> None:
        # Browsers share cookies between a host's ports, where several brokers may listen.
        self._name = f"hpc-broker-{namespace}"

    def secret(self, call: web.Request) -> str | None:
        """Raises a Refusal if the call has the cookie, but may have been made by another site's page."""
        secret = call.cookies.get(self._name)
        if not secret:
            return None
        # `SameSite` alone would trust other ports and neighbouring hosts of the same domain.
        if call.headers.get("Sec-Fetch-Site", "none") not in ("same-origin", "none"):
            raise Refusal(Code.FORBIDDEN, "a session may be used only by the dashboard's own pages")
        if call.method != "GET" and HEADER not in call.headers:
            raise Refusal(Code.FORBIDDEN, f"with a session, a {call.method} needs the header `{HEADER}`")
        return secret

    def set(self, call: web.Request, response: web.StreamResponse, secret: str) -> None:
        # TLS ends at a proxy, so only the browser's own word shows that it is in use.
        secure = call.headers.get("Origin", "").startswith("https:")
        response.set_cookie(
            self._name, secret, max_age=LIFETIME, httponly=True, samesite="Strict", secure=secure
        )

    def clear(self, response: web.StreamResponse) -> None:
        response.del_cookie(self._name)
