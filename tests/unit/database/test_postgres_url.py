"""What a PostgreSQL URL means."""

import pytest

from broker.database.postgres_url import PostgresUrl


@pytest.mark.parametrize(
    "rest, remote",
    [
        ("/db", False),
        ("u:p@LOCALHOST:5432/db", False),
        ("127.0.0.2,localhost:5433/db?host=127.0.0.2,::1", False),
        ("%2Frun%2Fpostgresql/db", False),
        ("/db?host=/run/postgresql", False),
        ("localhost.site.test/db", True),
        ("127.0.0.1.site.test/db", True),
        ("localhost:p@192.0.2.1/db", True),
        ("[2001:db8::1]/db", True),
        ("db.site.test/db?host=localhost", False),  # As in psql, the option wins.
        ("localhost/db?host=db.site.test", True),
    ],
)
def test_remote_means_neither_loopback_nor_a_unix_socket(rest, remote):
    assert PostgresUrl(f"postgresql://{rest}").verified is remote


def test_channel_binding_is_also_read_from_libpqs_variable(monkeypatch):
    url = "postgresql://db.site.test/db?sslmode=require"
    assert not PostgresUrl(url).verified
    monkeypatch.setenv("PGCHANNELBINDING", "require")
    assert PostgresUrl(url).verified
