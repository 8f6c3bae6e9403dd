"""Which settings of file stores are accepted."""

import pytest

from broker import config
from broker.staging.stores.settings import open_all, open_store

SECRET = "s3cr3t/value"
KEYS = {"access_key_id": "someone", "secret_access_key": SECRET}
TRUST = {"tenants_trust_each_other": True}


def s3(url, endpoint=None, **more):
    return {"url": url, "options": KEYS | ({"endpoint": endpoint} if endpoint else {}), **more}


def opened(first, second=None):
    """Tenant `a` has the first store, and `b` the second, or else the first too."""
    stores = {"one": first} | ({"two": second} if second else {})
    tenants = {"a": ["one"], "b": ["two" if second else "one"]}
    tables = {name: {"amqp_users": [name], "stores": used} for name, used in tenants.items()}
    return open_all(config.parse({"stores": stores, "tenants": tables}))


@pytest.mark.parametrize(
    "stores",
    [
        [s3("s3://b/x")],
        [s3("s3://b/{Tenant}")],
        [s3("s3://b/${tenant}")],
        [s3("s3://b/{tenant}/../x")],
        [s3("s3://b/x"), s3("S3A://b/x/")],
        [s3("s3://b"), s3("s3://b/x/{tenant}")],
        [s3("s3://b/{tenant}"), s3("s3://b/a/deep")],
        [s3("s3://b/x", **TRUST), s3("s3://b/x")],
        [s3("s3://b/x"), s3("https://b.s3.eu-west-1.amazonaws.com/x/y")],
        [s3("s3://b/x", "https://S3.invalid:443/"), s3("s3://b/x", "https://s3.invalid")],
        [s3("s3://b/x", "https://s3.invalid"), s3("s3://b/x")],
    ],
)
def test_stores_that_overlap_between_tenants_are_a_settings_error(stores):
    with pytest.raises(config.ConfigError, match=r"^stores\.(one|two)\.url: .*tenant"):
        opened(*stores)


@pytest.mark.parametrize(
    "stores",
    [
        [s3("s3://b/{tenant}")],
        [s3("s3://data-{tenant}")],
        [s3("s3://b/x", **TRUST)],
        [s3("s3://b/x"), s3("s3://b/xy")],
        [s3("s3://b/{tenant}"), s3("s3://b/{tenant}/y")],
        [s3("s3://b", **TRUST), s3("s3://b/x", **TRUST)],
        [s3("s3://b/x", "https://one.invalid"), s3("s3://b/x", "https://two.invalid")],
    ],
)
def test_stores_that_are_apart_or_trusted_are_accepted(stores):
    assert len(opened(*stores)) == 2


def test_directories_are_compared_by_where_they_lead(tmp_path):
    (tmp_path / "a/inner").mkdir(parents=True)
    assert len(opened({"url": (tmp_path / "{tenant}").as_uri()})) == 2
    (tmp_path / "b").symlink_to("a/inner")

    for stores in ([f"{tmp_path}/{{tenant}}"], [f"file://{tmp_path}/a", f"{tmp_path}/b/"]):
        with pytest.raises(config.ConfigError, match="the files of b would lie in one, where a could"):
            opened(*({"url": url} for url in stores))
    with pytest.raises(config.ConfigError, match="there is no directory"):
        opened({"url": f"{tmp_path}/unmounted/{{tenant}}"})


@pytest.mark.parametrize(
    ("url", "options", "key"),
    [
        ("bucket/prefix", {}, "url"),
        ("ftp://host/x", {}, "url"),
        ("memory:///", {}, "url"),
        ("https://files.invalid/bucket", {}, "url"),
        (f"s3://someone:{SECRET}@bucket/x", {}, "url"),
        (f"az://container/x?sig={SECRET}", {}, "url"),
        ("file://relative/path", {}, "url"),
        ("file:///no/such/directory", {}, "url"),
        ("file:///", {"region": "x"}, "options"),
        ("s3://bucket", KEYS | {"regoin": "x"}, "options.regoin"),
        ("s3://bucket", KEYS | {"endpoint": "localhost:9000"}, "options.endpoint"),
        ("s3://bucket", KEYS | {"skip_signature": "perhaps"}, "options.skip_signature"),
        ("s3://bucket", KEYS | {"timeout": "soon"}, "options.timeout"),
        ("s3://bucket", {"secret_access_key": SECRET}, "options"),
        ("s3://bucket", KEYS | {"access_key_id": "some\none"}, "options.access_key_id"),
        ("s3://bucket", KEYS | {"region": "US East"}, "options.region"),
        ("gs://bucket", {"service_account_key": f'"{SECRET}"'}, "options"),
        ("az://container", {"account_name": "a", "account_key": f"{SECRET}!"}, "options"),
    ],
)
def test_bad_settings_name_their_key_and_no_secret(url, options, key):
    with pytest.raises(config.ConfigError) as error:
        open_store("data", config.FileStore(url=url, options=options))

    assert str(error.value).startswith(f"stores.data.{key}: ")
    assert SECRET not in str(error.value)
