"""What a change of settings means for a worker that is running."""

from msgspec.structs import replace

from broker.config.settings import Cluster, Config, ConfigError, Operators

# A worker's connections and listeners are made once, so these keep the values that it started with.
FIXED = ("amqp_url", "database_url", "namespace", "http_listen", "api_listen")
# The SSH connection does not depend on these. A change to any other key of a cluster means a new login.
_NOT_OF_THE_LOGIN = {
    "spool", "workdir_root", "labels", "poll_interval", "inventory_interval", "queries_per_minute",
    "submit_timeout", "grace_period", "submit_channels", "submits_per_minute", "max_active_jobs",
    "tenants_trust_each_other", "defaults", "prologue", "modules", "container", "cache", "sections",
    "pools", "max_workdirs",
}  # fmt: skip


def live_part(running: Config, read: Config) -> tuple[Config, list[str]]:
    """Return the settings that can be taken up now, and the keys whose change needs a restart."""
    if not read.clusters:
        raise ConfigError("clusters: there are none")
    if running.tenants and not read.tenants:
        raise ConfigError("tenants: without any, no sender would be checked; restart the worker to mean that")
    kept = {key: getattr(running, key) for key in FIXED if getattr(running, key) != getattr(read, key)}
    return replace(read, **kept), list(kept)


def same_login(old: Cluster, new: Cluster) -> bool:
    keys = set(Cluster.__struct_fields__) - _NOT_OF_THE_LOGIN
    return all(getattr(old, key) == getattr(new, key) for key in keys)


def for_services(config: Config, site: str | None = None) -> Config:
    """The part of the settings that leased services read, or that one site's do.

    That leaves out who may call. A site's services look at its tenants' other clusters, to move jobs there.
    """
    names = [
        name for name in config.tenants if site is None or any(own.name == site for own in config.sites(name))
    ]
    nobody: dict[str, list[str]] = {"token_hashes": [], "read_only_token_hashes": []}
    tenants = {name: replace(config.tenants[name], amqp_users=[], **nobody) for name in names}
    clusters, stores = config.clusters, config.stores
    if tenants:
        clusters = {name: clusters[name] for tenant in tenants.values() for name in tenant.clusters}
        stores = {name: stores[name] for tenant in tenants.values() for name in tenant.stores}
    return replace(
        config, clusters=clusters, stores=stores, tenants=tenants, operators=Operators(), oidc=None, **nobody
    )
