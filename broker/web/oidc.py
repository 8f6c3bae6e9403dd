"""Verifying the JWTs of an OpenID Connect issuer, with the keys that it publishes."""

import asyncio
import math
import time
from collections.abc import Mapping
from typing import Any

import aiohttp
import jwt
import msgspec
import structlog

from broker.config import Oidc, is_protected_url
from broker.messages.states import Code, Refusal

log = structlog.get_logger()

# A published key is no secret, so the algorithms that sign with a shared secret must never be accepted.
_ALGORITHMS = ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"]
CLOCK_SKEW = 30
# Keys are fetched again when they are this old, so that one which the issuer has withdrawn stops working.
_KEYS_LAST = 300
# Anyone can send a token that names an unknown key, so the issuer is asked no more often than this.
_FETCH_EVERY = 2
_FETCH_TIMEOUT = 5


class _Discovery(msgspec.Struct):
    jwks_uri: str


class _KeySet(msgspec.Struct):
    keys: list[dict[str, Any]]


class Issuer:
    def __init__(self, settings: Oidc) -> None:
        self._settings = settings
        self._keys: dict[str | None, jwt.PyJWK] = {}
        self._fetched = self._tried = -math.inf
        self._fetching: asyncio.Task[None] | None = None

    async def verify(self, token: str) -> dict[str, object]:
        """Return the token's claims. Raises a Refusal."""
        try:
            key = await self._key(jwt.get_unverified_header(token).get("kid"))
            return jwt.decode(
                token,
                key,
                algorithms=_ALGORITHMS,
                issuer=self._settings.issuer,
                audience=self._settings.audience,
                leeway=CLOCK_SKEW,
                options={"require": ["exp", "sub"]},
            )
        except jwt.PyJWTError as error:
            raise Refusal(Code.UNAUTHENTICATED, f"the token is not valid: {str(error)[:200]}") from None

    async def _key(self, key_id: str | None) -> jwt.PyJWK:
        """While the issuer cannot be reached, the keys that it last published stay in use."""
        now = time.monotonic()
        outdated = key_id not in self._keys or now - self._fetched > _KEYS_LAST
        if outdated and now - self._tried > _FETCH_EVERY and (not self._fetching or self._fetching.done()):
            self._tried, self._fetching = now, asyncio.create_task(self._fetch())
        if key_id not in self._keys and self._fetching:
            await asyncio.shield(self._fetching)
        if key := self._keys.get(key_id):
            return key
        if self._fetched < self._tried:
            raise Refusal(Code.UNAVAILABLE, "the keys of the token's issuer cannot be fetched at present")
        raise Refusal(Code.UNAUTHENTICATED, "the token is not signed with a key of the issuer")

    async def _fetch(self) -> None:
        discovery = f"{self._settings.issuer.rstrip('/')}/.well-known/openid-configuration"
        try:
            async with asyncio.timeout(_FETCH_TIMEOUT), aiohttp.ClientSession(trust_env=True) as session:
                url = self._settings.jwks_url
                url = url or msgspec.json.decode(await _get(session, discovery), type=_Discovery).jwks_uri
                published = msgspec.json.decode(await _get(session, url), type=_KeySet).keys
            keys = jwt.PyJWKSet([key for key in published if key.get("use", "sig") == "sig"]).keys
        except (aiohttp.ClientError, TimeoutError, ValueError, jwt.PyJWTError) as error:
            log.warning("could not fetch the OIDC issuer's keys", cause=f"{type(error).__name__}: {error}")
            return
        self._keys, self._fetched = {key.key_id: key for key in keys}, time.monotonic()
        if len(keys) == 1:  # A token need not name its key if there is only one.
            self._keys[None] = keys[0]


async def _get(session: aiohttp.ClientSession, url: str) -> bytes:
    if not is_protected_url(url):
        raise ValueError(f"{url} does not use https")
    async with session.get(url, raise_for_status=True, allow_redirects=False) as response:
        return await response.read()


def claim_values(claims: Mapping[str, object], name: str) -> set[str]:
    """A claim's text, or list of texts. Dots reach into objects, unless a claim has that very name."""
    value: object = claims
    for part in [name] if name in claims else name.split("."):
        value = value.get(part) if isinstance(value, Mapping) else None
    return {item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)}
