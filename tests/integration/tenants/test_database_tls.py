"""A PostgreSQL on another machine is verified by default.

The server here is on loopback, under names that only this process can look up.
"""

import os
import shutil
import socket
import subprocess

import pytest

from broker.database import schema
from broker.database.engine import DatabaseUnavailable, open_database
from sandbox import ports
from sandbox.postgres import Postgres
from tests.support import until
from tests.support.commands import command, write_config

NAMED, OTHER = "db.site.test", "other.site.test"


@pytest.fixture(scope="module")
def server(box):
    directory = box.dir / f"named-postgres-{os.getpid()}"
    with Postgres(directory, tls=True) as postgres:
        signing = (
            f"openssl req -x509 -config /dev/null -key server.key -subj /CN={NAMED} -out server.pem "
            f"-CA ca.pem -CAkey ca.key -addext subjectAltName=DNS:{NAMED} "
            "-addext authorityKeyIdentifier=keyid"
        )
        subprocess.run(signing.split(), cwd=directory, check=True)
        postgres.sql("SELECT pg_reload_conf()")
        yield postgres
    shutil.rmtree(directory)


@pytest.fixture(autouse=True)
def surroundings(monkeypatch, tmp_path):
    lookup = socket.getaddrinfo
    monkeypatch.setattr(
        socket,
        "getaddrinfo",
        lambda host, *rest, **named: lookup(ports.HOST if host in (NAMED, OTHER) else host, *rest, **named),
    )
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in [name for name in os.environ if name.startswith("PG")]:
        monkeypatch.delenv(name)


def url(server, host=NAMED, query=""):
    return f"{server.url.replace(ports.HOST, host)}?{query}"


async def outcome(url):
    """Whether the connection is encrypted, or else why there is none."""
    database = open_database(url)
    encrypted = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
    try:
        return await database.read(lambda db: db.exec_driver_sql(encrypted).scalar())
    except DatabaseUnavailable as error:
        return str(error)
    finally:
        await database.close()


async def test_an_unknown_authority_or_another_name_is_refused_unless_the_url_opts_out(server, monkeypatch):
    authority = f"sslrootcert={server.ca_file}"
    refusal = await outcome(url(server))
    assert "certificate verify failed" in str(refusal)
    assert "sslrootcert=FILE" in refusal
    assert server.password not in refusal
    assert "Hostname mismatch" in await outcome(url(server, OTHER, authority))

    assert await outcome(url(server, query=authority)) is True
    assert await outcome(url(server, query="sslmode=require")) is True
    assert await outcome(url(server, query="sslmode=disable")) is False
    assert await outcome(url(server, ports.HOST)) is True  # although its certificate has another name
    monkeypatch.setenv("PGSSLMODE", "disable")
    assert await outcome(url(server)) is False
    assert await outcome(url(server, query=f"sslmode=verify-full&{authority}")) is True


async def test_the_authority_can_be_the_systems_or_in_any_place_where_libpq_looks(server, tmp_path):
    (tmp_path / "hashed").mkdir()
    shutil.copy(server.ca_file, tmp_path / "hashed")
    subprocess.run(["openssl", "rehash", tmp_path / "hashed"], check=True)
    bundle, directory = {"SSL_CERT_FILE": server.ca_file}, {"SSL_CERT_DIR": tmp_path / "hashed"}
    for variables, query in (
        (bundle, ""),
        (bundle, "sslmode=verify-full"),
        (bundle, "sslrootcert=system"),
        (directory | {"SSL_CERT_FILE": tmp_path / "absent"}, ""),
        ({"PGSSLROOTCERT": server.ca_file}, ""),
    ):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, str(value))
            assert await outcome(url(server, query=query)) is True, variables
            assert "Hostname mismatch" in await outcome(url(server, OTHER, query)), variables
    (tmp_path / ".postgresql").mkdir()
    shutil.copy(server.ca_file, tmp_path / ".postgresql/root.crt")
    assert await outcome(url(server)) is True


async def test_every_way_of_naming_the_host_is_verified(server, monkeypatch, tmp_path):
    login, port, closed = f"postgresql://{server.user}:{server.password}@", server.port, ports.reserve()
    (tmp_path / ".pg_service.conf").write_text(f"[broker]\nhost={NAMED}\nport={port}\n")

    async def check(address):
        assert "certificate verify failed" in str(await outcome(address)), address
        assert await outcome(f"{address}&sslrootcert={server.ca_file}") is True, address

    await check(f"{login}{ports.HOST}:{closed},{NAMED}:{port}/postgres?target_session_attrs=primary")
    await check(f"{login}/postgres?host={tmp_path},{NAMED}&port={port}")
    await check(f"{login}/postgres?service=broker")
    monkeypatch.setenv("PGHOST", NAMED)
    await check(f"{login}/postgres?port={port}")


async def test_check_and_store_copy_verify_too(server, tmp_path):
    async def findings(database_url):
        file = write_config(
            tmp_path, database_url=database_url, amqp_url=f"amqp://{ports.HOST}:{ports.reserve()}"
        )
        lines = (await command(file, "check", "--json")).lines
        return " ".join(line["detail"] for line in lines)

    target = server.create_database().replace(ports.HOST, NAMED)
    verified = f"{target}?sslrootcert={server.ca_file}"
    assert "certificate verify failed" in await findings(target)
    assert "not verified" in await findings(f"{target}?sslmode=require")
    assert "verif" not in await findings(verified)

    old = open_database(source := f"sqlite:///{tmp_path}/broker.db")
    await old.write(schema.migrate)
    await old.close()
    file = write_config(tmp_path, database_url=source)
    assert "certificate verify failed" in (await command(file, "store", "copy", target)).err
    assert (await command(file, "store", "copy", verified)).status == 0


async def test_a_server_without_tls_is_refused(server):
    async def switch(value):
        server.sql(f"ALTER SYSTEM SET ssl = {value}; SELECT pg_reload_conf()")
        await until(lambda: server.sql("SHOW ssl") == value, "the server to reload")

    await switch("off")
    try:
        assert "?sslmode=disable to do without" in str(await outcome(url(server)))
        assert await outcome(url(server, "localhost")) is False
    finally:
        await switch("on")
