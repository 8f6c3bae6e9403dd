"""What each role may ask, and how an operator's request for all tenants is made from one for each."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from broker.api.calls import Caller, Command, Unreadable
from broker.config import ALL_TENANTS, Config
from broker.messages.inventory import ClusterInfo
from broker.messages.replies import Clusters, Error, Jobs, Reply
from broker.messages.requests import (
    Bulk,
    Cancel,
    CountJobs,
    History,
    List,
    ListClusters,
    ListNodes,
    ListTenants,
    Query,
    Request,
    SumUsage,
)
from broker.messages.states import Code

_LISTED = 100
_FOR_OPERATORS = ("drain", "pause", "resume", "audit")
_ACROSS_TENANTS = (
    List | SumUsage | History | ListClusters | ListNodes | Cancel | CountJobs | Bulk | ListTenants
)


def may_operate(config: Config, caller: Caller) -> bool:
    """An operator's RabbitMQ login counts even where it acts as one of a tenant's own."""
    listed = caller.via == "amqp" and caller.user in config.operators.amqp_users
    return caller.operator or listed or not config.has_roles


def refusal(config: Config, caller: Caller, request: Request | Unreadable) -> Error | None:
    """Why the caller may not send this request. Such a refusal is not announced to the tenant."""
    if caller.read_only and not isinstance(request, Query):
        return Error(code=Code.FORBIDDEN, message=f"a read-only caller may not send `{request.type}`")
    if request.type in _FOR_OPERATORS and not may_operate(config, caller):
        return Error(code=Code.FORBIDDEN, message=f"only an operator may send `{request.type}`")
    if caller.operator and request.type == "submit":
        return Error(code=Code.FORBIDDEN, message="an operator may not submit jobs under a tenant's login")
    if caller.tenant != ALL_TENANTS:
        return None
    if isinstance(request, Unreadable):
        return request.error
    if request.type in _FOR_OPERATORS:
        return None
    if not isinstance(request, _ACROSS_TENANTS) or getattr(request, "job_id", None):
        return Error(code=Code.INVALID, message=f"this `{request.type}` is about one tenant; name the tenant")
    return None


def for_each_tenant(config: Config, command: Command) -> list[Command]:
    if command.caller.tenant != ALL_TENANTS or not isinstance(command.request, Cancel):
        return [command]
    tenants = config.tenant_names(ALL_TENANTS)
    return [replace(command, caller=replace(command.caller, tenant=name)) for name in tenants]


def merged(replies: Sequence[Reply]) -> Reply:
    """One reply from those of the commands that `for_each_tenant` returned."""
    pages = [reply for reply in replies if isinstance(reply, Jobs)]
    if len(replies) == 1 or len(pages) < len(replies):
        return next((reply for reply in replies if isinstance(reply, Error)), replies[0])
    jobs = sorted((job for page in pages for job in page.jobs), key=lambda job: job.accepted_at, reverse=True)
    return Jobs(jobs=jobs[:_LISTED], matched=sum(page.matched or 0 for page in pages))


def merged_clusters(replies: Sequence[Clusters]) -> Clusters:
    """Each cluster once, with all tenants' jobs. If one tenant's login is not up, that is what is shown."""
    by_name: dict[str, ClusterInfo] = {}
    for info in (info for reply in replies for info in reply.clusters):
        if known := by_name.get(info.cluster):
            jobs = dict(Counter(known.jobs) + Counter(info.jobs))
            info = replace(known if info.health == "up" else info, jobs=jobs)
        by_name[info.cluster] = info
    return Clusters(clusters=[by_name[name] for name in sorted(by_name)])
