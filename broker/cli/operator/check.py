"""`hpc-broker check`: try everything that a worker needs, side by side, and say what to mend."""

import asyncio
from collections.abc import Awaitable, Iterable, Iterator
from itertools import combinations

from broker.cli.arguments import options, values
from broker.cli.operator import terminal
from broker.cli.render import output
from broker.config import Config
from broker.diagnostics import servers, unfinished_jobs
from broker.diagnostics.findings import Finding, Report
from broker.diagnostics.site import SiteCheck
from broker.diagnostics.trial_job import Trial
from broker.executors import registry
from broker.worker import log_format

_STYLES = {"ok": "green", "warning": "yellow", "failed": "bold red"}


async def check(
    *clusters: str,
    job: bool = False,
    login: bool = False,
    queue: str | None = None,
    account: str | None = None,
    wait: str = "5m",
    json: options.Json = False,
) -> int:
    """Try RabbitMQ, the database, the file stores and each login, and say how to mend what fails.

    It is safe beside running workers. The exit status is 1 if anything failed.

    Parameters
    ----------
    clusters
        Only these clusters. Default: all.
    job
        Also run a tiny job with each login, to prove that compute nodes see the spool.
    login
        Also try the clusters that have `interactive = true`, and ask their prompts here.
    queue
        The queue for that job.
    account
        The account for that job.
    wait
        How long that job may take, with its wait in the queue.
    """
    settings = options.settings()
    registry.check_settings(settings)
    if unknown := [name for name in clusters if name not in settings.clusters]:
        raise options.UsageError(
            f"there is no cluster {unknown[0]!r}; there is {', '.join(settings.clusters) or 'none'}"
        )
    if (queue or account) and not job:
        raise options.UsageError("--queue and --account are for --job")
    trial = Trial(queue, account, values.seconds("--wait", wait) or 0) if job else None
    log_format.quieten_libraries()

    sites = [
        SiteCheck(settings, site) for site in settings.sites() if not clusters or site.cluster in clusters
    ]
    for site in sites:
        if login and site.site.settings.interactive:
            await site.log_in_with(terminal.ask)
    database_id = asyncio.create_task(servers.check_database(database := Report("database"), settings))
    rabbitmq, jobs, files, rest = (
        Report("RabbitMQ"),
        Report("jobs"),
        Report("file stores"),
        Report("settings"),
    )
    steps: list[tuple[Report, Awaitable[object]]] = [
        (database, database_id),
        (rabbitmq, asyncio.create_task(servers.rabbitmq(rabbitmq, settings, database_id))),
        (jobs, asyncio.create_task(unfinished_jobs.run(jobs, settings, database_id, clusters))),
        (files, asyncio.create_task(servers.file_stores(files, settings))),
        *((site.report, asyncio.create_task(site.run(trial))) for site in sites),
    ]
    for report, step in steps:
        await step
        _show(report, json)
    _check_settings(rest, settings, sites)
    _show(rest, json)
    reports = [rest, *(report for report, _ in steps)]
    return int(any(finding.result == "failed" for report in reports for finding in report.findings))


def _check_settings(report: Report, settings: Config, sites: list[SiteCheck]) -> None:
    if not settings.clusters:
        report.fail("clusters", "there are none", "Add a [clusters.NAME] table, or pass --config.")
    for name in sorted(settings.clusters.keys() - {site.cluster for site in settings.sites()}):
        report.warn("clusters", f"no tenant may use {name}", "Add it to a tenant's `clusters`.")
    for first, second, user in _sharing(settings, sites):
        report.fail(
            "logins",
            f"tenants {first} and {second} both log in as {user}, and could read each other's files",
            "Give each a login of its own, or set the cluster's `tenants_trust_each_other`.",
        )


def _sharing(settings: Config, sites: Iterable[SiteCheck]) -> Iterator[tuple[str, str, str]]:
    """Find tenants that share a login.

    The settings alone cannot show that, because an ssh config may give one login several names.
    """
    logins = {check.site.name: check.login for check in sites}
    uses = [(name, site) for name in settings.tenants for site in settings.sites(name)]
    for (first, one), (second, other) in combinations(uses, 2):
        trusting = one.settings.tenants_trust_each_other and other.settings.tenants_trust_each_other
        login = logins.get(one.name)
        if login and login == logins.get(other.name) and first != second and not trusting:
            yield first, second, login


def _show(report: Report, json: bool) -> None:
    if json:
        for finding in report.findings:
            output.print_json(finding)
    elif report.findings:
        output.say(output.text(report.subject, "bold"))
        for finding in report.findings:
            _show_one(finding)


def _show_one(finding: Finding) -> None:
    result = output.text(f"  {finding.result:7}", _STYLES[finding.result])
    output.say(result, f"{finding.check:11}", finding.detail)
    if finding.remedy:
        output.say(" " * 21, output.text(finding.remedy, "cyan"))
