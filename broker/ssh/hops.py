"""Connecting through a chain of jump hosts, with the host key of each one verified.

Left to itself, asyncssh checks no key where the ssh config says `UserKnownHostsFile none`, and opens jump
hosts with options that its caller cannot set. So each hop is opened here, with a list of keys to trust.
"""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import asyncssh
from asyncssh.config import SSHClientConfig
from asyncssh.connection import _canonicalize_host
from asyncssh.known_hosts import SSHKnownHosts
from msgspec import Struct

KEEPALIVE = 5  # A silent connection is closed after four of these intervals.
MAX_HOPS = 10

_EVERY_HOP: dict[str, Any] = {
    "keepalive_interval": KEEPALIVE,
    "keepalive_count_max": 3,
    "preferred_auth": "publickey",
    "agent_forwarding": False,
    "request_pty": False,
    "encryption_algs": "^aes256-gcm@openssh.com",  # This cipher costs the worker the least CPU.
    # With either of these, a host could get in without a key from the known hosts.
    "gss_kex": False,
    "x509_trusted_certs": None,
}
_USER_FILES = ["~/.ssh/known_hosts", "~/.ssh/known_hosts2"]
_GLOBAL_FILES = ["/etc/ssh/ssh_known_hosts", "/etc/ssh/ssh_known_hosts2"]

# asyncssh skips the keywords that it does not know, and would let a revoked key in.
SSHClientConfig._handlers["revokedhostkeys"] = ("RevokedHostKeys", SSHClientConfig._set_string)


class Refused(Exception):
    """A host turned the login down, or could not prove who it is."""


class Hop(Struct):
    host: str
    options: dict[str, Any]  # for asyncssh, over what the ssh config says
    known_hosts: list[str]
    revoked: str | None
    identities: list[str]

    @property
    def files(self) -> list[str]:
        """The files in which a change could let a refused login through."""
        certificates = [f"{file}-cert.pub" for file in self.identities]
        return [*self.known_hosts, *self.identities, *certificates, *filter(None, [self.revoked])]


async def route(host: str, options: Mapping[str, Any]) -> list[Hop]:
    """The jump hosts in order, then the host. As with `ssh`, the jump hosts share only its `config`."""
    shared = {"config": options.get("config", ())}  # only this value makes asyncssh read ~/.ssh/config
    hop, jumps = await _resolve(host, {**options, **shared})
    hops = [hop]
    while jumps:
        if len(hops) > MAX_HOPS:
            raise ValueError(f"`ProxyJump` goes round in a loop, or through more than {MAX_HOPS} hosts")
        address = urlsplit("//" + jumps.pop().strip().removeprefix("ssh://"))
        if not address.hostname:
            raise ValueError("`ProxyJump` must be a list of [user@]host[:port]")
        given = {"username": address.username or (), "port": address.port or ()}
        hop, its_jumps = await _resolve(address.hostname, shared | given)
        hops.insert(0, hop)
        jumps = jumps or its_jumps  # only the first of a list is reached through its own jump hosts
    return hops


async def _resolve(host: str, options: Mapping[str, Any]) -> tuple[Hop, list[str]]:
    """What the ssh config says of one host, and the jump hosts that it names."""
    resolved = await asyncio.to_thread(asyncssh.SSHClientConnectionOptions, host=host, **options)
    first = resolved.config
    canonical, final = await _canonicalize_host(asyncio.get_running_loop(), resolved), first.has_match_final()
    if canonical or final:
        await asyncio.to_thread(
            resolved.update, host=canonical or host, reload=True, canonical=bool(canonical), final=final
        )

    def setting(name: str, default: object = None) -> Any:
        """As in OpenSSH, the second reading of the config only adds to the first."""
        return first.get(name, resolved.config.get(name, default))

    files = setting("UserKnownHostsFile", _USER_FILES) + setting("GlobalKnownHostsFile", _GLOBAL_FILES)
    hop = Hop(
        host=host,
        options=dict(options),
        known_hosts=[options["known_hosts"]] if "known_hosts" in options else files,
        revoked=setting("RevokedHostKeys"),
        identities=setting("IdentityFile", []),
    )
    jumps = setting("ProxyJump")
    return hop, jumps.split(",") if jumps else []


async def connect(hops: Sequence[Hop]) -> asyncssh.SSHClientConnection:
    """The connection to the last hop. Closing it closes those before it."""
    *jumps, hop = hops
    trusted = await asyncio.to_thread(_trusted_keys, hop)
    tunnel = await connect(jumps) if jumps else None
    try:
        options: dict[str, Any] = hop.options | _EVERY_HOP | {"known_hosts": trusted}
        connection = await asyncssh.connect(hop.host, tunnel=tunnel, **options)
    except BaseException as error:
        if tunnel:
            tunnel.close()
        if isinstance(error, asyncssh.PermissionDenied | asyncssh.HostKeyNotVerifiable):
            raise Refused(_refusal(hop, error)) from None
        raise
    connection.set_tunnel(tunnel)
    return connection


def _trusted_keys(hop: Hop) -> Callable[[str, str, int | None], tuple[Any, ...]]:
    known = SSHKnownHosts()
    for file in map(os.path.expanduser, hop.known_hosts):
        if os.access(file, os.R_OK):  # `ssh` too passes over a file that is missing
            known.load(Path(file).read_text(errors="replace"))
    revoked = _revoked_keys(hop.revoked) if hop.revoked else []

    def match(host: str, _address: str, port: int | None) -> tuple[Any, ...]:
        # By name alone, as in `ssh`. Otherwise a false DNS answer could lead to any other known host.
        keys, authorities, marked, *_ = known.match(host, "", port)
        return keys, authorities, [*marked, *revoked]

    return match


def _revoked_keys(file: str) -> Sequence[asyncssh.SSHKey]:
    path = Path(file).expanduser()
    if path.read_bytes().startswith(b"SSHKRL"):
        raise ValueError(f"`RevokedHostKeys` {file} is a binary revocation list; give a file of public keys")
    return asyncssh.read_public_key_list(path)


def _refusal(hop: Hop, error: asyncssh.Error) -> str:
    if isinstance(error, asyncssh.PermissionDenied):
        return (
            f"login refused: {error.reason}; check `user`, and that the key or certificate is current there"
        )
    if hop.known_hosts[:1] in ([], _GLOBAL_FILES[:1], [os.devnull]):
        place = "a file, and name that in `UserKnownHostsFile`, since the ssh config gives this host none"
    else:
        place = hop.known_hosts[0]
    return (
        f"the host key of {hop.host} is unknown or has changed ({error.reason}); check its fingerprint with "
        f"the site, then add it to {place}"
    )
