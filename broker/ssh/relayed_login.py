"""A login whose prompts are answered by an operator on another machine, through `hpc-broker login`.

The messages pass through RabbitMQ, so the answers are encrypted (HPKE, RFC 9180) to a key that the worker
makes for one login and keeps only in memory. Each message may be sent twice without harm.
"""

import asyncio
from contextlib import suppress

import msgspec
import structlog
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from msgspec import Struct

from broker.messages.states import Code, Refusal
from broker.ssh.authentication import Challenge
from broker.ssh.login import SshError
from broker.ssh.pool import ShellPool

log = structlog.get_logger()

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
# Answers are padded to a multiple of this, so that a message does not show the length of a password.
_PADDING = 256
# A login that an operator has walked away from is dropped after this long.
_TIMEOUT = 600
# The worker replies after this long at the latest, so that the command can tell a slow login from no worker.
_REPLY_WITHIN = 5


class BeginLogin(Struct, frozen=True):
    login_id: str


class AnswerLogin(Struct, frozen=True):
    login_id: str
    step: int
    encrypted: bytes


class CancelLogin(Struct, frozen=True):
    login_id: str


class LoginStep(Struct, frozen=True):
    """If it is not `done` and has no challenge, the worker is still busy, so send the message again."""

    done: bool = False
    was_logged_in: bool = False
    challenge: Challenge | None = None
    number: int = 0
    public_key: bytes = b""


def answer(login_id: str, step: LoginStep, answers: list[str]) -> AnswerLogin:
    """Return the message that carries these answers, which only the worker that asked can read."""
    plain = msgspec.json.encode(answers)
    plain += b" " * (-len(plain) % _PADDING)
    key = X25519PublicKey.from_public_bytes(step.public_key)
    return AnswerLogin(login_id, step.number, _SUITE.encrypt(plain, key, _context(login_id, step.number)))


def _context(login_id: str, step: int) -> bytes:
    """This binds answers to their prompts, so that they cannot be replayed for others."""
    return f"hpc-broker login {login_id} {step}".encode()


class _Attempt:
    def __init__(self, login_id: str, site: str, shells: ShellPool) -> None:
        self.id = login_id
        self._key: X25519PrivateKey | None = X25519PrivateKey.generate()
        self._asked = 0
        self._open: tuple[LoginStep, asyncio.Future[list[str]]] | None = None
        self._news = asyncio.Event()
        self.task = asyncio.create_task(self._log_in(site, shells))
        self.task.add_done_callback(self._ended)

    async def _log_in(self, site: str, shells: ShellPool) -> str | None:
        """Return why it failed, if it did."""
        try:
            async with asyncio.timeout(_TIMEOUT):
                await shells.log_in(self._ask)
        except (SshError, TimeoutError) as error:
            cause = str(error) or f"the login was not finished within {_TIMEOUT} s"
            log.warning("an operator's login failed", site=site, cause=cause)
            return cause
        log.info("an operator has logged in", site=site)
        return None

    def _ended(self, _: object) -> None:
        self._key = self._open = None
        self._news.set()

    async def _ask(self, challenge: Challenge) -> list[str]:
        assert self._key
        self._asked += 1
        public_key = self._key.public_key().public_bytes_raw()
        answers: asyncio.Future[list[str]] = asyncio.get_running_loop().create_future()
        self._open = LoginStep(challenge=challenge, number=self._asked, public_key=public_key), answers
        self._news.set()
        return await answers

    def receive(self, message: AnswerLogin) -> None:
        if not (self._key and self._open) or message.step != self._asked or self._open[1].done():
            return
        try:
            plain = _SUITE.decrypt(message.encrypted, self._key, _context(self.id, message.step))
        except InvalidTag:
            raise Refusal(Code.INVALID, "the answers were not encrypted for this login") from None
        self._open[1].set_result(msgspec.json.decode(plain, type=list[str]))
        self._open = None
        self._news.clear()

    async def next_step(self) -> LoginStep:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._news.wait(), _REPLY_WITHIN)
        if not self.task.done():
            return self._open[0] if self._open else LoginStep()
        if cause := "the login was cancelled" if self.task.cancelled() else self.task.result():
            raise Refusal(Code.UNAVAILABLE, cause)
        return LoginStep(done=True)


class RelayedLogin:
    """The worker's side of an interactive login.

    It outlives the site's services, so that an operator need not log in again when they restart.
    """

    def __init__(self, site: str, shells: ShellPool) -> None:
        self._site, self._shells = site, shells
        self._attempt: _Attempt | None = None

    @property
    def binds_site(self) -> bool:
        """Whether this worker has, or is getting, a connection that no other worker could open."""
        connection = self._shells.connection
        in_progress = self._attempt is not None and not self._attempt.task.done()
        return connection.interactive and (connection.is_open or in_progress)

    async def begin(self, _tenant: str, message: BeginLogin) -> LoginStep:
        if not self._shells.connection.interactive:
            raise Refusal(Code.UNSUPPORTED, f"{self._site} is not `interactive` in its worker's settings")
        if not self._attempt or self._attempt.id != message.login_id:
            if not self._shells.needs_login:
                return LoginStep(done=True, was_logged_in=True)
            self.stop()  # An earlier command may have been killed at its prompt.
            self._attempt = _Attempt(message.login_id, self._site, self._shells)
        return await self._attempt.next_step()

    async def answer(self, _tenant: str, message: AnswerLogin) -> LoginStep:
        if not self._attempt or self._attempt.id != message.login_id:
            raise Refusal(
                Code.CONFLICT, "another login has begun meanwhile, or the site has moved to another worker"
            )
        self._attempt.receive(message)
        return await self._attempt.next_step()

    async def cancel(self, _tenant: str, message: CancelLogin) -> LoginStep:
        if self._attempt and self._attempt.id == message.login_id:
            self.stop()
        return LoginStep(done=True)

    def stop(self) -> None:
        """Drop the login that is in progress, if there is one."""
        if self._attempt:
            self._attempt.task.cancel()
