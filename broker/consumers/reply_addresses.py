"""Where a reply may go. Workers can write to every queue, and must not lend that right to a sender."""

import re

from broker.config import ALL_TENANTS, Config

# These queue names are random, so only the client that declared the queue knows them. RabbitMQ makes the
# first two forms. aio-pika makes the third, so that a queue keeps its name after a reconnection.
_SERVER_NAMED = re.compile(r"amq\.gen-.+|amq\.rabbitmq\.reply-to\..+|amq_[0-9a-f]{32}")
_RANDOM_REPLY_QUEUE = re.compile(r"replies\.[0-9a-fA-F-]{24,}")


def allowed(config: Config, address: str, user: str | None) -> bool:
    """Whether a request from this login may name the address in `reply_to`."""
    namespace, tenant, rest = _parts(address)
    if not config.tenants:
        # This keeps out the broker's own queues, such as `hpc.submit`.
        return namespace != config.namespace or rest is not None
    if _SERVER_NAMED.fullmatch(address):
        return True
    owner = config.operators if tenant == ALL_TENANTS else config.tenants.get(tenant or "")
    return namespace == config.namespace and rest is not None and bool(owner and user in owner.amqp_users)


def takes_refusal(config: Config, address: str, claimed_tenant: str) -> bool:
    """Whether a sender who may not act for the tenant can still be told so at this address.

    Such a sender has named its queue as the tenant's own users do. Nothing shows who declared a queue, but
    nobody else can guess the name of a reply queue that ends in a random id.
    """
    namespace, tenant, rest = _parts(address)
    ours = (namespace, tenant) == (config.namespace, claimed_tenant)
    return ours and bool(_RANDOM_REPLY_QUEUE.fullmatch(rest or ""))


def _parts(address: str) -> list[str | None]:
    """The namespace, the tenant and the rest, as far as the name has them."""
    return [*address.split(".", 2), None, None][:3]
