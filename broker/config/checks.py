"""The rules that settings must meet beyond their types. Each check raises a ConfigError."""

import re
from urllib.parse import unquote, urlsplit

from broker.config.settings import TENANT, Cluster, Config, ConfigError, Operators, Tenant, amqp_nodes

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,31}")


def check(config: Config) -> None:
    check_name("namespace", config.namespace)
    _check_amqp_url(config.amqp_url)
    check_database_url("database_url", config.database_url)
    for key, address in (("http_listen", config.http_listen), ("api_listen", config.api_listen)):
        if address is not None and not re.fullmatch(r".*:\d{1,5}", address):
            raise ConfigError(f"{key}: must be an address and a port, such as 127.0.0.1:9464")
    _check_tokens(config)
    _check_tenants(config)
    _check_shared_sites(config)
    _check_stores(config)


def check_name(key: str, name: str) -> None:
    if not _NAME.fullmatch(name):
        raise ConfigError(
            f"{key}: a name has up to 32 letters, digits, `_` and `-`, and starts with neither sign"
        )


def _check_tokens(config: Config) -> None:
    if config.tenants and (config.token_hashes or config.read_only_token_hashes):
        raise ConfigError("token_hashes: the settings have tenants, so list each hash under its tenant")
    sections: dict[str, Config | Operators | Tenant] = {"": config, "operators.": config.operators}
    sections |= {f"tenants.{name}.": tenant for name, tenant in config.tenants.items()}
    keys_by_hash: dict[str, str] = {}
    for prefix, section in sections.items():
        for field in ("token_hashes", "read_only_token_hashes"):
            key = prefix + field
            for digest in map(str.lower, getattr(section, field)):
                if not re.fullmatch("sha256:[0-9a-f]{64}", digest):
                    raise ConfigError(f"{key}: give the hash that `hpc-broker token` prints, not the token")
                if keys_by_hash.setdefault(digest, key) != key:
                    raise ConfigError(
                        f"{key}: {keys_by_hash[digest]} has the same hash; make a token for each"
                    )


def _check_amqp_url(url: str) -> None:
    identities = set()
    for node in amqp_nodes(url):
        if not node.startswith(("amqp://", "amqps://")):
            raise ConfigError("amqp_url: must start with amqp:// or amqps://")
        _check_server_url("amqp_url", node, "amqp://user:password@host:5672/vhost")
        parts = urlsplit(node)
        identities.add((unquote(parts.username or ""), unquote(parts.path[1:]) or "/"))
    if len(identities) > 1:
        raise ConfigError("amqp_url: the URLs must all have the same user and virtual host")


def check_database_url(key: str, url: str) -> None:
    if url.startswith(("postgresql://", "postgres://")):
        _check_server_url(key, url, "postgresql://user:password@host:5432/database")
    elif not url.startswith("sqlite:///"):
        raise ConfigError(f"{key}: must start with sqlite:/// or postgresql://")
    elif url.removeprefix("sqlite:///") in ("", ":memory:"):
        raise ConfigError(f"{key}: must name a file, as in sqlite:///broker.db")


def _check_server_url(key: str, url: str, form: str) -> None:
    """Refuse a URL whose password has an unescaped `/`, `?`, `#` or `@`.

    Parsers split the password there, and their error messages would then show part of it as a host name.
    """
    try:
        parts = urlsplit(url)
        address = parts.netloc.rpartition("@")[2]
        # As in libpq, a PostgreSQL URL may list several servers.
        hosts = address.split(",") if parts.scheme.startswith("postgres") else [address]
        valid = (
            all(urlsplit(f"//{host}").port != 0 for host in hosts)
            and url.count("@") == parts.netloc.count("@") <= 1
        )
    except ValueError:
        valid = False
    if not valid:
        raise ConfigError(
            f"{key}: must look like {form}, with signs such as `/`, `?`, `#` and `@` inside a part "
            "percent-encoded (`@` is %40)"
        )


def _check_stores(config: Config) -> None:
    """Check each store by itself. `staging/stores/sharing.py` finds different stores that overlap."""
    for name, store in config.stores.items():
        for placeholder in re.findall(r"\$?\{+[^{}]*tenant[^{}]*\}+", store.template, re.IGNORECASE):
            if placeholder != TENANT:
                raise ConfigError(f"stores.{name}.url: write {TENANT}, not {placeholder}")
        tenants = config.tenants_of(name)
        if tenants[1:] and TENANT not in store.template and not store.tenants_trust_each_other:
            raise ConfigError(
                f"stores.{name}.url: {tenants[0]} and {tenants[1]} could read and overwrite each other's "
                f"files; put {TENANT} in it, or set stores.{name}.tenants_trust_each_other"
            )


def _check_shared_sites(config: Config) -> None:
    """A site has one set of defaults, so one tenant's jobs could be charged to another's account."""
    first: dict[str, tuple[str, Cluster]] = {}
    for name in config.tenants:
        for site in config.sites(name):
            other, theirs = first.setdefault(site.name, (name, site.settings))
            if (theirs.defaults, theirs.prologues) != (site.settings.defaults, site.settings.prologues):
                raise ConfigError(
                    f"tenants.{name}.logins.{site.cluster}: {name} and {other} share this login, so they "
                    "need the same `defaults` and `prologue`"
                )


def _check_tenants(config: Config) -> None:
    owners: dict[tuple[str, int, str | None], tuple[str, str]] = {}
    for name, tenant in config.tenants.items():
        for key, used, known in (
            ("clusters", tenant.clusters, config.clusters),
            ("stores", tenant.stores, config.stores),
            ("logins", tenant.logins, tenant.clusters),
        ):
            if unknown := [item for item in used if item not in known]:
                raise ConfigError(f"tenants.{name}.{key}: {unknown[0]!r} is not one of {sorted(known)}")
        for cluster, host in ((c, host) for c in tenant.clusters for host in config.clusters[c].hosts):
            login = config.site(name, cluster).settings
            # Logins are compared by address, because two clusters in the settings may be the same machine.
            owner, where = owners.setdefault((host.lower(), login.port or 22, login.user), (name, cluster))
            if owner != name and not all(
                config.clusters[c].tenants_trust_each_other for c in (cluster, where)
            ):
                raise ConfigError(
                    f"tenants.{name}.logins.{cluster}: {name} and {owner} would share one login and could "
                    "read each other's files; give each its own, or set "
                    f"clusters.{cluster}.tenants_trust_each_other"
                )
