"""Two workers on PostgreSQL with the HTTP API, three tenants, operators, and an OIDC issuer on loopback."""

import secrets
import time
from contextlib import asynccontextmanager

import aiohttp
import jwt
import pytest
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec

from broker import Client
from broker.amqp import permits, topology
from broker.config import token_hash
from broker.web.listener import listening
from sandbox import ports
from tests.support import Rig


class Issuer:
    def __init__(self):
        self.address = f"127.0.0.1:{ports.reserve()}"
        self.url = f"http://{self.address}/realm"
        self.keys = {}
        self.rotate()
        self.app = web.Application()
        self.app.router.add_get("/realm/.well-known/openid-configuration", self._discovery)
        self.app.router.add_get("/keys", self._keys)

    def rotate(self):
        self.key_id = secrets.token_hex(4)
        self.keys[self.key_id] = ec.generate_private_key(ec.SECP256R1())

    def sign(self, key=None, algorithm="ES256", **claims):
        claims = {"iss": self.url, "aud": "broker", "sub": "someone", "exp": time.time() + 600} | claims
        claims = {name: value for name, value in claims.items() if value is not None}
        key = None if algorithm == "none" else key or self.keys[self.key_id]
        return jwt.encode(claims, key, algorithm, headers={"kid": self.key_id})

    async def _discovery(self, _):
        return web.json_response({"issuer": self.url, "jwks_uri": f"http://{self.address}/keys"})

    async def _keys(self, _):
        to_jwk = jwt.algorithms.ECAlgorithm.to_jwk
        keys = [to_jwk(key.public_key(), as_dict=True) | {"kid": name} for name, key in self.keys.items()]
        return web.json_response({"keys": keys})


class World:
    """A caller's token is its name here."""

    def __init__(self, rig, urls, session, issuer, operator_url):
        self.rig, self.urls, self.session, self.issuer = rig, urls, session, issuer
        self.operator_url = operator_url

    def open(self, method, path, token="physics", worker=0, headers=None, **options):
        headers = ({"Authorization": f"Bearer {token}"} if token else {}) | (headers or {})
        return self.session.request(method, f"{self.urls[worker]}/v1{path}", headers=headers, **options)

    async def call(self, *args, **options):
        async with self.open(*args, **options) as response:
            return response.status, await response.json()

    def client(self, token="physics", **options):
        return Client(url=self.urls[0], token=token, **options)

    @asynccontextmanager
    async def stream(self, path, *args, **options):
        """Yields a function that returns the `id` and the `data` of the next server-sent event."""
        async with self.open("GET", path, *args, **options) as response:
            assert (response.status, response.content_type) == (200, "text/event-stream")

            async def read():
                while frame := await response.content.readuntil(b"\n\n"):
                    fields = dict(line.partition(": ")[::2] for line in frame.decode().splitlines())
                    if "data" in fields:
                        return fields["id"], fields["data"]
                return None

            yield read


@pytest.fixture(scope="package")
async def world(servers, tmp_path_factory):
    namespace, operator = f"t{secrets.token_hex(5)}", f"operator-{secrets.token_hex(3)}"
    _, permit = permits.needed(topology.Names(namespace), "/", "guest", {}, [operator])[0]
    rights = {"configure": permit.configure, "write": permit.write, "read": permit.read}
    operator_url = servers.box.rabbitmq.add_user(operator, **rights)
    issuer, shared = Issuer(), {"clusters": ["alpha"], "stores": ["results"]}
    settings = {
        "namespace": namespace,
        "stores": {"results": {"url": f"{tmp_path_factory.mktemp('store')}/{{tenant}}"}},
        "tenants": {
            "physics": shared
            | {"token_hashes": [token_hash("physics")], "read_only_token_hashes": [token_hash("viewer")]},
            "biology": shared | {"token_hashes": [token_hash("biology")]},
            "clusterless": {"token_hashes": [token_hash("clusterless")]},
        },
        "operators": {"amqp_users": [operator], "token_hashes": [token_hash("operator")]},
        "oidc": {"issuer": issuer.url, "audience": "broker", "role_claim": "access.roles"},
    }
    clusters = {"alpha": servers.table("slurm", tenants_trust_each_other=True)}
    async with (
        listening(issuer.app, "issuer", issuer.address),
        Rig(servers, clusters, database="postgres", workers=0, **settings) as rig,
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=90)) as session,
    ):
        addresses = [f"127.0.0.1:{ports.reserve()}" for _ in range(2)]
        for worker in [rig.spawn_worker(api_listen=address) for address in addresses]:
            await worker.started()
        yield World(rig, [f"http://{address}" for address in addresses], session, issuer, operator_url)


@pytest.fixture
def tag():
    """Sets one test's jobs apart, as a label and in their ids."""
    return f"t{secrets.token_hex(4)}"


@pytest.fixture
def parked(tag):
    """A job that waits in the broker until it is cancelled, and so costs the scheduler nothing."""
    return {"script": "true", "cluster": "alpha", "after": [{"job_id": "absent"}], "labels": {"test": tag}}
