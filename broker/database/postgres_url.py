"""Reading a PostgreSQL URL, and deciding whether its server must prove who it is.

The default of asyncpg, as of libpq, is to trust any server and to fall back to plain text. Here a server on
another machine is verified, unless `sslmode` says otherwise.
"""

import configparser
import ipaddress
import os
import ssl
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

_VERIFY = "verify-full"


class PostgresUrl:
    def __init__(self, url: str) -> None:
        self._base, parts = url.partition("?")[0], urlsplit(url)
        self._query = dict(parse_qsl(parts.query))
        login, at, self._hosts = parts.netloc.rpartition("@")
        user, colon, _ = login.partition(":")
        # The URL as it may be shown: no password, and no options.
        self.address = f"{parts.scheme}://{user}{colon and ':***'}{at}{self._hosts}{parts.path}"

    @property
    def remote(self) -> bool:
        """Whether any of the hosts is neither loopback nor a Unix socket."""
        hosts = unquote(self._hosts) or self._option("host") or "localhost"
        return not all(map(_local, hosts.split(",")))

    @property
    def verified_by_default(self) -> bool:
        return self.remote and not self._option("sslmode")

    @property
    def verified(self) -> bool:
        return self.verified_by_default or self._option("sslmode") == _VERIFY

    def arguments(self) -> dict[str, Any]:
        """For `asyncpg.connect`, which reads the other options itself, as libpq would."""
        query, tls = dict(self._query), None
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
        return {"dsn": f"{self._base}?{urlencode(query)}", "ssl": tls}

    def _option(self, name: str) -> str | None:
        """From the URL, else from the service that it names, else from the environment."""
        services = configparser.ConfigParser()
        if service := self._query.get("service", ""):
            services.read(os.environ.get("PGSERVICEFILE", os.path.expanduser("~/.pg_service.conf")))
        return (
            self._query.get(name)
            or services.get(service, name, fallback=None)
            or os.environ.get(f"PG{name.upper()}")
        )


def _local(host_and_port: str) -> bool:
    """Names are not looked up, since DNS is one of the things that verification guards against."""
    if host_and_port.startswith("/"):
        return True
    bracketed = host_and_port.startswith("[")
    host = host_and_port[1:].partition("]")[0] if bracketed else host_and_port.partition(":")[0]
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
