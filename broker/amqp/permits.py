"""The RabbitMQ permissions of workers and tenants, in the form of RabbitMQ's definitions files."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from broker.amqp.topology import Names

_NOTHING = "^$"


class Permit(Struct):
    """Patterns of queue and exchange names."""

    user: str
    vhost: str
    configure: str
    write: str
    read: str


class TopicPermit(Struct):
    """Patterns of the routing keys that a user may publish with and bind to."""

    user: str
    vhost: str
    exchange: str
    write: str
    read: str


def needed(
    names: Names,
    vhost: str,
    worker: str,
    users_by_tenant: Mapping[str, Sequence[str]],
    operators: Sequence[str] = (),
) -> tuple[list[Permit], list[TopicPermit]]:
    """Return the permissions that the workers' login and each tenant's logins need.

    Names of namespaces and tenants need no escaping, because they hold no character that is special in a
    pattern.
    """
    everything = rf"^{names.namespace}\."
    # The default exchange reaches every queue, so only workers may use it, for replies.
    permits = [Permit(worker, vhost, everything, rf"{everything}|^amq\.default$", everything)]
    topics = []
    for user in sorted({user for users in users_by_tenant.values() for user in users} - {worker, *operators}):
        tenants = "|".join(tenant for tenant, users in users_by_tenant.items() if user in users)
        keys, own = rf"^({tenants})\.", rf"{everything}({tenants})\."
        permits.append(Permit(user, vhost, own, f"{own}|{everything}requests$", f"{own}|{everything}events$"))
        topics.append(TopicPermit(user, vhost, names.requests, keys, _NOTHING))
        topics.append(TopicPermit(user, vhost, names.events, _NOTHING, keys))
    for user in sorted({*operators} - {worker}):
        # Of other tenants' names, an operator gets only the random ones that a client gives its own queues.
        tenants = "|".join(["_", *(tenant for tenant, users in users_by_tenant.items() if user in users)])
        own = rf"{everything}(({tenants})\.|[^.]+\.(replies|events)\.[0-9a-f]{{24,}}$)"
        permits.append(Permit(user, vhost, own, f"{own}|{everything}requests$", f"{own}|{everything}events$"))
        topics.append(TopicPermit(user, vhost, names.requests, ".*", _NOTHING))
        topics.append(TopicPermit(user, vhost, names.events, _NOTHING, ".*"))
    return permits, topics
