"""Jobs by state over time, and the search for jobs."""

import time

import sqlalchemy as sa

from broker.config import Config
from broker.database import dashboard
from broker.jobs import views
from broker.messages.dashboard import Activity, GetActivity, Matches, Search
from broker.messages.requests import MAX_PAGE

_MOST_INTERVALS = 72
_INTERVALS = [60 * minutes for minutes in (1, 5, 10, 30, 60, 180, 360, 720)]


def activity(db: sa.Connection, config: Config, tenant: str, question: GetActivity) -> Activity:
    span, tenants = question.hours * 3600, config.tenant_names(tenant)
    interval = next(seconds for seconds in _INTERVALS if span <= seconds * _MOST_INTERVALS)
    count = span // interval
    start = (int(time.time()) // interval - count + 1) * interval
    ended = dashboard.activity(db, tenants, start, interval, count)
    accepted, current = ended.pop("accepted"), dashboard.unfinished_counts(db, tenants)
    # Going back from the present, each interval's arrivals are taken out and its ends are put back.
    unfinished = [sum(current.values())]
    for number in range(count - 1, 0, -1):
        unfinished.append(unfinished[-1] - accepted[number] + sum(one[number] for one in ended.values()))
    return Activity(
        start=views.moment(start),
        interval_seconds=interval,
        ended=ended,
        # Jobs that ended between the two statements can make a figure a little too low.
        unfinished=[max(0, figure) for figure in reversed(unfinished)],
        current=current,
    )


def search(db: sa.Connection, config: Config, tenant: str, question: Search) -> Matches:
    """If there are too many, exact matches are kept first, and then the newest."""
    names = config.tenant_names(tenant)
    found = [match for name in names for match in dashboard.search(db, name, question.text, MAX_PAGE + 1)]
    ids = list(dict.fromkeys(job_id for _, _, job_id in sorted(found, reverse=True)))
    return Matches(ids[:MAX_PAGE], more=len(ids) > MAX_PAGE)
