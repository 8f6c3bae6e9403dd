"""Our side of the authentication with one host: offering keys, and passing prompts to an operator."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

import asyncssh
from msgspec import Struct

from broker.ssh.keys import Keys
from broker.ssh.programs import last_words
from broker.ssh.route import Hop

# As with `ssh`, an operator who mistypes is asked again, up to this many times in all.
_ROUNDS = 3
# An answer may make the server wait for an approval on a phone.
_TIMEOUT_AFTER_ANSWER = 120


class Prompt(Struct, frozen=True):
    text: str
    echo: bool  # Whether the answer may be shown as it is typed.


class Challenge(Struct, frozen=True):
    """What a server asks. It may have no prompts, and only something to say."""

    host: str
    instructions: str
    prompts: list[Prompt]


# Returns one answer for each prompt.
Operator = Callable[[Challenge], Awaitable[list[str]]]


class Client(asyncssh.SSHClient):
    """It also records how far the authentication got, which tells a refusal from an outage."""

    def __init__(self, hop: Hop, keys: Keys, operator: Operator | None, timeout: asyncio.Timeout) -> None:
        self._hop, self._keys, self._operator, self._timeout = hop, keys, operator, timeout
        self.began = False
        self.banner = ""
        self.unanswered: str | None = None  # What the server asked when there was no operator.
        self.offers_prompts = False
        self.answered = False
        self._key_requests = 0
        self._rounds = 0
        self._banner_shown = False

    def connection_made(self, conn: asyncssh.SSHClientConnection) -> None:
        self._connection = conn

    def begin_auth(self, username: str) -> None:
        self.began = True

    def auth_banner_received(self, msg: str, lang: str) -> None:
        self.banner, self._banner_shown = msg, False

    async def public_key_auth_requested(self) -> Sequence[asyncssh.SSHKeyPair] | None:
        """asyncssh asks a second time only when it has offered every key."""
        self._key_requests += 1
        if self._key_requests > 1:
            return None
        if self._keys.agent:
            # A key that was added with `ssh-add -h` signs only once the agent knows which host this is.
            await self._connection._bind_agent(self._keys.agent)
        return self._keys.pairs

    def kbdint_auth_requested(self) -> str | None:
        self.offers_prompts = True
        if self._operator:
            return "" if self._another_round() else None
        # The server has accepted a key and wants more. Sites often exempt service accounts at this step.
        key_accepted = self._key_requests == 1 and self._keys.pairs
        return "" if key_accepted and not self.unanswered and self._another_round(1) else None

    async def kbdint_challenge_received(
        self, name: str, instructions: str, lang: str, prompts: Sequence[tuple[str, bool]]
    ) -> list[str] | None:
        words = "\n".join(filter(None, [name, instructions]))
        if self._operator and (prompts or words):
            return await self._ask(self._operator, words, [Prompt(*prompt) for prompt in prompts])
        if prompts:
            self.unanswered = last_words(prompts[0][0])
            return None
        return []

    async def password_auth_requested(self) -> str | None:
        self.offers_prompts = True
        if not self._operator or not self._another_round():
            return None
        prompt = Prompt(f"{self._hop.user}@{self._hop.name}'s password: ", echo=False)
        return (await self._ask(self._operator, "", [prompt]))[0]

    def _another_round(self, most: int = _ROUNDS) -> bool:
        self._rounds += 1
        return self._rounds <= most

    async def _ask(self, operator: Operator, instructions: str, prompts: list[Prompt]) -> list[str]:
        if not self._banner_shown:
            instructions, self._banner_shown = self.banner + instructions, True
        self._timeout.reschedule(None)
        answers = await operator(Challenge(self._hop.name, instructions, prompts))
        self.answered |= bool(prompts)
        self._timeout.reschedule(asyncio.get_running_loop().time() + _TIMEOUT_AFTER_ANSWER)
        return answers
