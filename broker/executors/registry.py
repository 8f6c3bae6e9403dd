"""Finding the installed schedulers, and checking the settings that only they understand."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points

from broker.config import Cluster, Config, ConfigError
from broker.executors import launch_plan, pooling
from broker.executors.interface import Executor
from broker.executors.plugin import Scheduler
from broker.messages.job import Job
from broker.messages.states import Refusal

GROUP = "hpc_broker.executors"


@cache
def installed() -> dict[str, EntryPoint]:
    """The entry points by name. Each is loaded on first use, so a broken one harms only its own clusters."""
    return {entry.name.lower(): entry for entry in entry_points(group=GROUP)}


@cache
def scheduler(name: str) -> Scheduler:
    """Raises a ConfigError if it is not installed or cannot be loaded."""
    if name not in installed():
        raise ConfigError(f"{name!r} is not installed; use one of {', '.join(sorted(installed()))}")
    entry = installed()[name]
    try:
        found = entry.load()
    except Exception as error:
        raise ConfigError(f"the plugin {entry.value} cannot be loaded: {error!r}") from error
    if not isinstance(found, Scheduler):
        raise ConfigError(f"the plugin {entry.value} is not a `Scheduler`")
    return found


def executor_for(cluster: Cluster) -> Executor:
    return scheduler(cluster.scheduler).executor(cluster)


def loadable() -> dict[str, Scheduler]:
    """Every installed scheduler that works. `check_settings` reports a broken one if a cluster uses it."""
    found = {}
    for name in installed():
        try:
            found[name] = scheduler(name)
        except ConfigError:
            continue
    return found


def check_settings(config: Config) -> None:
    """Raise a ConfigError that names the key, unless each cluster's scheduler and tables can be used.

    Reading the file does not do this, because clients read it too, and they need no scheduler installed.
    """
    for name, cluster in config.clusters.items():
        try:
            own = scheduler(cluster.scheduler).settings
        except ConfigError as error:
            raise ConfigError(f"clusters.{name}.scheduler: {error}") from error
        for key in {*own, *cluster.sections}:
            # Another scheduler's table is checked and then ignored, as its section in a job is.
            kind = own.get(key) or next(
                (other.settings[key] for other in loadable().values() if key in other.settings), None
            )
            if kind is None:
                raise ConfigError(f"clusters.{name}: Object contains unknown field `{key}`")
            try:
                cluster.section(key, kind)
            except ConfigError as error:
                raise ConfigError(f"clusters.{name}.{error}") from None
    for site in config.sites():
        try:
            launch_plan.validate(executor_for(site.settings), Job(script="true"))
        except Refusal as refusal:
            raise ConfigError(
                f"clusters.{site.cluster}.defaults: no job could run as {site.name}: {refusal}"
            ) from None
        for name in site.settings.pools:
            executor = executor_for(site.settings)
            try:
                launch_plan.validate(executor, pooling.allocation_request(executor, name))
            except Refusal as refusal:
                raise ConfigError(f"clusters.{site.cluster}.pools.{name}: {refusal}") from None
