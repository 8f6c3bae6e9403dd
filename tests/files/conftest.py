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

    def read(self, key):
        return bytes(self.objects.get(key).bytes())

    def keys(self, prefix=None):
        return sorted(meta["path"] for meta in self.objects.list(prefix).collect())


@pytest.fixture(scope="module")
def bucket(box):
    bucket = Bucket(box.s3)
    yield bucket
    bucket.objects.delete(bucket.keys())
