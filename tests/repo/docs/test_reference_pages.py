"""The reference pages say what the code does."""

import json
import re
import tomllib
from pathlib import Path

import msgspec
import pytest
from prometheus_client.metrics import MetricWrapperBase

from broker import config, metrics
from broker.executors.host.executor import Machine
from broker.executors.sge.settings import GridEngineNames
from broker.ssh.shell import start_command
from tests.support.commands import command, write_config

DOCS = Path(__file__).parents[3] / "docs"
SECTIONS = {
    "Top level": config.Config,
    "`[clusters.NAME]`": config.Cluster,
    "`[clusters.NAME.defaults]`": config.Defaults,
    "`[clusters.NAME.container]`": config.ContainerRuntime,
    "`[clusters.NAME.cache]`": config.Cache,
    "`[clusters.NAME.pools.NAME]`": config.Pool,
    "`[clusters.NAME.sge]`": GridEngineNames,
    "`[clusters.NAME.machine]`": Machine,
    "`[stores.NAME]`": config.FileStore,
    "`[operators]`": config.Operators,
    "`[oidc]`": config.Oidc,
    "`[tenants.NAME]`": config.Tenant,
    "`[tenants.NAME.budget]`": config.Budget,
    "`[tenants.NAME.logins.CLUSTER]`": config.Login,
}


def table(page, heading):
    """The second cell of each row, by the first."""
    text = (DOCS / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return {key: cell.strip() for key, cell in re.findall(r"^\| `(\w+)` \|([^|]*)\|", text, re.MULTILINE)}


def documented_default(field):
    if field.required:
        return "required"
    return "" if field.default in (None, msgspec.NODEFAULT) else f"`{json.dumps(field.default)}`"


@pytest.mark.parametrize("heading", SECTIONS)
def test_every_key_is_listed_with_its_default(heading):
    fields = msgspec.structs.fields(SECTIONS[heading])
    own = [
        field
        for field in fields
        if field.name != "sections"
        and not {field.type, *getattr(field.type, "__args__", ())} & {*SECTIONS.values()}
    ]
    assert table("reference/configuration.md", heading) == {
        field.name: documented_default(field) for field in own
    }


def test_every_metric_is_listed_with_its_labels():
    declared = {
        metric._name.removeprefix("hpc_broker_") + "_total" * (metric._type == "counter"): ", ".join(
            f"`{label}`" for label in metric._labelnames
        )
        for metric in vars(metrics).values()
        if isinstance(metric, MetricWrapperBase)
    }
    assert table("reference/operations.md", "Metrics") == declared


@pytest.mark.parametrize(
    "page",
    [str(page.relative_to(DOCS)) for page in sorted(DOCS.rglob("*.md")) if "```toml" in page.read_text()],
)
def test_the_example_settings_are_valid(page):
    for example in re.findall(r"```toml\n(.*?)```", (DOCS / page).read_text(), re.DOTALL):
        if "[build-system]" not in example:
            config.parse(tomllib.loads(example))


async def test_the_example_permissions_are_what_is_printed(tmp_path):
    file = write_config(
        tmp_path, amqp_url="amqp://broker@localhost/", tenants={"physics": {"amqp_users": ["physics-app"]}}
    )
    assert (
        f"$ hpc-broker permissions\n{(await command(file, 'permissions')).out}```"
        in (DOCS / "how-to/set-up-tenants.md").read_text()
    )


def test_every_alert_is_listed():
    alerts = re.findall(r"alert: (\w+)", (DOCS.parent / "deploy/monitoring/alerts.yaml").read_text())
    assert set(table("how-to/monitor.md", "Set up metrics and alerts")) == set(alerts)


def test_administrators_are_shown_the_command_that_sshd_is_asked_for():
    assert f"```sh\n{start_command()}\n```" in (DOCS / "reference/login-node.md").read_text()
