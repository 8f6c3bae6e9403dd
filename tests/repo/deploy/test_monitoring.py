"""The alert rules and the dashboard ask for what a worker serves."""

import json
import re
import subprocess
from collections import defaultdict
from pathlib import Path

import aiohttp
import yaml
from prometheus_client.parser import text_string_to_metric_families

from sandbox import commands, ports
from tests.support import GATE, until

MONITORING = Path(__file__).parents[3] / "deploy/monitoring"
CASES = Path(__file__).with_name("alert_cases.yaml")
(GROUP,) = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
PANEL_QUERIES = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]


def promtool(*args):
    result = subprocess.run([commands.program("promtool"), *args], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_each_alert_fires_when_it_should_and_only_then():
    promtool("test", "rules", CASES)
    assert set(re.findall(r'alertname="(\w+)"', CASES.read_text())) == {r["alert"] for r in GROUP["rules"]}


def test_the_dashboards_queries_are_promql(tmp_path):
    rules = [
        {"record": f"query{number}", "expr": query["expr"].replace("$__rate_interval", "5m")}
        for number, query in enumerate(PANEL_QUERIES)
    ]
    (tmp_path / "rules.yaml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules.yaml")


async def test_a_worker_serves_every_metric_and_label_that_they_name(rig):
    address = f"{ports.HOST}:{ports.reserve()}"
    rig = await rig(http_listen=address)
    unfinished = await rig.submit(GATE)
    await rig.run()
    await rig.events.reaches(unfinished, "running")

    async def whole_scrape():
        async with aiohttp.request("GET", f"http://{address}/metrics") as response:
            text = await response.text()
        # A scrape leaves out what the database or RabbitMQ does not tell in time.
        return not re.search(r"^hpc_broker_(outbox_backlog|dead_letters) NaN", text, re.MULTILINE) and text

    families = text_string_to_metric_families(await until(whole_scrape, "a whole scrape"))
    await rig.open_gate(unfinished)
    served = defaultdict(list)
    for sample in (sample for family in families for sample in family.samples):
        served[sample.name].append(sample.labels | {"instance": address})

    uses = [(rule["expr"], json.dumps(rule["annotations"])) for rule in GROUP["rules"]]
    uses += [(query["expr"], query.get("legendFormat", "")) for query in PANEL_QUERIES]
    uses += [(item["query"], "") for item in DASHBOARD["templating"]["list"] if item["type"] == "query"]
    for query, caption in uses:
        labels = re.findall(r"\w+", " ".join(re.findall(r"\bby \((.*?)\)", query)))
        labels += re.findall(r'(\w+)=~?"', query) + re.findall(r"\{\{ ?(?:\$labels\.)?(\w+)", caption)
        # A counter must be there at zero, or `increase` misses its first step.
        values = dict(re.findall(r'(\w+)="(\w+)"', query))
        names = re.findall(r"\bhpc_broker_\w+", query)
        assert names, query
        for name in names:
            assert any(set(labels) <= s.keys() and values.items() <= s.items() for s in served[name]), query
