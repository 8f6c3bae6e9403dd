"""Connecting through a chain of jump hosts, with the host key of each one verified.

Left to itself, asyncssh checks no key where the ssh config says `UserKnownHostsFile none`, and opens jump
hosts with options that its caller cannot set. So each hop is opened here, with a list of keys to trust.
"""

import asyncio
import os
import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import asyncssh
from asyncssh import encryption, kex, mac, public_key
from asyncssh.known_hosts import SSHKnownHosts

from broker.ssh import authentication, keys
from broker.ssh.authentication import Operator
from broker.ssh.programs import last_words
from broker.ssh.proxy import Proxy
from broker.ssh.route import GLOBAL_KNOWN_HOSTS, Hop

CONNECT_TIMEOUT = 20
KEEPALIVE = 5
# A silent connection is closed after this long. One that took an operator to open is worth a longer wait.
_SILENCE = 20
_SILENCE_WITH_OPERATOR = 300
_CHEAPEST_CIPHER = "aes256-gcm@openssh.com"

_EVERY_HOP: dict[str, Any] = {
    "config": None,  # `ssh -G` has read it.
    "client_keys": None,  # `authentication.Client` offers them.
    "preferred_auth": "publickey,keyboard-interactive,password",
    "login_timeout": 0,
    "keepalive_interval": KEEPALIVE,
    "agent_forwarding": False,
    "request_pty": False,
    # With either of these, a host could get in without a key from the known hosts.
    "gss_kex": False,
    "x509_trusted_certs": None,
}
_KEY_ALGORITHMS = public_key.get_certificate_algs() + public_key.get_public_key_algs()
# For each keyword of the ssh config, this gives asyncssh's option and the algorithms that it has.
_ALGORITHMS = {
    "ciphers": ("encryption_algs", encryption.get_encryption_algs()),
    "macs": ("mac_algs", mac.get_mac_algs()),
    "kexalgorithms": ("kex_algs", kex.get_kex_algs()),
    "hostkeyalgorithms": ("server_host_key_algs", _KEY_ALGORITHMS),
    "pubkeyacceptedalgorithms": ("pubkey_signature_algs", _KEY_ALGORITHMS),
    "casignaturealgorithms": ("ca_signature_algs", public_key.get_ca_signature_algs()),
}


class Unreachable(Exception):
    """No login was attempted or it timed out, so the host has refused nothing."""


class Untrusted(Exception):
    """A host could not prove who it is."""


class Refused(Exception):
    """A host turned us away during authentication."""


async def connect(hops: Sequence[Hop], operator: Operator | None = None) -> asyncssh.SSHClientConnection:
    """Return the connection to the last hop. Closing it closes those before it."""
    *jumps, hop = hops
    trusted = await asyncio.to_thread(_trusted_keys, hop)
    async with keys.load(hop) as offered:
        if offered.problems and not offered.pairs and not operator:
            # A login without a key would fail, and count towards a ban.
            raise Unreachable("; ".join(offered.problems))
        tunnel: Any = (
            await connect(jumps, operator) if jumps else hop.proxy_command and Proxy(hop.proxy_command)
        )
        timeout = asyncio.timeout(CONNECT_TIMEOUT)
        client = authentication.Client(hop, offered, operator, timeout)
        silence = _SILENCE_WITH_OPERATOR if operator else _SILENCE
        try:
            async with timeout:
                connection = await asyncssh.connect(
                    hop.address,
                    hop.port,
                    tunnel=tunnel,
                    known_hosts=trusted,
                    client_factory=lambda: client,
                    keepalive_count_max=silence // KEEPALIVE - 1,
                    **_EVERY_HOP | _options(hop),
                )
        except BaseException as error:
            if tunnel:
                tunnel.close()
            if isinstance(tunnel, Proxy) and tunnel.last_words:
                error.add_note(f"`ProxyCommand` said: {tunnel.last_words}")
            if isinstance(error, OSError | asyncssh.Error):
                raise _explain(error, hop, client, offered) from None
            raise
    if tunnel:
        connection.set_tunnel(tunnel)
    return connection


def _options(hop: Hop) -> dict[str, Any]:
    """Translate the ssh config into asyncssh's options."""
    families = {"inet": socket.AF_INET, "inet6": socket.AF_INET6}
    source = hop.setting("bindaddress")
    options: dict[str, Any] = {
        "username": hop.user,
        "host_key_alias": hop.setting("hostkeyalias"),
        "family": families.get(hop.setting("addressfamily") or "", socket.AF_UNSPEC),
        "local_addr": (source, 0) if source else None,
        "public_key_auth": hop.setting("pubkeyauthentication") not in ("false", "no"),
        "compression_algs": ["zlib@openssh.com", "none"] if hop.setting("compression") == "yes" else ["none"],
        "env": hop.settings.get("setenv", []),
        # Most systems send the locale, but the worker's must not change how schedulers and jobs write.
        "send_env": [
            name for name in hop.settings.get("sendenv", []) if not name.startswith(("LANG", "LC_"))
        ],
        "encryption_algs": f"^{_CHEAPEST_CIPHER}",
    }
    for keyword, (option, known) in _ALGORITHMS.items():
        if listed := hop.setting(keyword):
            usable = [name for name in listed.split(",") if name.encode() in known]
            options[option] = sorted(usable, key=lambda name: name != _CHEAPEST_CIPHER)
    return options


def _trusted_keys(hop: Hop) -> Callable[[str, str, int | None], tuple[Any, ...]]:
    known = SSHKnownHosts()
    for file in hop.known_hosts:
        if os.access(file, os.R_OK):  # `ssh` too passes over a file that is missing.
            known.load(Path(file).read_text(errors="replace"))
    revoked = _revoked_keys(hop.revoked) if hop.revoked else []

    def match(host: str, _address: str, port: int | None) -> tuple[Any, ...]:
        # By name alone, as in `ssh`. Otherwise a false DNS answer could lead to any other known host.
        trusted, authorities, marked, *_ = known.match(host, "", port)
        return trusted, authorities, [*marked, *revoked]

    return match


def _revoked_keys(file: str) -> Sequence[asyncssh.SSHKey]:
    if Path(file).read_bytes().startswith(b"SSHKRL"):
        raise ValueError(f"`RevokedHostKeys` {file} is a binary revocation list; give a file of public keys")
    return asyncssh.read_public_key_list(file)


def _explain(error: Exception, hop: Hop, client: authentication.Client, offered: keys.Keys) -> Exception:
    if isinstance(error, asyncssh.HostKeyNotVerifiable):
        return Untrusted(_untrusted(hop, error))
    if not client.began or isinstance(error, TimeoutError):
        return Unreachable(
            "; ".join([last_words(str(error)) or "timed out", *getattr(error, "__notes__", [])])
        )
    if isinstance(error, OSError | asyncssh.ConnectionLost):
        # This is how sshd turns away a locked or expired account, after it has sent PAM's words as a banner.
        # A network fault looks the same, but a minute's pause costs less than a ban.
        said = f", after saying: {last_words(client.banner)}" if client.banner.strip() else ""
        return Refused(f"login refused: {hop.name} closed the connection during authentication{said}")
    if client.unanswered:
        remedy = f"it asks {client.unanswered!r}, so set `interactive = true` and run `hpc-broker login`"
    elif client.answered:
        remedy = "the answers were not accepted"
    else:
        remedy = "check `user`, and that the key or certificate is current there"
        if len(offered.pairs) > 2:
            remedy += f"; there are {len(offered.pairs)} keys to offer, so name the right one in `key`"
        if client.offers_prompts:
            remedy += "; if the site requires a password, set `interactive = true`"
    return Refused("; ".join([f"login refused: {last_words(str(error))}", *offered.problems, remedy]))


def _untrusted(hop: Hop, error: asyncssh.Error) -> str:
    if hop.known_hosts[:1] in ([], GLOBAL_KNOWN_HOSTS[:1], [os.devnull]):
        place = "a file, and name that in `UserKnownHostsFile`, since the ssh config gives this host none"
    else:
        place = hop.known_hosts[0]
    return (
        f"the host key of {hop.name} is unknown or has changed ({error.reason}); check its fingerprint with "
        f"the site, then add it to {place}"
    )
