"""The settings of workers and clients, as structs."""

import hashlib
import re
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta, Struct

from broker.messages import units
from broker.messages.fields import Amount, Count, Duration, Line, Module, Size, Text, Variable
from broker.messages.inventory import PoolInfo
from broker.messages.operations import Period
from broker.messages.software import parse_mount

DEFAULT_TENANT = "default"
# An operator names this in place of a tenant, to mean all of them.
ALL_TENANTS = "_"
# In a store's URL, this stands for the tenant's name.
TENANT = "{tenant}"

Seconds = Annotated[float, Meta(gt=0, le=86400)]
Positive = Annotated[int, Meta(ge=1, le=10**9)]
Hours = Annotated[float, Meta(ge=0, le=10**12)]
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


class Pool(Section, kw_only=True, frozen=True):
    """Allocations of one size, each on one node, in which many jobs run."""

    cpus: Count
    walltime: Duration
    memory: Size | None = None
    gpus: Amount = 0
    queue: Line | None = None
    account: Line | None = None
    qos: Line | None = None
    max_allocations: Annotated[int, Meta(ge=1, le=1000)] = 1
    idle_timeout: Seconds = 30
    job_walltime: Duration | None = None
    take_jobs_under: Duration | None = None

    def __post_init__(self) -> None:
        units.canonical_size("memory", self.memory)
        for name in ("walltime", "job_walltime", "take_jobs_under"):
            units.canonical_duration(name, getattr(self, name))
        if self.seconds < 10:
            raise ValueError("`walltime` must be at least 10 seconds")
        if self.default_job_seconds > self.longest_job:
            raise ValueError(f"`job_walltime` can be at most {units.format_duration(self.longest_job)}")

    @property
    def seconds(self) -> int:
        return units.parse_duration(self.walltime)

    @property
    def margin(self) -> int:
        """The seconds of an allocation that are kept for starting it, and as many again for ending it."""
        return max(2, min(30, self.seconds // 20))

    @property
    def longest_job(self) -> int:
        return self.seconds - 2 * self.margin

    @property
    def default_job_seconds(self) -> int:
        return units.parse_duration(self.job_walltime) if self.job_walltime else self.seconds // 4

    def describe(self, name: str) -> PoolInfo:
        """The pool as the `clusters` reply shows it, with nothing counted."""
        return PoolInfo(
            name=name,
            cpus=self.cpus,
            memory_bytes=units.parse_size(self.memory) if self.memory else None,
            gpus=self.gpus,
            walltime_seconds=self.seconds,
            max_allocations=self.max_allocations,
        )


class Cluster(Section, kw_only=True, frozen=True):
    scheduler: str  # The name of an entry point, which executors/registry.py looks up.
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
    max_workdirs: Positive = 10_000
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
    pools: dict[str, Pool] = {}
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
        return convert(self.sections.get(key, {}), kind, key)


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


class Budget(Section, kw_only=True, frozen=True):
    core_hours: Hours | None = None
    gpu_hours: Hours | None = None
    per: Period = "month"

    def __post_init__(self) -> None:
        if self.core_hours is None and self.gpu_hours is None:
            raise ValueError("give `core_hours`, `gpu_hours` or both")


class Tenant(Section, kw_only=True, frozen=True):
    amqp_users: list[str] = []
    token_hashes: list[str] = []
    read_only_token_hashes: list[str] = []
    clusters: list[str] = []
    stores: list[str] = []
    logins: dict[str, Login] = {}
    max_active_jobs: Positive | None = None
    budget: Budget | None = None


class Operators(Section, kw_only=True, frozen=True):
    amqp_users: list[str] = []
    token_hashes: list[str] = []
    read_only_token_hashes: list[str] = []


# `has_roles` compares with this by identity. An empty `[operators]` then differs from a missing one, so
# removing the last operator does not make every caller one.
_NO_OPERATORS = Operators()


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
    audit_retention_days: Annotated[float, Meta(gt=0, le=36500)] = 365
    arrival_window: Seconds = 600  # How long a cancel waits for its job, and a job for its parent.
    transfer_patience: Seconds = 3600  # How long a transfer that makes no progress is tried again.
    subscriber_timeout: Seconds = 60  # How long a full queue may hold up its tenant's other subscribers.
    clusters: dict[str, Cluster] = {}
    stores: dict[str, FileStore] = {}
    tenants: dict[str, Tenant] = {}
    operators: Operators = _NO_OPERATORS
    oidc: Oidc | None = None

    @property
    def has_roles(self) -> bool:
        """Whether operators are told from users. If not, every caller is both."""
        return bool(self.tenants or self.oidc) or self.operators is not _NO_OPERATORS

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
        names = self.tenant_names(tenant or ALL_TENANTS)
        found = (
            self.site(name, cluster) for name in names if (t := self.tenant(name)) for cluster in t.clusters
        )
        return list({site.name: site for site in found}.values())


def token_hash(token: str) -> str:
    """Tokens are long and random, so a fast hash without salt gives nothing away."""
    return f"sha256:{hashlib.sha256(token.encode(errors='replace')).hexdigest()}"


def is_protected_url(url: str) -> bool:
    """Whether nobody on the network can change what this URL answers."""
    parts = urlsplit(url)
    local = parts.hostname in ("localhost", "127.0.0.1", "::1")
    return bool(parts.hostname) and (parts.scheme == "https" or (parts.scheme == "http" and local))


def amqp_nodes(url: str) -> list[str]:
    """`amqp_url` may hold the URLs of several nodes of one cluster, with commas between them."""
    return re.split(r"\s*,\s*(?=amqps?://)", url)


def convert(value: object, kind: type[T], key: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        cause, _, path = str(error).partition(" - at `$")
        where = (key + path.rstrip("`")).lstrip(".")
        raise ConfigError(f"{where}: {cause}" if where else cause) from None
