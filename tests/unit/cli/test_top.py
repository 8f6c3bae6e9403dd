"""The table of jobs in `top`."""

from broker.cli.user.top.jobs import JobList
from broker.jobs import views
from tests.integration.database import rows


def test_two_tenants_jobs_with_the_same_id_have_a_row_each():
    table = JobList()
    for tenant in "ab":
        table.update(views.status(rows.job("same", tenant=tenant)))
    assert [row.job.tenant for row in table.shown()[0]] == ["b", "a"]
    assert table.move(1).tenant == "a"
    assert table.shown()[1] == 1
