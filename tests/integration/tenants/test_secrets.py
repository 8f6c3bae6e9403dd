"""TLS with verification, and passwords that stay out of logs and errors."""

import asyncio
import secrets
from urllib.parse import quote, urlsplit

import pytest

from sandbox import ports
from tests.support import until
from tests.support.commands import command, process, write_config


@pytest.fixture(scope="module")
def tls(box):
    """URLs that verify each server's certificate, which names `localhost` alone."""
    rabbitmq, postgres = box.rabbitmq, box.postgres
    verifying = f"sslmode=verify-full&sslrootcert={postgres.ca_file}"
    return {
        "amqp_url": f"{rabbitmq.tls_url}?cafile={rabbitmq.ca_file}",
        "database_url": f"{postgres.create_database(tls=True)}?{verifying}",
    }


async def test_a_job_runs_over_tls_and_no_secret_is_logged(rig, box, tls):
    r = await rig(database=tls["database_url"], amqp_url=tls["amqp_url"], direct_url=box.rabbitmq.url)
    secret = secrets.token_hex(8)
    status = await r.run('echo "$TOKEN"', env={"TOKEN": secret})
    assert await r.read(status) == f"{secret}\n"
    await r.publish("default.submit", {"type": "submit", "job_id": "bad", "job": {"env": {"TOKEN": secret}}})
    await r.events.first(type="refused", job_id="bad")
    encrypted = box.postgres.sql(
        "SELECT DISTINCT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE datname = :'name'",
        name=urlsplit(tls["database_url"]).path[1:],
    )
    assert encrypted == "t"
    await r.worker.stop()
    shown = r.worker.log + repr(r.events.all) + (await command(r.config_file, "dead-letters", "list")).out
    assert "Object missing required field" in shown
    assert not [word for word in (secret, box.rabbitmq.password, box.postgres.password) if word in shown]


async def test_a_certificate_of_another_authority_or_name_is_refused(box, tls, tmp_path):
    ours, theirs = str(box.rabbitmq.ca_file), str(box.postgres.ca_file)
    swapped = {
        key: url.replace(ours, theirs) if ours in url else url.replace(theirs, ours)
        for key, url in tls.items()
    }
    renamed = {key: url.replace("@localhost", "@127.0.0.1") for key, url in tls.items()}
    for urls in (swapped, renamed):
        result = await command(write_config(tmp_path, **urls), "check", "--json")
        refusals = [one["detail"] for one in result.lines if one["check"] == "connection"]
        assert ["certificate verify failed" in detail for detail in refusals] == [True, True], refusals


async def test_failed_logins_and_outages_show_no_password(rig, box, servers):
    password = f"p@ss/{secrets.token_hex(6)}"

    def with_password(url, port=None):
        parts = urlsplit(url)
        login = f"{parts.username}:{quote(password, safe='')}"
        return parts._replace(netloc=f"{login}@{parts.hostname}:{port or parts.port}").geturl()

    r = await rig(workers=0)
    amqp_url, database_url = with_password(box.rabbitmq.url), with_password(box.postgres.url)
    workers = [r.spawn_worker(amqp_url=amqp_url), r.spawn_worker(database_url=database_url)]
    closed = ports.reserve()
    away = r.write_config(
        amqp_url=with_password(amqp_url, closed), database_url=with_password(database_url, closed)
    )
    results = await asyncio.gather(
        process(away, "check"), process(r.write_config(amqp_url=amqp_url), "dead-letters", "list")
    )
    results += [
        await command(away, "store", "adopt"),
        await command(r.config_file, "store", "copy", database_url),
    ]
    for worker in workers:
        await until(lambda: worker.entries("interrupted"), "a failed login")  # noqa: B023
    assert all(result.status for result in results)
    for shown in [*(result.out + result.err for result in results), *(worker.log for worker in workers)]:
        assert shown
        assert password[-12:] not in shown
        assert "Traceback" not in shown
