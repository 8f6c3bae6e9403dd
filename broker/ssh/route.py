"""Which hosts a login passes through, and with which settings.

OpenSSH reads its own config files, with `ssh -G`, so that they mean to us exactly what they mean to `ssh`.
"""

import hashlib
import os
import pwd
import re
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote, urlsplit

from msgspec import Struct

from broker.config import Cluster
from broker.ssh import programs

MAX_HOPS = 10
USER_CONFIG = "~/.ssh/config"
SYSTEM_CONFIG = "/etc/ssh/ssh_config"
GLOBAL_KNOWN_HOSTS = ["/etc/ssh/ssh_known_hosts", "/etc/ssh/ssh_known_hosts2"]
_USER_KNOWN_HOSTS = ["~/.ssh/known_hosts", "~/.ssh/known_hosts2"]
_USUAL_KEYS = [f"~/.ssh/id_{kind}" for kind in ("rsa", "ecdsa", "ecdsa_sk", "ed25519", "ed25519_sk")]
# `Match exec` and `CanonicalizeHostname` can make `ssh -G` slow.
_RESOLVE_TIMEOUT = 20


class Hop(Struct, kw_only=True):
    """A login node or a jump host. Its paths and its command need no further expansion."""

    name: str  # This is the name that the settings or `ProxyJump` use, which may be an alias.
    address: str
    port: int
    user: str
    proxy_command: str | None
    jumps: list[str]
    known_hosts: list[str]
    revoked: str | None
    keys: list[str]
    keys_are_defaults: bool
    certificates: list[str]
    agent: str | None
    other_agent_keys: bool  # Whether the agent's keys that are not in `keys` may be offered too.
    passphrase_file: str | None = None
    settings: dict[str, list[str]]  # This is all that `ssh -G` printed, by keyword.

    def setting(self, keyword: str) -> str | None:
        return _first(self.settings, keyword)


async def find(cluster: Cluster, host: str) -> list[Hop]:
    """Return the jump hosts in order, and then the login node. Raises ValueError."""
    with _config_arguments(cluster.ssh_config) as config:
        hops = [await _resolve(config, host, cluster.user, cluster.port)]
        jumps = hops[0].jumps
        while jumps:
            if len(hops) > MAX_HOPS:
                raise ValueError(f"`ProxyJump` goes round in a loop, or through more than {MAX_HOPS} hosts")
            *jumps, last = jumps
            address = urlsplit("//" + last.removeprefix("ssh://"))
            name = re.sub(r"^.*@|:\d+$|[\[\]]", "", address.netloc)  # `hostname` would lose the letter case.
            hops.insert(0, await _resolve(config, name, unquote(address.username or ""), address.port))
            jumps = jumps or hops[0].jumps  # Only the first of a list is reached through its own jump hosts.
    _apply_cluster_settings(cluster, hops)
    return hops


def _apply_cluster_settings(cluster: Cluster, hops: list[Hop]) -> None:
    """`key` and `known_hosts` replace what the ssh config says of the login node, and add to the others'."""
    *jumps, node = hops
    if cluster.known_hosts:
        node.known_hosts = [os.path.expanduser(cluster.known_hosts)]
        for hop in jumps:
            hop.known_hosts = hop.known_hosts + node.known_hosts
    if cluster.key:
        # Each of the agent's other keys would count as a failed attempt.
        node.keys, node.keys_are_defaults = [os.path.expanduser(cluster.key)], False
        node.other_agent_keys = False
        for hop in jumps:
            hop.keys = node.keys + hop.keys if hop.keys_are_defaults else hop.keys + node.keys
    for hop in hops:
        hop.passphrase_file = cluster.passphrase_file and os.path.expanduser(cluster.passphrase_file)


@contextmanager
def _config_arguments(named: str | None) -> Iterator[list[str] | None]:
    """Yield the arguments that make `ssh` read the right files, or None if there is no file to read."""
    usual = [file for file in (os.path.expanduser(USER_CONFIG), SYSTEM_CONFIG) if os.access(file, os.R_OK)]
    if named == "none" or not (named or usual):
        yield None
    elif not shutil.which("ssh"):
        raise ValueError(
            f"{named or usual[0]} is read with `ssh`, which is not installed; install the OpenSSH client, "
            'or set `ssh_config = "none"`'
        )
    elif named:
        yield ["-F", os.path.expanduser(named)]
    elif Path.home() == Path(_passwd_home()):
        yield []
    else:
        # `ssh` takes the home directory from the password file, but a service is often given its own $HOME.
        with tempfile.NamedTemporaryFile("w") as both:
            both.writelines(f'Include "{file}"\n' for file in usual)
            both.flush()
            yield ["-F", both.name]


async def _resolve(config: list[str] | None, name: str, user: str | None, port: int | None) -> Hop:
    settings: dict[str, list[str]] = {}
    if config is not None:
        given = [*(["-l", user] if user else []), *(["-p", str(port)] if port else [])]
        try:
            printed = await programs.run(["ssh", "-TG", *config, *given, "--", name], _RESOLVE_TIMEOUT)
        except programs.ProgramFailed as error:
            raise ValueError(f"the ssh config cannot be read: {error}") from None
        for line in printed.splitlines():
            keyword, _, value = line.partition(" ")
            settings.setdefault(keyword, []).append(value)
    return _hop(name, user, port, settings)


def _hop(name: str, user: str | None, port: int | None, settings: dict[str, list[str]]) -> Hop:
    address, port = _first(settings, "hostname") or name, int(_first(settings, "port") or port or 22)
    user = _first(settings, "user") or user or _local_user()
    tokens = _tokens(name, address, port, user, settings)

    def path(text: str) -> str:
        return os.path.expanduser(os.path.expandvars(_expand(text, tokens)))

    keys = settings.get("identityfile", _USUAL_KEYS)
    agent = settings.get("identityagent", ["SSH_AUTH_SOCK"])[0]
    command, jumps = _first(settings, "proxycommand"), _first(settings, "proxyjump")
    revoked = _first(settings, "revokedhostkeys")
    return Hop(
        name=name,
        address=address,
        port=port,
        user=user,
        proxy_command=command and _expand(command, tokens),
        jumps=_expand(jumps, tokens).split(",") if jumps else [],
        known_hosts=_known_hosts(settings),
        revoked=revoked and path(revoked),
        keys=[path(key) for key in keys if key.lower() != "none"],
        keys_are_defaults=set(_USUAL_KEYS) <= set(keys),
        certificates=[path(file) for file in settings.get("certificatefile", [])],
        agent={"SSH_AUTH_SOCK": os.environ.get(agent), "none": None}.get(agent, os.path.expandvars(agent)),
        other_agent_keys=_first(settings, "identitiesonly") != "yes",
        settings=settings,
    )


def _first(settings: dict[str, list[str]], keyword: str) -> str | None:
    value = settings.get(keyword, ["none"])[0]
    return None if value.lower() == "none" else value


def _known_hosts(settings: dict[str, list[str]]) -> list[str]:
    files: list[str] = []
    for keyword, usual in (
        ("userknownhostsfile", _USER_KNOWN_HOSTS),
        ("globalknownhostsfile", GLOBAL_KNOWN_HOSTS),
    ):
        value = _first(settings, keyword)
        if keyword not in settings or value == " ".join(usual).replace("~", _passwd_home().rstrip("/")):
            files += usual  # `ssh` has expanded the `~` of its defaults, but not by $HOME.
        elif value:
            files += re.split(r" (?=[/~.])", value)  # The names are not quoted, and may contain spaces.
    return [os.path.expanduser(file) for file in files]


def _tokens(name: str, address: str, port: int, user: str, settings: dict[str, list[str]]) -> dict[str, str]:
    """The tokens of ssh_config(5). `ssh -G` leaves them in the names of keys and in proxy settings."""
    local, jump = socket.gethostname(), (_first(settings, "proxyjump") or "").rpartition(",")[2]
    return {
        "%": "%",
        "C": hashlib.sha1(f"{local}{address}{port}{user}".encode(), usedforsecurity=False).hexdigest(),
        "d": os.path.expanduser("~"),
        "h": address,
        "i": str(os.getuid()),
        "j": jump,
        "k": _first(settings, "hostkeyalias") or name,
        "L": local.partition(".")[0],
        "l": local,
        "n": name,
        "p": str(port),
        "r": user,
        "u": _local_user(),
    }


def _expand(text: str, tokens: dict[str, str]) -> str:
    return re.sub("%(.)", lambda token: tokens.get(token[1], token[0]), text)


def _passwd_entry() -> pwd.struct_passwd | None:
    """A container may run under a user id that has no entry."""
    try:
        return pwd.getpwuid(os.getuid())
    except KeyError:
        return None


def _passwd_home() -> str:
    return entry.pw_dir if (entry := _passwd_entry()) else ""


def _local_user() -> str:
    return entry.pw_name if (entry := _passwd_entry()) else os.environ.get("USER", "")
