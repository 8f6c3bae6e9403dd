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
    # None if the settings leave it to the environment or to a default, so that it could be any.
    server: str | None


def check(settings: Config, stores: Mapping[tuple[str, str], DirectoryStore | ObjectStore]) -> None:
    """`stores` is by tenant and name. Raises Overlap."""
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
    """The server and the path on it, from the library's reading of the URL, which has many spellings."""
    if isinstance(store, DirectoryStore):
        return None, store.root.parts
    backend = store.backend
    options = {key: str(value) for key, value in backend.config.items()}
    bucket = (options.get("bucket") or options.get("container_name", "")).lower()
    server = options.get("account_name")
    if "bucket" in options and (endpoint := options.get("s3_endpoint") or options.get("endpoint")):
        # The scheme and a usual port do not tell servers apart, and nor does the bucket's name in the host's.
        address = urlsplit(endpoint)
        host = (address.hostname or "").removeprefix(f"{bucket}.")
        host = re.sub(r".*\.amazonaws\.com$", "amazonaws.com", re.sub("^localhost$", "127.0.0.1", host))
        server = host if address.port in (None, 80, 443) else f"{host}:{address.port}"
    return server, (type(backend).__name__, bucket, *files.parts(backend.prefix or ""))
