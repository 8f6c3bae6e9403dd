"""The settings of workers and clients, and how they are read."""

import hashlib
import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import unquote, urlsplit

import msgspec
from msgspec import Meta, Struct

from broker.messages import units
from broker.messages.fields import Line, Module, Size, Text, Variable
from broker.messages.software import parse_mount

DEFAULT_TENANT = "default"
# An operator names this in place of a tenant, to mean all of them.
ALL_TENANTS = "_"
# In a store's URL, this stands for the tenant's name.
TENANT = "{tenant}"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,31}")
_OVERRIDES = {"amqp_url": "HPC_BROKER_AMQP_URL", "database_url": "HPC_BROKER_DATABASE_URL"}

Seconds = Annotated[float, Meta(gt=0, le=86400)]
Positive = Annotated[int, Meta(ge=1, le=10**9)]
Host = Annotated[str, Meta(min_length=1)]
T = TypeVar("T")


class ConfigError(Exception):
    """The settings cannot be used. The message names the key."""


class Section(Struct, forbid_unknown_fields=True, frozen=True):
    pass


def _listed(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


class Defaults(Section, kw_only=True, frozen=True):
    """What a job gets if neither its request nor its script's directives say otherwise."""

    account: Line | None = None
    queue: Line | None = None
    qos: Line | None = None
    env: dict[Variable, Text] = {}

    def over(self, base: "Defaults") -> "Defaults":
        return Defaults(
            account=self.account or base.account,
            queue=self.queue or base.queue,
            qos=self.qos or base.qos,
            env=base.env | self.env,
        )


class ContainerRuntime(Section, kw_only=True, frozen=True):
    runtime: Literal["apptainer", "singularity", "pyxis", "podman"]
    command: Line | None = None
    modules: list[Module] = []
    mounts: list[Line] = []
    options: list[Line] = []
    gpu_options: list[Line] | None = None
    pull_options: list[Line] = []

    def __post_init__(self) -> None:
        for mount in self.mounts:
            parse_mount(mount)


class Cache(Section, kw_only=True, frozen=True):
    """Where a site keeps pulled images, and copies of the large inputs that its jobs share."""

    directory: Line | None = None
    max_size: Size = "20G"
    min_file_size: Size = "16M"
    inputs: bool = True

    def __post_init__(self) -> None:
        units.canonical_size("max_size", self.max_size)
        units.canonical_size("min_file_size", self.min_file_size)


class Cluster(Section, kw_only=True, frozen=True):
    scheduler: str  # the name of an entry point; see executors/registry.py
    host: Host
    fallback_hosts: list[Host] = []
    port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    user: str | None = None
    key: str | None = None
    passphrase_file: str | None = None
    before_login: list[str] = []
    before_login_timeout: Seconds = 60
    interactive: bool = False
    known_hosts: str | None = None
    ssh_config: str | None = None
    read_profile: bool = True
    setup: str | None = None
    spool: str = "~/.hpc-broker"
    workdir_root: str = "~/hpc-jobs"
    labels: dict[str, str] = {}
    poll_interval: Seconds = 30
    inventory_interval: Seconds = 120
    queries_per_minute: Annotated[float, Meta(gt=0, le=60000)] = 12
    submit_timeout: Seconds = 60
    query_timeout: Seconds = 60
    grace_period: Seconds = 120
    submit_channels: Annotated[int, Meta(ge=1, le=6)] = 4
    submits_per_minute: Annotated[float, Meta(gt=0, le=10**6)] | None = None
    max_active_jobs: Positive | None = None
    tenants_trust_each_other: bool = False
    defaults: Defaults = Defaults()
    prologue: Text | list[Text] = []
    modules: dict[Module, Module | list[Module]] = {}
    container: ContainerRuntime | None = None
    cache: Cache = Cache()
    # The tables that belong to schedulers, by key. In the file they stand directly under the cluster.
    sections: dict[str, dict[str, Any]] = {}

    @property
    def prologues(self) -> list[str]:
        return [code for code in _listed(self.prologue) if code.strip()]

    def module_names(self, wanted: list[str]) -> list[str]:
        """This cluster's own names for these modules. A name that its table lacks stays as it is."""
        return [own for name in wanted for own in _listed(self.modules.get(name, name))]

    @property
    def hosts(self) -> list[str]:
        """The cluster's login nodes, in the order in which they are first tried."""
        return list(dict.fromkeys([self.host, *self.fallback_hosts]))

    def section(self, key: str, kind: type[T]) -> T:
        """A scheduler's own table, or its defaults if the file has none. Raises a ConfigError."""
        return _convert(self.sections.get(key, {}), kind, key)


class FileStore(Section, kw_only=True, frozen=True):
    url: str
    options: dict[str, str | bool | int] = {}  # These are passed to obstore.
    tenants_trust_each_other: bool = False

    @property
    def template(self) -> str:
        """The URL, with `{tenant}` restored if a tool has percent-encoded its braces."""
        return re.sub("%7[Bb]tenant%7[Dd]", TENANT, self.url.strip())

    def folder_of(self, tenant: str) -> str:
        """Return the folder that comes before the job's id in the default prefix of the tenant's outputs."""
        return f"{tenant}/" if self.tenants_trust_each_other and TENANT not in self.template else ""


class Login(Section, kw_only=True, frozen=True):
    """A tenant's own login. What it leaves out comes from the cluster's setting of the same name."""

    user: str
    key: str | None = None
    passphrase_file: str | None = None
    before_login: list[str] | None = None
    interactive: bool | None = None
    defaults: Defaults = Defaults()
    prologue: Text | list[Text] = []


class Tenant(Section, kw_only=True, frozen=True):
    amqp_users: list[str] = []
    token_hashes: list[str] = []
    read_only_token_hashes: list[str] = []
    clusters: list[str] = []
    stores: list[str] = []
    logins: dict[str, Login] = {}
    max_active_jobs: Positive | None = None


class Operators(Section, kw_only=True, frozen=True):
    amqp_users: list[str] = []
    token_hashes: list[str] = []
    read_only_token_hashes: list[str] = []


class Oidc(Section, kw_only=True, frozen=True):
    """An OpenID Connect issuer whose JWTs the HTTP API accepts."""

    issuer: str
    audience: Line
    jwks_url: str | None = None
    tenant_claim: Line = "tenant"
    role_claim: Line = "roles"
    user_role: Line = "hpc-user"
    read_only_role: Line = "hpc-read-only"
    operator_role: Line = "hpc-operator"

    def __post_init__(self) -> None:
        if not all(map(is_protected_url, (self.issuer, self.jwks_url or self.issuer))):
            raise ValueError("`issuer` and `jwks_url` must be https:// URLs")


class Site(Struct, frozen=True):
    """A cluster together with one login on it. Each site has its own lease and its own limits on load."""

    name: str
    cluster: str
    settings: Cluster


class Config(Section, kw_only=True, frozen=True):
    amqp_url: str = "amqp://guest:guest@localhost/"
    database_url: str = "sqlite:///broker.db"
    namespace: str = "hpc"
    http_listen: str | None = None
    api_listen: str | None = None
    token_hashes: list[str] = []
    read_only_token_hashes: list[str] = []
    retention_days: Annotated[float, Meta(gt=0, le=36500)] = 30
    arrival_window: Seconds = 600  # how long a cancel waits for its job, and a job for its parent
    transfer_patience: Seconds = 3600  # how long a transfer that makes no progress is tried again
    subscriber_timeout: Seconds = 60  # how long a full queue may hold up its tenant's other subscribers
    clusters: dict[str, Cluster] = {}
    stores: dict[str, FileStore] = {}
    tenants: dict[str, Tenant] = {}
    operators: Operators = Operators()
    oidc: Oidc | None = None

    def tenant_names(self, name: str) -> list[str]:
        """The tenants that a caller's tenant stands for: itself, or all of them."""
        return (list(self.tenants) or [DEFAULT_TENANT]) if name == ALL_TENANTS else [name]

    def tenant(self, name: str) -> Tenant | None:
        if self.tenants:
            return self.tenants.get(name)
        everything = Tenant(amqp_users=[], clusters=list(self.clusters), stores=list(self.stores))
        return everything if name == DEFAULT_TENANT else None

    def tenants_of(self, store: str) -> list[str]:
        if self.tenants:
            return [name for name, tenant in self.tenants.items() if store in tenant.stores]
        return [DEFAULT_TENANT]

    def site(self, tenant: str, cluster: str) -> Site:
        settings = self.clusters[cluster]
        login = self.tenants[tenant].logins.get(cluster) if tenant in self.tenants else None
        if login is None:
            return Site(cluster, cluster, settings)
        name = cluster if login.user == settings.user else f"{login.user}@{cluster}"
        own = msgspec.structs.replace(
            settings,
            user=login.user,
            key=login.key or settings.key,
            passphrase_file=login.passphrase_file or settings.passphrase_file,
            before_login=settings.before_login if login.before_login is None else login.before_login,
            interactive=settings.interactive if login.interactive is None else login.interactive,
            defaults=login.defaults.over(settings.defaults),
            prologue=[*settings.prologues, *_listed(login.prologue)],
        )
        return Site(name, cluster, own)

    def sites(self, tenant: str | None = None) -> list[Site]:
        """Return the sites that one tenant uses, or all sites if no tenant is given."""
        names = [tenant] if tenant else list(self.tenants) or [DEFAULT_TENANT]
        found = (
            self.site(name, cluster) for name in names if (t := self.tenant(name)) for cluster in t.clusters
        )
        return list({site.name: site for site in found}.values())


def load(path: Path | None = None) -> Config:
    """Read `path`, else the file named by HPC_BROKER_CONFIG, else ./broker.toml if there is one."""
    named = path or os.environ.get("HPC_BROKER_CONFIG")
    file = Path(named or "broker.toml")
    try:
        table = tomllib.loads(file.read_text("utf-8-sig")) if named or file.exists() else {}
        table |= {
            key: value for key, name in _OVERRIDES.items() if (value := os.environ.get(name, "").strip())
        }
        return parse(table)
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{file}: not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, ConfigError) as error:
        raise ConfigError(f"{file}: {error}") from None


def parse(table: dict[str, Any]) -> Config:
    clusters = _convert(table.get("clusters", {}), dict[str, Any], "clusters")
    table = table | {"clusters": {name: _cluster_fields(section) for name, section in clusters.items()}}
    # msgspec leaves dictionary keys out of its error paths, so named sections are tried one by one.
    for group, kind in (("clusters", Cluster), ("stores", FileStore), ("tenants", Tenant)):
        for name, section in _convert(table.get(group, {}), dict[str, Any], group).items():
            _check_name(f"{group}.{name}", name)
            if kind is Cluster and isinstance(section, dict) and isinstance(section.get("host"), list):
                raise ConfigError(f"clusters.{name}.host: give one name, and the others in `fallback_hosts`")
            _convert(section, kind, f"{group}.{name}")
    if isinstance(nodes := table.get("amqp_url"), list):
        table = table | {"amqp_url": ",".join(_convert(nodes, list[str], "amqp_url"))}
    config = _convert(table, Config, "")
    _check_name("namespace", config.namespace)
    _check_amqp_url(config.amqp_url)
    check_database_url("database_url", config.database_url)
    for key, address in (("http_listen", config.http_listen), ("api_listen", config.api_listen)):
        if address is not None and not re.fullmatch(r".*:\d{1,5}", address):
            raise ConfigError(f"{key}: must be an address and a port, such as 127.0.0.1:9464")
    _check_tokens(config)
    _check_tenants(config)
    _check_shared_sites(config)
    _check_stores(config)
    return config


def token_hash(token: str) -> str:
    """Tokens are long and random, so a fast hash without salt gives nothing away."""
    return f"sha256:{hashlib.sha256(token.encode(errors='replace')).hexdigest()}"


def is_protected_url(url: str) -> bool:
    """Whether nobody on the network can change what this URL answers."""
    parts = urlsplit(url)
    local = parts.hostname in ("localhost", "127.0.0.1", "::1")
    return bool(parts.hostname) and (parts.scheme == "https" or (parts.scheme == "http" and local))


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


def _cluster_fields(table: object) -> object:
    """Gather the tables that `Cluster` has no field for into `sections`, for the schedulers to check."""
    if not isinstance(table, dict):
        return table
    known = {*Cluster.__struct_fields__} - {"sections"}
    sections = {key: value for key, value in table.items() if key not in known and isinstance(value, dict)}
    fields = {key: value for key, value in table.items() if key not in sections}
    if isinstance(fields.get("scheduler"), str):
        fields["scheduler"] = fields["scheduler"].lower()
    return {"sections": sections} | fields


def amqp_nodes(url: str) -> list[str]:
    """`amqp_url` may hold the URLs of several nodes of one cluster, with commas between them."""
    return re.split(r"\s*,\s*(?=amqps?://)", url)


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


def _convert(value: object, kind: type[T], key: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        cause, _, path = str(error).partition(" - at `$")
        where = (key + path.rstrip("`")).lstrip(".")
        raise ConfigError(f"{where}: {cause}" if where else cause) from None


def _check_name(key: str, name: str) -> None:
    if not _NAME.fullmatch(name):
        raise ConfigError(
            f"{key}: a name has up to 32 letters, digits, `_` and `-`, and starts with neither sign"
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
