"""Finding tenants whose stores overlap, although the settings give those stores different names."""

import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import product
from urllib.parse import urlsplit

from msgspec import Struct

from broker.config import Config, ConfigError
from broker.staging import files
from broker.staging.stores.directory import DirectoryStore
from broker.staging.stores.objects import ObjectStore


class Overlap(ConfigError):
    """One tenant could reach another's files."""


class _Use(Struct, frozen=True):
    tenant: str
    store: str
    # This is None if the settings name no server. It could then be any server, so it matches all the others.
    server: str | None


def check(settings: Config, stores: Mapping[tuple[str, str], DirectoryStore | ObjectStore]) -> None:
    """Raise Overlap if one tenant could reach another's files. `stores` is keyed by tenant and store name."""
    uses: defaultdict[tuple[str, ...], list[_Use]] = defaultdict(list)
    for (tenant, name), store in stores.items():
        server, path = _location(store)
        uses[path].append(_Use(tenant, name, server))
    for path, here in uses.items():
        around = [use for length in range(1, len(path) + 1) for use in uses.get(path[:length], ())]
        for inner, outer in product(here, around):
            same_server = inner.server == outer.server or None in (inner.server, outer.server)
            trusting = all(settings.stores[use.store].tenants_trust_each_other for use in (inner, outer))
            if inner.tenant != outer.tenant and same_server and not trusting:
                raise Overlap(
                    f"stores.{inner.store}.url: the files of {inner.tenant} would lie in {outer.store}, "
                    f"where {outer.tenant} could read and overwrite them; give each tenant a place of its "
                    "own, or set tenants_trust_each_other for both stores"
                )


def _location(store: DirectoryStore | ObjectStore) -> tuple[str | None, tuple[str, ...]]:
    """Return a store's server and path. They come from obstore, because a URL has many spellings."""
    if isinstance(store, DirectoryStore):
        return None, store.root.parts
    backend = store.backend
    options = {key: str(value) for key, value in backend.config.items()}
    bucket = (options.get("bucket") or options.get("container_name", "")).lower()
    server = options.get("account_name")
    if "bucket" in options and (endpoint := options.get("s3_endpoint") or options.get("endpoint")):
        # One server can be addressed with either scheme, with a default port, or with the bucket in its name.
        address = urlsplit(endpoint)
        host = (address.hostname or "").removeprefix(f"{bucket}.")
        host = re.sub(r".*\.amazonaws\.com$", "amazonaws.com", re.sub("^localhost$", "127.0.0.1", host))
        server = host if address.port in (None, 80, 443) else f"{host}:{address.port}"
    return server, (type(backend).__name__, bucket, *files.parts(backend.prefix or ""))
