"""The keys and certificates to offer to a host, from files and from an agent."""

import asyncio
import copy
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import asyncssh
from asyncssh import SSHAgentClient, SSHCertificate, SSHKeyPair

from broker.ssh.route import Hop

_UNREADABLE = (OSError, asyncssh.KeyImportError, asyncssh.KeyEncryptionError)
_AGENT_TIMEOUT = 10


@dataclass
class Keys:
    pairs: list[SSHKeyPair]
    agent: SSHAgentClient | None
    problems: list[str]
    """Why key files were left out. As in `ssh` that is no error, but it may explain a refusal."""


@asynccontextmanager
async def load(hop: Hop) -> AsyncIterator[Keys]:
    """The agent's keys can sign only inside this context."""
    agent = SSHAgentClient(hop.agent) if hop.agent else None
    try:
        held: Sequence[SSHKeyPair] = []
        if agent:
            with suppress(ValueError, OSError):  # `ssh` too goes on without an agent that has gone.
                held = await asyncio.wait_for(agent.get_keys(), _AGENT_TIMEOUT)
        # Decrypting a key is slow by design.
        pairs, problems = await asyncio.to_thread(_choose, hop, held)
        yield Keys(pairs, agent if held else None, problems)
    finally:
        if agent:
            agent.close()


def files(hop: Hop) -> list[str]:
    """Return every file that may be read for this host's keys."""
    return [*hop.keys, *_certificate_files(hop), *filter(None, [hop.passphrase_file])]


def _certificate_files(hop: Hop) -> list[str]:
    return [*hop.certificates, *(f"{file.removesuffix('.pub')}-cert.pub" for file in hop.keys)]


def _choose(hop: Hop, held: Sequence[SSHKeyPair]) -> tuple[list[SSHKeyPair], list[str]]:
    """Servers allow only a few attempts, so the keys that are most likely to be meant come first."""
    named: list[SSHKeyPair] = []
    problems = []
    for file in hop.keys:
        public = _public_key(file)
        if in_agent := [pair for pair in held if _plain_key(pair) == public]:
            named += in_agent
        elif not hop.keys_are_defaults or Path(file).exists():
            try:
                named += _read_key(file, hop.passphrase_file)
            except ValueError as error:
                problems.append(str(error))
    certified = _with_certificates([*named, *held], _certificate_files(hop))
    others = list(held) if hop.other_agent_keys else []
    pairs = certified + (others + named if hop.keys_are_defaults else named + others)
    return list({pair.public_data: pair for pair in pairs}.values()), problems


def _plain_key(pair: SSHKeyPair) -> bytes:
    """An agent may hold a key together with its certificate, and then lists only the certificate."""
    if pair.has_cert:
        with suppress(asyncssh.KeyImportError):
            return asyncssh.public_key.decode_ssh_certificate(pair.public_data).key.public_data
    return pair.key_public_data


def _public_key(file: str) -> bytes | None:
    """The public half of a key in OpenSSH's format can be read without the passphrase."""
    for candidate in (file, f"{file}.pub"):
        with suppress(*_UNREADABLE):
            return asyncssh.read_public_key(candidate).public_data
    return None


def _read_key(file: str, passphrase_file: str | None) -> Sequence[SSHKeyPair]:
    """Raises a ValueError that says what to mend."""
    try:
        try:
            key = asyncssh.read_private_key(file)
        except asyncssh.KeyImportError as error:
            if not str(error).startswith("Passphrase"):
                raise
            if not passphrase_file:
                raise asyncssh.KeyImportError(
                    "it has a passphrase, so add it to an agent or set `passphrase_file`"
                ) from None
            passphrase = Path(passphrase_file).read_text("utf-8-sig").partition("\n")[0]
            key = asyncssh.read_private_key(file, passphrase)
    except OSError as error:
        raise ValueError(f"cannot read {error.filename}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{passphrase_file} is not UTF-8 text") from None
    except (asyncssh.KeyImportError, asyncssh.KeyEncryptionError) as error:
        raise ValueError(f"cannot use the key {file}: {error}") from None
    return asyncssh.load_keypairs([key])


def _with_certificates(pairs: Sequence[SSHKeyPair], certificate_files: Iterable[str]) -> list[SSHKeyPair]:
    certificates: list[SSHCertificate] = []
    for file in certificate_files:
        with suppress(*_UNREADABLE):
            certificates.append(asyncssh.read_certificate(file))
    by_key = {pair.key_public_data: pair for pair in pairs}
    certified = []
    for certificate in certificates:
        if pair := by_key.get(certificate.key.public_data):
            certified.append(copy.copy(pair))
            certified[-1].set_certificate(certificate)
    return certified
