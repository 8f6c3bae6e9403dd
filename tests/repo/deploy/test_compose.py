"""What can be known of compose.yaml without a Docker engine."""

import re
import subprocess
import sys
from pathlib import Path

import yaml

from broker import config
from sandbox import containers_cluster, users

ROOT = Path(__file__).parents[3]
SERVICES = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]


def dockerfile(service):
    return (ROOT / SERVICES[service]["build"].get("dockerfile", "Dockerfile")).read_text()


def test_ports_are_published_on_loopback_only():
    ports = [port for service in SERVICES.values() for port in service.get("ports", [])]
    assert {port.partition(":")[0] for port in ports} == {"127.0.0.1"}


def test_workers_can_be_scaled():
    assert "container_name" not in SERVICES["worker"]
    assert {port.split(":")[1] for port in SERVICES["worker"]["ports"]} == {""}


def test_workers_wait_until_every_other_service_is_healthy():
    assert all(service["healthcheck"]["test"] for service in SERVICES.values())
    others = {name: {"condition": "service_healthy"} for name in SERVICES if name != "worker"}
    assert SERVICES["worker"]["depends_on"] == others


def test_the_workers_use_the_login_that_the_cluster_shares():
    (cluster,) = config.load(ROOT / "deploy/compose/broker.toml").clusters.values()
    assert cluster.host == containers_cluster.HOST_NAME in SERVICES
    assert cluster.user == users.PREFIX
    assert Path(cluster.key).parent == Path(cluster.known_hosts).parent == containers_cluster.LOGIN
    assert f"login:{containers_cluster.LOGIN}" in SERVICES["cluster"]["volumes"]
    assert f"login:{containers_cluster.LOGIN}:ro" in SERVICES["worker"]["volumes"]
    assert f"\nUSER {containers_cluster.WORKER_UID}:" in dockerfile("worker")


def test_the_build_context_holds_what_the_images_copy_and_nothing_else():
    ignored = (ROOT / ".dockerignore").read_text().splitlines()
    lines = re.findall(r"^COPY ([^-].*) \S+$", dockerfile("worker") + dockerfile("cluster"), re.MULTILINE)
    copied = {name for line in lines for name in line.split()}
    assert "*" in ignored
    assert copied == {line[1:] for line in ignored if line.startswith("!")}
    assert all((ROOT / name).exists() for name in copied)


def test_the_demo_cluster_needs_only_the_standard_library():
    subprocess.run([sys.executable, "-S", "-c", "import sandbox.containers_cluster"], cwd=ROOT, check=True)


def test_the_http_api_is_published_and_takes_the_documented_token():
    settings = config.load(ROOT / "deploy/compose/broker.toml")
    assert f"127.0.0.1::{settings.api_listen.rpartition(':')[2]}" in SERVICES["worker"]["ports"]
    assert settings.token_hashes == [config.token_hash("hpc")]
