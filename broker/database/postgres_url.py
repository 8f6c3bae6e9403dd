"""Reading a PostgreSQL URL as `psql` would, and deciding whether its server must prove who it is.

The default of asyncpg, as of libpq, is to trust any server and to fall back to plain text. Here a server on
another machine is verified, unless `sslmode` says otherwise.
"""

import configparser
import ipaddress
import os
import ssl
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from broker.config import ConfigError

_VERIFY = "verify-full"
# asyncpg would send each of libpq's options that it does not know to the server, which would refuse it.
_READ_HERE = {"host", "hostaddr", "port", "dbname", "user", "password", "connect_timeout", "channel_binding"}
# The broker has its own liveness check, always wants the primary, and needs none of the others.
_IGNORED = {
    "keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count", "tcp_user_timeout",
    "target_session_attrs", "load_balance_hosts", "fallback_application_name", "client_encoding",
    "sslcompression", "sslsni", "gssencmode", "gssdelegation",
}  # fmt: skip
# Going on without these would be less safe than the URL asks for.
_UNSUPPORTED = {"require_auth", "requirepeer", "requiressl", "sslcertmode", "sslcrldir", "replication"}


class Server(NamedTuple):
    host: str
    port: int | None


class PostgresUrl:
    def __init__(self, url: str) -> None:
        """Raises a ConfigError for an option that cannot be honoured."""
        try:
            parts = urlsplit(url)
        except ValueError:
            raise ConfigError(
                "database_url: its hosts cannot be read; list several IPv6 addresses as `?host=::1,::2`"
            ) from None
        self._base, self._query = url.partition("?")[0], dict(parse_qsl(parts.query))
        login, at, hosts = parts.netloc.rpartition("@")
        user, colon, _ = login.partition(":")
        # The URL as it may be shown: no password, and no options.
        self.address = f"{parts.scheme}://{user}{colon and ':***'}{at}{hosts}{parts.path}"
        self._check_options()
        # If there are none, asyncpg finds them in the service file or the environment.
        self.servers = self._servers(hosts)
        self.connect_timeout = _integer("connect_timeout", self._option("connect_timeout"))

    def _check_options(self) -> None:
        query = self._query
        if query.get("ssl") == "true":  # libpq takes this from JDBC's URLs.
            query.setdefault("sslmode", "require")
            del query["ssl"]
        refused = sorted(query.keys() & _UNSUPPORTED)
        if query.get("gssencmode") == "require":
            refused.append("gssencmode=require")
        if query.keys() >= {"host", "hostaddr"}:
            refused.append("hostaddr beside host")
        if refused:
            raise ConfigError(f"{self.address}: the broker does not support {refused[0]}")

    def _servers(self, authority: str) -> list[Server]:
        named = [_split(one) for one in authority.split(",") if one]
        if listed := self._query.get("hostaddr") or self._query.get("host"):
            if named and "hostaddr" in self._query:
                raise ConfigError(f"{self.address}: the broker does not support hostaddr beside a host")
            only_port = named[0].port if len(named) == 1 else None
            named = [Server(host, port or only_port) for host, port in map(_split, listed.split(","))]
        if named and (listed := self._query.get("port")):
            ports = [_integer("port", port) for port in listed.split(",")]
            if len(ports) not in (1, len(named)):
                raise ConfigError(f"{self.address}: give one port, or one for each host")
            named = [Server(one.host, ports[number % len(ports)]) for number, one in enumerate(named)]
        return named

    @property
    def remote(self) -> bool:
        """Whether any of the hosts is neither loopback nor a Unix socket."""
        servers = self.servers or map(_split, (self._option("host") or "localhost").split(","))
        return not all(_local(server.host) for server in servers)

    @property
    def verified_by_default(self) -> bool:
        return self.remote and not self._option("sslmode")

    @property
    def verified(self) -> bool:
        """asyncpg has no channel binding. Verifying the certificate keeps out the same impostors."""
        asked = self._option("sslmode") == _VERIFY or self._option("channel_binding") == "require"
        return asked or self.verified_by_default

    def arguments(self, server: Server | None = None) -> dict[str, Any]:
        """For `asyncpg.connect`, which reads the remaining options itself."""
        query = {name: value for name, value in self._query.items() if name not in _READ_HERE | _IGNORED}
        tls = None
        if self.verified:
            query["sslmode"] = _VERIFY
            authority = self._option("sslrootcert")
            personal = os.path.exists(os.path.expanduser("~/.postgresql/root.crt"))
            if authority == "system" or not (authority or personal):
                # asyncpg sends a client certificate only if the authorities are given as a file, and some
                # systems keep them in a directory alone.
                if bundle := ssl.get_default_verify_paths().cafile:
                    query["sslrootcert"] = bundle
                else:
                    tls = ssl.create_default_context()
        return {
            "dsn": f"{self._base}?{urlencode(query)}",
            "ssl": tls,
            "host": (server and server.host) or None,
            "port": server.port if server else _integer("port", self._query.get("port")),
            "database": self._query.get("dbname"),
            "user": self._query.get("user"),
            "password": self._query.get("password"),
            "target_session_attrs": "any" if server else "read-write",
        }

    def _option(self, name: str) -> str | None:
        """From the URL, else from the service that it names, else from the environment."""
        services = configparser.ConfigParser()
        if service := self._query.get("service", ""):
            services.read(os.environ.get("PGSERVICEFILE", os.path.expanduser("~/.pg_service.conf")))
        return (
            self._query.get(name)
            or services.get(service, name, fallback=None)
            or os.environ.get("PGCHANNELBINDING" if name == "channel_binding" else f"PG{name.upper()}")
        )


def _integer(name: str, text: str | None) -> int | None:
    try:
        return int(text) if text else None
    except ValueError:
        raise ConfigError(f"the PostgreSQL URL's {name} must be a whole number") from None


def _split(server: str) -> Server:
    host, colon, port = server.rpartition(":")
    bare_ipv6 = ":" in host and not host.endswith("]")
    if not colon or bare_ipv6:
        host, port = server, ""
    return Server(unquote(host).strip("[]"), _integer("port", port))


def _local(host: str) -> bool:
    """Names are not looked up, since DNS is one of the things that verification guards against."""
    try:
        return host.startswith("/") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
