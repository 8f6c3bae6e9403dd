"""The requests that are timed, each as every interface spells it."""

import asyncio
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import SCRIPT
from broker import Client
from broker.messages.requests import MAX_FETCH_BYTES, MAX_LOG_BYTES, MAX_PAGE

MANY = 1000
# The second cluster is down, so that its jobs cost the scheduler nothing.
WAITING = {"cluster": "c1", "script": SCRIPT}
_LONGER = {"resources": {"walltime": "1h"}}


class Page(NamedTuple):
    """The same request in the dashboard. Without buttons, it is the opening of the page that is timed."""

    route: str
    selector: str  # The request has been answered once such an element is there, and holds `text`.
    text: str = ""
    buttons: tuple[str, ...] = ()


class Case(NamedTuple):
    """Each sample has a name, which `call` and `messages` are given and which replaces `{name}`."""

    call: Callable
    messages: Callable | None
    command: str | None
    page: Page | None = None
    before: Callable | None = None  # It takes a client and the name, and is not timed.
    after: Callable | None = None


def named(name, jobs):
    return [f"{name}-{number}" for number in range(jobs)]


def one(kind, **fields):
    return lambda _: [{"type": kind, **fields}]


def submits(jobs):
    return lambda name: [{"type": "submit", "job_id": id_, "job": WAITING} for id_ in named(name, jobs)]


def waiting(jobs, **fields):
    """The jobs have the sample's name as their label `of`."""

    async def prepare(client, name):
        job = WAITING | {"labels": {"of": name}} | fields
        await client.submit_many(dict.fromkeys(named(name, jobs), job))

    return prepare


def cancelled(jobs):
    async def prepare(client, name):
        await waiting(jobs)(client, name)
        await client.cancel_labelled({"of": name})
        await client.wait_many(named(name, jobs))

    return prepare


async def _held(client, name):
    """Only a job that the scheduler holds has a button to release it."""
    async with client.events([f"{name}-0"], states=["held"]) as events:
        await waiting(1, cluster="c0", hold=True)(client, name)
        await anext(events)


def _control(kind, *arguments, words="", buttons=(), before=None, **fields):
    return Case(
        lambda c, name: getattr(c, kind)(f"{name}-0", *arguments),
        lambda name: [{"type": kind, "job_id": f"{name}-0", **fields}],
        f"{kind} {words} {{name}}-0",
        Page("jobs/default/{name}-0", ".notice", kind, buttons) if buttons else None,
        before or waiting(1),
    )


def _whole_log(client, _name):
    async def read():
        return [piece async for piece in client.follow("wordy")]

    return read() if isinstance(client, Client) else list(client.follow("wordy"))


async def _write_jobs(_client, name):
    lines = (json.dumps({"job_id": job_id, "job": WAITING}) for job_id in named(name, MANY))
    await asyncio.to_thread(Path(f"{name}.jsonl").write_text, "\n".join(lines))


def _drain(client, _name):
    return client.drain("c0")


def _undrain(client, _name):
    return client.resume("c0")


_LARGE = {"of": "large"}
QUERIES = {
    "get": Case(
        lambda c, _: c.get("small"),
        one("get", job_id="small"),
        "status small",
        Page("jobs/default/small", "h1 .badge"),
    ),
    "get, 1,000 outputs": Case(
        lambda c, _: c.get("wordy"),
        one("get", job_id="wordy"),
        "status wordy",
        Page("jobs/default/wordy", "[aria-label=Outputs] a"),
    ),
    "list, 50": Case(
        lambda c, _: c.list(limit=50), one("list", limit=50), "list --limit 50", Page("jobs", "[data-row]")
    ),
    "list, 1,000": Case(
        lambda c, _: c.list(labels=_LARGE),
        one("list", labels=_LARGE, limit=MAX_PAGE),
        "list --all --label of=large",
    ),
    "count, 1,000": Case(
        lambda c, _: c.count({"labels": _LARGE}),
        one("count", filter={"labels": _LARGE}),
        None,
        Page("jobs?label=of=large", "main", "of 1,000 jobs"),
    ),
    "wait": Case(lambda c, _: c.wait("small"), None, "wait small"),
    "wait, 1,000": Case(lambda c, _: c.wait_many(named("large", MANY)), None, "wait --label of=large"),
    "history": Case(
        lambda c, _: c.history("small"),
        one("history", job_id="small"),
        "history small",
        Page("jobs/default/small", "[aria-label=Timeline] strong"),
    ),
    "history, 2,000": Case(lambda c, _: c.history(), one("history", limit=MAX_PAGE), "history"),
    "results": Case(lambda c, _: c.results("small"), None, "results small"),
    "logs": Case(
        lambda c, _: c.logs("small"),
        one("logs", job_id="small"),
        "logs small",
        Page("jobs/default/small", ".log", "x"),
    ),
    "logs, 5 MB": Case(_whole_log, one("logs", job_id="wordy", max_bytes=MAX_LOG_BYTES), "logs wordy"),
    "fetch": Case(
        lambda c, name: c.fetch("small", name), one("fetch", job_id="small"), "fetch small --to {name}"
    ),
    "fetch, 1,000 files": Case(
        lambda c, name: c.fetch("wordy", name),
        one("fetch", job_id="wordy", max_bytes=MAX_FETCH_BYTES),
        "fetch wordy --to {name}",
    ),
    "usage": Case(
        lambda c, _: c.usage(["cluster"]),
        one("usage", group_by=["cluster"]),
        "usage --by cluster",
        Page("usage", ".plot"),
    ),
    "usage, by label": Case(
        lambda c, _: c.usage(["label:of"]),
        one("usage", group_by=["label:of"]),
        "usage --by label:of",
        Page("usage?by=label:of", ".plot"),
    ),
    "clusters": Case(
        lambda c, _: c.clusters(), one("clusters"), "clusters", Page("clusters", "main a", "c0")
    ),
    "nodes": Case(
        lambda c, _: c.nodes("c0"),
        one("nodes", cluster="c0"),
        "nodes c0",
        Page("clusters/c0", "[role=group][aria-label=Nodes] a"),
    ),
    "explain": Case(
        lambda c, _: c.explain({"script": SCRIPT}), one("explain", job={"script": SCRIPT}), "explain --cpus 1"
    ),
    "tenants": Case(
        lambda c, _: c.tenants(), one("tenants"), "tenants", Page("tenants", "[aria-label=default] button")
    ),
}
_CHANGES = {
    "submit": Case(lambda c, name: c.submit(name, WAITING), submits(1), "submit --cluster c1 --wrap true"),
    "hold": _control("hold", words="--no-wait", buttons=("Hold",)),
    "release": _control("release", words="--no-wait", buttons=("Release",), before=_held),
    "update": _control("update", _LONGER, words="--no-wait --walltime 1h", changes=_LONGER),
    "signal": Case(
        lambda c, _: c.signal("running", "USR1"),
        one("signal", job_id="running", signal="USR1"),
        "signal running USR1",
    ),
    "cancel": _control("cancel", buttons=("Cancel", "Cancel the job")),
    "rerun": _control("rerun", buttons=("Rerun", "Rerun the job"), before=cancelled(1)),
    "drain": Case(
        _drain,
        one("drain", cluster="c0"),
        "drain c0",
        Page("clusters/c0", "button", "Resume", ("Drain", "Drain the cluster")),
        after=_undrain,
    ),
    "resume": Case(
        _undrain,
        one("resume", cluster="c0"),
        "resume c0",
        Page("clusters/c0", "button", "Drain", ("Resume",)),
        _drain,
    ),
    "pause": Case(
        lambda c, _: c.pause("default"),
        one("pause", tenant="default"),
        "pause default",
        Page("tenants", "button", "Resume", ("Pause", "Pause the tenant")),
        after=lambda c, _: c.resume(tenant="default"),
    ),
    "audit, 50": Case(
        lambda c, _: c.audit(limit=50), one("audit", limit=50), "audit --limit 50", Page("audit", "tbody tr")
    ),
    "cancel, 1,000": Case(
        lambda c, name: c.cancel_labelled({"of": name}),
        lambda name: [{"type": "cancel", "labels": {"of": name}}],
        "cancel --label of={name}",
        before=waiting(MANY),
    ),
    "bulk hold, 1,000": Case(
        lambda c, name: c.bulk("hold", {"labels": {"of": name}}),
        lambda name: [{"type": "bulk", "action": "hold", "filter": {"labels": {"of": name}}}],
        "hold --yes --label of={name}",
        Page("jobs?label=of={name}", ".notice", "hold for 1,000", ("Hold", "Hold 1,000 jobs")),
        waiting(MANY),
    ),
    "submit, 1,000": Case(
        lambda c, name: c.submit_many(dict.fromkeys(named(name, MANY), WAITING)),
        submits(MANY),
        "submit {name}.jsonl",
        before=_write_jobs,
    ),
}
# The queries come first, so that the jobs which the others add do not change their answers.
CASES = QUERIES | _CHANGES
