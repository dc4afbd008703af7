"""rayjob.yaml against the schemas of Kubernetes and KubeRay, a real MLflow with its login, and `sweep plan`."""

import os
import shlex
import sys
from pathlib import Path
from urllib.parse import urlsplit

import jsonschema
import kubernetes_validate
import pytest
import ray
import requests
import yaml

from tests.support import servers
from tests.support.servers import ROOT
from tests.support.simulation import Simulation

OBJECTS = list(yaml.safe_load_all((ROOT / "rayjob.yaml").read_text()))
NAMED = {(x["kind"], x["metadata"]["name"]): x for x in OBJECTS}
JOB, SERVER = NAMED["RayJob", "emotion"], NAMED["Deployment", "mlflow"]["spec"]["template"]
CLUSTER, VARIABLES = JOB["spec"]["rayClusterSpec"], yaml.safe_load(JOB["spec"]["runtimeEnvYAML"])["env_vars"]
HEAD, WORKERS = CLUSTER["headGroupSpec"]["template"], [x["template"] for x in CLUSTER["workerGroupSpecs"]]
SECRETS = {"mlflow-login": {"password": "0123456789abcdef" * 3, "csrf-key": "fedcba9876543210" * 3}}


def environment(pod):
    """The variables of a pod's first container, as Kubernetes would fill them in."""
    variables = {}
    for entry in pod["spec"]["containers"][0].get("env", []):
        secret = entry.get("valueFrom", {}).get("secretKeyRef")
        assert not (secret and secret.get("optional"))
        variables[entry["name"]] = SECRETS[secret["name"]][secret["key"]] if secret else entry["value"]
    return variables


def test_core_objects_and_pod_templates_pass_kubernetes_schema():
    templates = [{"apiVersion": "v1", "kind": "PodTemplate", "template": x} for x in (HEAD, *WORKERS)]
    for item in [x for x in OBJECTS if x is not JOB] + templates:
        kubernetes_validate.validate(item, "1.37", strict=True)


def closed(schema):
    """With unknown fields as errors, where Kubernetes would drop them."""
    schema = dict(schema)
    if "properties" in schema:
        schema["properties"] = {name: closed(x) for name, x in schema["properties"].items()}
        schema.setdefault("additionalProperties", False)
    return schema | {x: closed(schema[x]) for x in ("items", "additionalProperties") if isinstance(schema.get(x), dict)}


def test_the_job_passes_kuberays_schema():
    if not (path := os.environ.get("SWEEP_TEST_RAYJOB_CRD")):
        pytest.skip("SWEEP_TEST_RAYJOB_CRD does not name KubeRay's ray.io_rayjobs.yaml")
    crd = yaml.load(Path(path).read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))["spec"]
    (version,) = [x for x in crd["versions"] if f"{crd['group']}/{x['name']}" == JOB["apiVersion"]]
    jsonschema.Draft4Validator(closed(version["schema"]["openAPIV3Schema"])).validate(JOB)


def test_every_pod_has_a_role_for_the_bucket_and_only_the_head_the_autoscalers_rights():
    head, *others = [x["spec"]["serviceAccountName"] for x in (HEAD, SERVER, *WORKERS)]
    for name in (head, *others):
        assert "eks.amazonaws.com/role-arn" in NAMED["ServiceAccount", name]["metadata"]["annotations"]
    assert head not in others


def test_the_cluster_has_a_token_and_shared_memory_and_time_to_drain():
    assert (CLUSTER["authOptions"]["mode"], CLUSTER["rayVersion"]) == ("token", ray.__version__)
    for pod in (HEAD, *WORKERS):
        container = pod["spec"]["containers"][0]
        assert "memory" in container["resources"]["limits"]  # the size of /dev/shm
        assert not {"command", "args"} & set(container)  # KubeRay's own lets SIGTERM reach `ray start`
    for pod in WORKERS:
        variables = {x["name"]: x["value"] for x in pod["spec"]["containers"][0]["env"]}
        drain = float(variables["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        assert 30 < drain < pod["spec"]["terminationGracePeriodSeconds"] < 120


def test_mlflow_is_behind_the_tracking_address_and_accepts_its_host():
    from mlflow.cli import server
    from mlflow.server.security_utils import get_default_allowed_hosts, is_allowed_host_header

    address = urlsplit(environment(HEAD)["MLFLOW_TRACKING_URI"])
    options = server.make_context("server", list(SERVER["spec"]["containers"][0]["args"])).params
    service = NAMED["Service", address.hostname]["spec"]
    assert service["selector"] == SERVER["metadata"]["labels"]
    assert service["ports"] == [{"port": address.port}] and (options["host"], options["port"]) == (
        "0.0.0.0",
        address.port,
    )
    hosts = (address.netloc, "127.0.0.1:5000", "localhost:8000", "elsewhere:5000")
    assert [is_allowed_host_header(options["allowed_hosts"].split(","), x) for x in hosts] == [True, True, True, False]
    assert not is_allowed_host_header(get_default_allowed_hosts(), address.netloc)


def test_only_the_head_is_told_of_mlflow_and_let_through_to_it():
    policy = NAMED["NetworkPolicy", "mlflow"]["spec"]
    assert policy["podSelector"]["matchLabels"] == SERVER["metadata"]["labels"] and policy["policyTypes"] == ["Ingress"]
    assert policy["ingress"] == [
        {"from": [{"podSelector": {"matchLabels": HEAD["metadata"]["labels"]}}], "ports": [{"port": 5000}]}
    ]
    for pod in WORKERS:
        assert "metadata" not in pod and not [x for x in environment(pod) | VARIABLES if "MLFLOW_TRACKING" in x]


@pytest.mark.long
def test_mlflow_takes_a_sweep_from_the_head_and_nothing_from_a_pod_without_the_login(folder):
    container, port = SERVER["spec"]["containers"][0], servers.free_port()
    here = {"0.0.0.0": "127.0.0.1", "=5000": f"={port}", "/data": str(folder.folder), "s3://BUCKET": str(folder.folder)}
    arguments = container["args"]
    for there, replacement in here.items():
        arguments = [x.replace(there, replacement) for x in arguments]
    variables = os.environ | environment(SERVER) | {"TMPDIR": str(folder.folder)}
    variables["PATH"] = f"{Path(sys.executable).parent}:{variables['PATH']}"
    address, log = f"http://127.0.0.1:{port}", folder.folder / "log"
    with servers.process([*container["command"], *arguments], log, env=variables) as server:
        probe = address + container["readinessProbe"]["httpGet"]["path"]
        servers.wait_for(
            lambda: server.poll() or servers.succeeds(lambda: requests.get(probe).raise_for_status()), "it"
        )
        assert server.poll() is None, log.read_text()
        Simulation(folder.folder / "runs", lambda *_: 1.0, steps=2, logs=True).run({})
        folder.env |= environment(HEAD) | {"MLFLOW_TRACKING_URI": address}
        assert "has all 1 trials" in folder.sweep("sync", "runs/sim", "tracking=true").out
        assert SECRETS["mlflow-login"]["password"] not in (folder.folder / "runs/sim/mlflow.json").read_text()

        login = (folder.env["MLFLOW_TRACKING_USERNAME"], folder.env["MLFLOW_TRACKING_PASSWORD"])
        (spec,) = folder.folder.glob("mlflow/*/*/artifacts/spec.yaml")
        run, artifact = spec.parts[-3], f"/api/2.0/mlflow-artifacts/artifacts/{'/'.join(spec.parts[-4:])}"
        for method, path, body in [
            ("GET", "/", None),
            ("GET", f"/api/2.0/mlflow/runs/get?run_id={run}", None),
            ("GET", artifact, None),
            ("DELETE", artifact, None),
            ("POST", "/api/2.0/mlflow/runs/delete", {"run_id": run}),
        ]:
            logins = (None, ("admin", "password1234"), ("sweep", "wrong"), login)  # the second was MLflow's default
            statuses = [requests.request(method, address + path, json=body, auth=x).status_code for x in logins]
            assert statuses == [401, 401, 401, 200], path


def test_the_entrypoint_plans(folder):
    words = shlex.split(JOB["spec"]["entrypoint"].replace("/app/", f"{ROOT}/"))
    assert words[:4] == ["python", "-m", "orchestrator", "run"]
    assert "a search of classify in 2 cells" in folder.sweep("plan", *words[4:]).out
