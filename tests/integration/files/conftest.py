import secrets

import pytest
from obstore.store import S3Store


class Bucket:
    """A prefix of its own on the sandbox's S3 server."""

    def __init__(self, server):
        self.server = server
        self.url = f"s3://{server.bucket}/{secrets.token_hex(6)}"
        self.options = {
            "endpoint": server.endpoint,
            "region": server.region,
            "access_key_id": server.access_key,
            "secret_access_key": server.secret_key,
        }
        self.objects = S3Store.from_url(self.url, config=self.options, client_options={"allow_http": True})

    def table(self, relay=None, **options):
        endpoint = {"endpoint": relay.through(self.server.endpoint)} if relay else {}
        return {"url": self.url, "options": self.options | endpoint | options}

    def put(self, key, data):
        self.objects.put(key, data)

    def read(self, key):
        return bytes(self.objects.get(key).bytes())

    def keys(self, prefix=None):
        return sorted(meta["path"] for meta in self.objects.list(prefix).collect())


@pytest.fixture(scope="module")
def bucket(box):
    bucket = Bucket(box.s3)
    yield bucket
    bucket.objects.delete(bucket.keys())


class Directory:
    """A directory store, with the methods of a Bucket."""

    def __init__(self, path):
        self.path, self.url = path, path.as_uri()

    def table(self):
        return {"url": self.url}

    def put(self, key, data):
        (self.path / key).parent.mkdir(parents=True, exist_ok=True)
        (self.path / key).write_bytes(data)

    def read(self, key):
        return (self.path / key).read_bytes()

    def keys(self, prefix=""):
        found = (self.path / prefix).rglob("*")
        return sorted(str(path.relative_to(self.path)) for path in found if path.is_file())


@pytest.fixture(scope="module")
def stores(bucket, tmp_path_factory):
    return {"s3": bucket, "local": Directory(tmp_path_factory.mktemp("store"))}


@pytest.fixture(params=["s3", "local"])
def kind(request):
    return request.param
