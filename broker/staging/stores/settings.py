"""Building file stores from the `[stores.NAME]` tables, without contacting any server."""

import os
import re
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from obstore import exceptions, store

from broker import config
from broker.config import DEFAULT_TENANT, TENANT, Config, ConfigError
from broker.staging.stores import sharing
from broker.staging.stores.directory import DirectoryStore
from broker.staging.stores.interface import FileStore
from broker.staging.stores.objects import Backend, ObjectStore, explain

_URL = re.compile(r"(s3a?|gs|az|azure|abfss?|https)://[\w.@-]+(/[^?#]*)?", re.IGNORECASE)
_S3 = re.compile(r"s3|https://[^/]*\.(amazonaws|cloudflarestorage)\.com", re.IGNORECASE)
_ENDPOINT = re.compile(r"https?://([\w.-]+|\[[\da-f:]+\])(:\d{1,5})?(/[\w./-]*)?", re.IGNORECASE | re.ASCII)
_FORMS = "s3://BUCKET/PREFIX, gs://BUCKET/PREFIX, az://CONTAINER/PREFIX or file:///DIRECTORY"
_SECRET = re.compile("key|secret|token|password|proxy_url")
# obstore wants these HTTP options in a separate argument from the store's own options.
_CLIENT_OPTIONS = {
    "allow_http", "allow_invalid_certificates", "connect_timeout", "default_content_type", "http1_only",
    "http2_keep_alive_interval", "http2_keep_alive_timeout", "http2_keep_alive_while_idle",
    "http2_max_frame_size", "http2_only", "pool_idle_timeout", "pool_max_idle_per_host",
    "proxy_ca_certificate", "proxy_excludes", "proxy_url", "randomize_addresses", "read_timeout",
    "root_certificate", "timeout", "user_agent",
}  # fmt: skip
# obstore retries only briefly. In a longer outage the whole transfer is retried later, and others can run.
_RETRIES: Any = {"max_retries": 3, "retry_timeout": timedelta(seconds=20)}


def open_all(settings: Config) -> dict[str, FileStore]:
    """Open each tenant's stores, keyed by `TENANT/STORE`. Raise a ConfigError if two tenants' overlap."""
    opened = {
        (tenant, name): open_store(name, table, tenant)
        for name, table in settings.stores.items()
        for tenant in settings.tenants_of(name) or [DEFAULT_TENANT]
    }
    used = {
        (tenant, name): one for (tenant, name), one in opened.items() if tenant in settings.tenants_of(name)
    }
    sharing.check(settings, used)
    return {f"{tenant}/{name}": one for (tenant, name), one in used.items()}


def open_store(
    name: str, table: config.FileStore, tenant: str = DEFAULT_TENANT
) -> DirectoryStore | ObjectStore:
    """Open one store for a tenant. A ConfigError from here names the key and quotes no credential."""
    url = table.template
    if url.lower().startswith(("file://", "/", "~")):
        return _local(name, url, table, tenant)
    url = url.replace(TENANT, tenant)
    if not _URL.fullmatch(url):
        raise ConfigError(f"stores.{name}.url: must be {_FORMS}; credentials and `endpoint` go in `options`")
    options = {
        key.lower(): str(value).lower() if isinstance(value, bool) else str(value).strip()
        for key, value in table.options.items()
    }
    hidden = [value for key, value in options.items() if value and _SECRET.search(key)]
    try:
        backend = _remote(name, url, options)
    except (exceptions.BaseError, ValueError, TypeError) as error:
        blamed = (
            key for key, value in options.items() if f"'{key}'" in str(error) or f'"{value}"' in str(error)
        )
        where = next((f"options.{key}" for key in blamed), "url" if "URL" in str(error) else "options")
        raise ConfigError(f"stores.{name}.{where}: {explain(error, hidden)}") from None
    return ObjectStore(name, backend, hidden)


def _local(name: str, url: str, table: config.FileStore, tenant: str) -> DirectoryStore:
    path = Path(unquote(url[len("file://") :]) if url[0] in "fF" else os.path.expanduser(url))
    if table.options:
        raise ConfigError(f"stores.{name}.options: a local directory takes none")
    if not path.is_absolute():
        raise ConfigError(
            f"stores.{name}.url: a directory's path must be absolute, as in file:///srv/results"
        )
    # The directory must already exist. If we created it while its volume was not mounted, results would go to
    # the disk underneath. Only a tenant's own subfolder is created, by its first write.
    top = next(folder for folder in (path, *path.parents) if TENANT not in str(folder))
    if not os.path.isdir(top):
        raise ConfigError(f"stores.{name}.url: there is no directory {top}")
    return DirectoryStore(name, Path(str(path).replace(TENANT, tenant)))


def _remote(name: str, url: str, options: dict[str, str]) -> Backend:
    own: Any = {}
    client: Any = {"timeout": "120s"}  # This limits one part, not the whole file.
    for key, value in options.items():
        plain = re.sub("^(aws|azure|google)_", "", key)
        if plain in _CLIENT_OPTIONS:
            client[plain] = f"{value}s" if plain.endswith("timeout") and value.isdigit() else value
            continue
        own[key] = value
        # These values go into HTTP headers, and obstore panics at the first request if one is invalid.
        if not value.isprintable() and "service_account" not in key:
            raise ConfigError(f"stores.{name}.options.{key}: holds a line break or another control character")
        if plain.endswith("region") and not re.fullmatch(r"[\w-]+", value, re.ASCII):
            raise ConfigError(f"stores.{name}.options.{key}: must be a region's code, such as eu-west-1")
        if plain in ("endpoint", "endpoint_url", "storage_endpoint", "base_url"):
            if not _ENDPOINT.fullmatch(value):
                raise ConfigError(f"stores.{name}.options.{key}: must be a URL such as https://HOST:PORT")
            client.setdefault("allow_http", value.lower().startswith("http:"))
    if _S3.match(url) and not any(key.endswith("copy_if_not_exists") for key in own):
        own["copy_if_not_exists"] = "multipart"
    backend = store.from_url(url, config=own or None, client_options=client, retry_config=_RETRIES)
    if not isinstance(backend, Backend):
        raise ConfigError(
            f"stores.{name}.url: must be {_FORMS}; a server of your own goes in `options.endpoint`"
        )
    return backend
