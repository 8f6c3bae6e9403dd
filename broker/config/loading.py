"""Reading the settings from a TOML file and the environment."""

import os
import tomllib
from pathlib import Path
from typing import Any

from broker.config import checks
from broker.config.settings import Cluster, Config, ConfigError, FileStore, Pool, Tenant, convert

_OVERRIDES = {"amqp_url": "HPC_BROKER_AMQP_URL", "database_url": "HPC_BROKER_DATABASE_URL"}


def location(path: Path | None = None) -> Path:
    return Path(path or os.environ.get("HPC_BROKER_CONFIG") or "broker.toml")


def load(path: Path | None = None) -> Config:
    """Read `path`, else the file named by HPC_BROKER_CONFIG, else ./broker.toml if there is one."""
    named, file = path or os.environ.get("HPC_BROKER_CONFIG"), location(path)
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
    clusters = convert(table.get("clusters", {}), dict[str, Any], "clusters")
    table = table | {"clusters": {name: _cluster_fields(section) for name, section in clusters.items()}}
    # msgspec leaves dictionary keys out of its error paths, so named sections are tried one by one.
    for group, kind in (("clusters", Cluster), ("stores", FileStore), ("tenants", Tenant)):
        for name, section in convert(table.get(group, {}), dict[str, Any], group).items():
            checks.check_name(f"{group}.{name}", name)
            if kind is Cluster and isinstance(section, dict) and isinstance(section.get("host"), list):
                raise ConfigError(f"clusters.{name}.host: give one name, and the others in `fallback_hosts`")
            if kind is Cluster and isinstance(section, dict):
                _check_pools(section.get("pools", {}), f"clusters.{name}.pools")
            convert(section, kind, f"{group}.{name}")
    if isinstance(nodes := table.get("amqp_url"), list):
        table = table | {"amqp_url": ",".join(convert(nodes, list[str], "amqp_url"))}
    config = convert(table, Config, "")
    checks.check(config)
    return config


def _check_pools(table: object, key: str) -> None:
    for name, section in convert(table, dict[str, Any], key).items():
        checks.check_name(f"{key}.{name}", name)
        convert(section, Pool, f"{key}.{name}")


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
