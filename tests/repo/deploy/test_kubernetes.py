"""The manifests fit the Kubernetes schemas, each other, the image and the worker's settings."""

import re
from pathlib import Path, PurePosixPath

import kubernetes_validate
import pytest
import yaml

from broker import config
from broker.amqp.topology import LANES, Names

ROOT = Path(__file__).parents[3]
BASE = ROOT / "deploy/kubernetes/base"
AUTOSCALED = ROOT / "deploy/kubernetes/autoscaled"
DOCKERFILE = (ROOT / "Dockerfile").read_text()
SETTINGS = config.load(BASE / "broker.toml")


def kustomization(folder):
    return yaml.safe_load((folder / "kustomization.yaml").read_text())


def resources(folder):
    """By kind: those that the folder's kustomization lists, with its bases'."""
    found = {}
    for name in kustomization(folder)["resources"]:
        if (folder / name).is_dir():
            found |= resources(folder / name)
        else:
            found |= {item["kind"]: item for item in yaml.safe_load_all((folder / name).read_text())}
    return found


DEPLOYMENT = resources(BASE)["Deployment"]
POD = DEPLOYMENT["spec"]["template"]["spec"]
(WORKER,) = POD["containers"]


@pytest.mark.parametrize("version", ["1.27", "1.37"])
def test_the_manifests_fit_the_kubernetes_schemas(version):
    assert resources(BASE).keys() == {"Deployment", "PodDisruptionBudget", "Service"}
    for resource in resources(BASE).values():
        assert kubernetes_validate.validate(resource, version, strict=True) == version


def test_a_misspelt_field_would_be_caught():
    misspelt = resources(BASE)["Deployment"]
    misspelt["spec"]["template"]["spec"]["containers"][0]["livenesProbe"] = {}
    with pytest.raises(kubernetes_validate.ValidationError, match="livenesProbe"):
        kubernetes_validate.validate(misspelt, "1.37", strict=True)


@pytest.mark.parametrize("folder", [BASE, AUTOSCALED], ids=lambda folder: folder.name)
def test_no_manifest_is_left_out(folder):
    files = {path.name for path in folder.glob("*.yaml")}
    assert files - set(kustomization(folder)["resources"]) == {"kustomization.yaml"}


def test_the_budget_and_the_service_select_the_workers():
    labels = DEPLOYMENT["spec"]["template"]["metadata"]["labels"]
    assert DEPLOYMENT["spec"]["selector"]["matchLabels"] == labels
    assert resources(BASE)["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == labels
    assert resources(BASE)["Service"]["spec"]["selector"] == labels


def test_the_probes_reach_the_port_that_the_worker_listens_on():
    (port,) = WORKER["ports"]
    assert SETTINGS.http_listen == f"0.0.0.0:{port['containerPort']}"
    probes = {kind: WORKER[f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness")}
    assert probes == {
        "startup": {"path": "/healthz", "port": port["name"]},
        "liveness": {"path": "/healthz", "port": port["name"]},
        "readiness": {"path": "/readyz", "port": port["name"]},
    }


def test_the_settings_and_keys_are_mounted_where_the_worker_looks():
    volumes = {volume["name"]: volume for volume in POD["volumes"]}
    mounted = {PurePosixPath(mount["mountPath"]): volumes[mount["name"]] for mount in WORKER["volumeMounts"]}
    settings = PurePosixPath(re.search(r"HPC_BROKER_CONFIG=(\S+)", DOCKERFILE)[1])
    (generated,) = kustomization(BASE)["configMapGenerator"]
    assert generated == {"name": mounted[settings.parent]["configMap"]["name"], "files": [settings.name]}
    (cluster,) = SETTINGS.clusters.values()
    for path in (cluster.key, cluster.known_hosts):
        assert "secret" in mounted[PurePosixPath(path).parent]


def test_both_urls_come_from_a_secret(monkeypatch):
    for variable in WORKER["env"]:
        key = variable["valueFrom"]["secretKeyRef"]["key"]
        url = {"amqp_url": "amqps://rabbit/", "database_url": "postgresql://store/hpc"}[key]
        monkeypatch.setenv(variable["name"], url)
    settings = config.load(BASE / "broker.toml")
    assert (settings.amqp_url, settings.database_url) == ("amqps://rabbit/", "postgresql://store/hpc")


def test_the_pod_runs_as_the_images_user_on_a_read_only_root():
    # Any other uid has no name, and the SSH library needs one.
    security = POD["securityContext"]
    assert f"\nUSER {security['runAsUser']}:{security['runAsGroup']}\n" in DOCKERFILE
    assert security["runAsNonRoot"]
    assert WORKER["securityContext"]["readOnlyRootFilesystem"]


def test_scaling_follows_queues_that_exist_and_never_reaches_zero():
    scaling, login = (resources(AUTOSCALED)[kind] for kind in ("ScaledObject", "TriggerAuthentication"))
    assert scaling["spec"]["scaleTargetRef"]["name"] == DEPLOYMENT["metadata"]["name"]
    assert scaling["spec"]["minReplicaCount"] >= 2
    for trigger in scaling["spec"]["triggers"]:
        assert trigger["metadata"]["queueName"] in map(Names(SETTINGS.namespace).queue, LANES)
        assert trigger["authenticationRef"]["name"] == login["metadata"]["name"]
    (host,) = login["spec"]["secretTargetRef"]
    secrets = {variable["name"]: variable["valueFrom"]["secretKeyRef"] for variable in WORKER["env"]}
    assert secrets["HPC_BROKER_AMQP_URL"] == {"name": host["name"], "key": host["key"]}


def test_the_api_service_reaches_the_port_that_the_settings_suggest():
    service = yaml.safe_load((BASE.parent / "api-service.yaml").read_text())
    assert kubernetes_validate.validate(service, "1.37", strict=True) == "1.37"
    assert service["spec"]["selector"] == DEPLOYMENT["spec"]["template"]["metadata"]["labels"]
    (port,) = service["spec"]["ports"]
    assert f'# api_listen = "0.0.0.0:{port["targetPort"]}"' in (BASE / "broker.toml").read_text()


def test_the_ingress_leads_to_the_api_service_over_tls():
    ingress, service = (
        yaml.safe_load((BASE.parent / f"api-{n}.yaml").read_text()) for n in ("ingress", "service")
    )
    assert kubernetes_validate.validate(ingress, "1.27", strict=True) == "1.27"
    (rule,) = ingress["spec"]["rules"]
    (path,) = rule["http"]["paths"]
    port = {"name": service["spec"]["ports"][0]["name"]}
    assert path["backend"]["service"] == {"name": service["metadata"]["name"], "port": port}
    assert ingress["spec"]["tls"][0]["hosts"] == [rule["host"]]
