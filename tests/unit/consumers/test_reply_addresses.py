"""Where a reply may be sent."""

import pytest

from broker.amqp.topology import Names
from broker.config import Config, Tenant
from broker.consumers import reply_addresses

SITE = "first.last@alpha"


@pytest.mark.parametrize("tenants", [{}, {name: Tenant(amqp_users=["me"]) for name in ("site", "worker")}])
def test_no_request_can_have_its_reply_sent_to_these_queues(tenants):
    config, names = Config(tenants=tenants), Names("hpc")
    for queue in (names.site_queue(SITE, 1), names.site_queue("alpha", 1), names.worker_queue("ab")):
        assert not reply_addresses.allowed(config, queue, "me")
        assert not any(queue.startswith(names.tenant_prefix(tenant)) for tenant in tenants)
