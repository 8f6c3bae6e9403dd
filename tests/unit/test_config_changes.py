"""Which running services a change of settings concerns."""

import pytest

from broker import config
from broker.config import changes

HOST = {"scheduler": "slurm", "host": "login.example.org"}
CLUSTERS = {"alpha": HOST | {"user": "a"}, "beta": HOST | {"user": "b"}}
TENANTS = {"a": {"clusters": ["alpha"]}, "b": {"clusters": ["beta"]}}
RUNNING = config.parse({"clusters": CLUSTERS, "tenants": TENANTS})


@pytest.mark.parametrize(
    ("change", "sites"),
    [
        ({"tenants": TENANTS | {"a": TENANTS["a"] | {"token_hashes": [config.token_hash("x")]}}}, []),
        ({"operators": {"amqp_users": ["x"]}}, []),
        ({"tenants": TENANTS | {"c": {}}}, []),
        ({"tenants": TENANTS | {"a": TENANTS["a"] | {"budget": {"core_hours": 1}}}}, ["alpha"]),
        ({"clusters": CLUSTERS | {"beta": CLUSTERS["beta"] | {"poll_interval": 5}}}, ["beta"]),
        ({"retention_days": 1}, ["alpha", "beta"]),
    ],
)
def test_only_the_sites_concerned_start_again(change, sites):
    new = config.parse({"clusters": CLUSTERS, "tenants": TENANTS} | change)
    assert [
        name for name in CLUSTERS if changes.for_services(RUNNING, name) != changes.for_services(new, name)
    ] == sites


def test_no_change_opens_the_broker_to_everybody():
    with pytest.raises(config.ConfigError, match="no sender would be checked"):
        changes.live_part(RUNNING, config.parse({"clusters": CLUSTERS}))
    without_last_operator = config.parse({"clusters": CLUSTERS, "operators": {"token_hashes": []}})
    assert changes.live_part(without_last_operator, without_last_operator)[0].has_roles
    assert not config.parse({"clusters": CLUSTERS}).has_roles
