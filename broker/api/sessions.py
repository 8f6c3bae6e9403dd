"""Keeping a browser's token for it, so that no script in the browser can read the token.

The browser holds a random secret. The database holds the secret's hash, and the token encrypted with the
secret, so neither of them gives the token away by itself. Each call is checked with the token as if it had
been sent, which is why a session works on any worker and ends with its token.
"""

import base64
import hashlib
import secrets
import time

from cryptography.fernet import Fernet

from broker.api.calls import Caller
from broker.api.turns import FairQueries
from broker.config import token_hash
from broker.database import sessions
from broker.database.engine import Database
from broker.messages.states import Code, Refusal

LIFETIME = 7 * 86400
# Until a session has been found, its tenant is not known. So these look-ups share one line.
_ANYONE = Caller("")


class Sessions:
    def __init__(self, database: Database, fair: FairQueries) -> None:
        self._database, self._fair = database, fair

    async def begin(self, token: str, expires: float) -> str:
        """Return the secret of a new session. The token must have been checked."""
        secret, now = secrets.token_urlsafe(32), time.time()
        sealed, until = _cipher(secret).encrypt(token.encode(errors="replace")), min(expires, now + LIFETIME)
        await self._database.write(sessions.add, token_hash(secret), token_hash(token), sealed, now, until)
        return secret

    async def token(self, secret: str) -> str:
        """Raises a Refusal."""
        sealed = await self._fair.look_up(_ANYONE, sessions.token, token_hash(secret), time.time())
        if sealed is None:
            raise Refusal(Code.UNAUTHENTICATED, "the session has ended; sign in again")
        return _cipher(secret).decrypt(sealed).decode()

    async def end(self, secret: str) -> None:
        # Looking first keeps a caller who has no session from causing a write.
        if await self._fair.look_up(_ANYONE, sessions.token, token_hash(secret), time.time()):
            await self._database.write(sessions.remove, token_hash(secret))


def _cipher(secret: str) -> Fernet:
    """The prefix makes the key differ from the hash that the database has."""
    return Fernet(base64.urlsafe_b64encode(hashlib.sha256(f"session key {secret}".encode()).digest()))
