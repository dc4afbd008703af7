"""cluster.yaml under Ray's own launcher and autoscalers. moto stands in for AWS, and folders for the nodes."""

import json
import re
import shlex
import shutil
import socket
import subprocess
import tomllib
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import boto3
import click
import moto
import pytest
import yaml
from packaging.requirements import Requirement
from ray._private.accelerators import NeuronAcceleratorManager, NvidiaGPUAcceleratorManager
from ray.autoscaler import tags
from ray.autoscaler._private import commands, providers, resource_demand_scheduler
from ray.autoscaler._private.autoscaler import StandardAutoscaler
from ray.autoscaler._private.aws import node_provider, utils
from ray.autoscaler._private.node_provider_availability_tracker import NodeAvailabilitySummary
from ray.autoscaler.v2 import scheduler
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
from ray.autoscaler.v2.instance_manager.ray_installer import RayInstaller
from ray.autoscaler.v2.utils import ResourceRequestUtil
from ray.core.generated import autoscaler_pb2, common_pb2, gcs_pb2, instance_manager_pb2

from orchestrator.driver.capacity import Capacity
from orchestrator.recipes.recipe import Recipe
from orchestrator.spec.settings import Resources
from tests.support.servers import ROOT, wait_for

pytestmark = pytest.mark.xdist_group("aws")
TEXT = (ROOT / "cluster.yaml").read_text()
WORKERS = [name for name in yaml.safe_load(TEXT)["available_node_types"] if name != "head"]
NEURON_INDEX = "https://pip.repos.neuron.amazonaws.com"

# Every program that a node's commands call. It logs the call, and a virtual environment gets only what was installed.
STUB = r"""#!/bin/bash
name=${0##*/} here=${0%/*}
line=$(printf '%q ' "${0#$HOME/}" "$@")
echo "$line" >> ~/calls
provide() { mkdir -p "$1"; for x in "${@:2}"; do ln -sf ~/image/sudo "$1/$x"; done; }
case $name in
  python3 | uv) provide "${@: -1}/bin" pip ;;
  pip) for x; do case $x in
    uv==*) provide "$here" uv ;;
    *.txt) cat "$x" > ~/pins-$(wc -l < ~/calls) || exit ;;
    /*) test -f "${x%[*}/pyproject.toml" && provide "$here" ray mlflow || exit ;;
  esac; done ;;
  curl) [[ $* != */health ]] ;;  # MLflow is not up, and a spot notice is
  ray) echo "$MLFLOW_TRACKING_URI" > ~/tracker-$1
       [[ $1 != health-check && $RAY_AUTH_MODE == token ]] && cat ~/.ray/auth_token > ~/token-$1 ;;
esac
"""


class Node:
    """Takes the place of `subprocess` in Ray's updater, and does in a folder what ssh and rsync would on a node."""

    def __init__(self, home):
        self.home = home
        (image := home / "image").mkdir(parents=True)
        (home / ".bashrc").write_text("ulimit() { :; }\n")
        for name in ("sudo", "python3", "curl", "uptime"):
            (image / name).write_text(STUB)
            (image / name).chmod(0o755)
        for name in ("bash", "cat", "grep", "ln", "mkdir", "nohup", "setsid", "wc"):  # none that reaches a network
            (image / name).symlink_to(shutil.which(name))

    def check_call(self, command, **_):
        if command[0] == "rsync":
            source, target = Path(command[-2]), self.home / command[-1].partition(":~/")[2]
            shutil.copytree(source, target, dirs_exist_ok=True) if source.is_dir() else shutil.copy(source, target)
            return 0
        env = {"HOME": str(self.home), "PATH": str(self.home / "image")}
        script = shlex.split(command[-1])[0]
        return subprocess.check_call(["bash", "--norc", "-c", script], env=env, cwd=self.home, stdin=subprocess.DEVNULL)

    check_output = check_call

    def calls(self, program):
        """The arguments of each call, by the number of its line in the log."""
        lines = map(shlex.split, (self.home / "calls").read_text().splitlines())
        return {number: x[1:] for number, x in enumerate(lines, 1) if x[0] == program}

    def installs(self):
        """Each `pip install` into the nodes' environment, with the constraints that it read."""
        pins = {int(path.name[5:]): path.read_text().split("\n") for path in self.home.glob("pins-*")}
        return [(arguments, pins.get(number, [])) for number, arguments in self.calls("venv/bin/pip").items()]


@pytest.fixture(scope="module")
def aws(tmp_path_factory):
    """An account whose subnet hands out public addresses, and a checkout to run `ray up` in."""
    home = tmp_path_factory.mktemp("laptop")
    for folder in ("checkout", ".ray"):
        (home / folder).mkdir()
    for name in ("pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, home / "checkout")
    (home / ".ray/auth_token").write_text("secret")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home / "checkout")
        for name in ("AWS_ENDPOINT_URL", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"):
            patch.delenv(name, raising=False)
        patch.setenv("HOME", str(home))
        patch.setenv("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
        patch.setattr(socket.socket, "connect", lambda _, address: pytest.fail(f"connected to {address}"))
        patch.setattr(node_provider, "TAG_BATCH_DELAY", 0)
        # Ray's loader is one for the whole process, where other tests need their cluster's token.
        patch.setattr(commands, "load_or_create_cluster_token", lambda: "secret")
        with moto.mock_aws():
            region = yaml.safe_load(TEXT)["provider"]["region"]
            ec2, iam = boto3.resource("ec2", region), boto3.client("iam", region)
            for name in ("sweep-head", "sweep-worker"):
                iam.create_instance_profile(InstanceProfileName=name)
            vpc = ec2.create_vpc(CidrBlock="10.0.0.0/16")
            subnet = vpc.create_subnet(CidrBlock="10.0.0.0/24")
            ec2.meta.client.modify_subnet_attribute(SubnetId=subnet.id, MapPublicIpOnLaunch={"Value": True})
            group = vpc.create_security_group(GroupName="sweep", Description="as docs/aws.md has it")
            inside = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group.id}]}
            ssh = {"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22, "IpRanges": [{"CidrIp": vpc.cidr_block}]}
            group.authorize_ingress(IpPermissions=[inside, ssh])
            values = {"subnet-PRIVATE_SUBNET": subnet.id, "sg-SECURITY_GROUP": group.id, "BUCKET": "bucket"}
            values |= {"GPU_IMAGE": "0123abcd", "NEURON_IMAGE": "4567abcd"}
            # moto takes seconds to describe every type that there is.
            named = re.findall(r"InstanceType: ([\w.]+)", TEXT)
            types = ec2.meta.client.describe_instance_types(InstanceTypes=named)["InstanceTypes"]
            patch.setattr(node_provider, "list_ec2_instances", lambda *_: types)
            yield SimpleNamespace(ec2=ec2, subnet=subnet, group=group, values=values, types=types)
    for forget in (utils.resource_cache.cache_clear, utils.client_cache.cache_clear, providers._clear_provider_cache):
        forget()


def bootstrap(aws, leaving=None):
    text = TEXT
    for placeholder, value in aws.values.items():
        text = text if placeholder == leaving else text.replace(placeholder, value)
    return commands._bootstrap_config(yaml.safe_load(text), no_config_cache=True)


def ray_up(config, head):
    commands.get_or_create_head_node(config, "cluster.yaml", False, False, True, None, _runner=head)


@pytest.fixture(scope="module")
def up(aws, tmp_path_factory):
    """The head after `ray up`, and the config that its autoscaler reads."""
    config, head = bootstrap(aws), Node(tmp_path_factory.mktemp("head"))
    provider = providers._get_node_provider(config["provider"], config["cluster_name"])
    ray_up(config, head)
    (head_id,) = provider.non_terminated_nodes({})
    config = json.loads((head.home / "ray_bootstrap_config.yaml").read_text())
    return SimpleNamespace(head=head, head_id=head_id, config=config, provider=provider)


@pytest.fixture
def on_head(up, monkeypatch):
    """The same, with the head's files where an autoscaler looks for them."""
    monkeypatch.setenv("HOME", str(up.head.home))
    return up


def launch(up, kind):
    labels = {tags.TAG_RAY_NODE_KIND: tags.NODE_KIND_WORKER, tags.TAG_RAY_USER_NODE_TYPE: kind}
    (instance,) = up.provider.create_node(up.config["available_node_types"][kind]["node_config"], labels, 1)
    up.provider.non_terminated_nodes({})
    return instance


def test_no_node_has_a_public_address_or_a_port_open_to_the_world(aws, up):
    for name in [up.head_id, *(launch(up, kind) for kind in WORKERS)]:
        node = aws.ec2.Instance(name)
        (interface,) = node.network_interfaces
        assert (node.public_ip_address, interface.subnet_id) == (None, aws.subnet.id)
        assert [group["GroupId"] for group in interface.groups] == [aws.group.id]
    rules = [rule for group in aws.ec2.security_groups.all() for rule in group.ip_permissions]
    assert [x["CidrIp"] for rule in rules for x in rule["IpRanges"]] == ["10.0.0.0/16"]


@pytest.mark.parametrize(
    ("placeholder", "message"),
    [("subnet-PRIVATE_SUBNET", "Not all subnet IDs found"), ("sg-SECURITY_GROUP", "Failed to detect a security group")],
)
def test_a_network_placeholder_stops_ray_up_before_any_node(aws, placeholder, message):
    # Which of the two it raises depends on whether there is a terminal.
    with (
        mock.patch.object(commands.cli_logger, "_error") as said,
        pytest.raises((AssertionError, click.ClickException)),
    ):
        bootstrap(aws, leaving=placeholder)
    assert message in said.call_args.args[0]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_the_buckets_placeholder_stops_the_head_before_it_installs_anything(aws, tmp_path, capfd):
    head = Node(tmp_path)
    with pytest.raises(click.ClickException, match="Failed to setup head node"):
        ray_up(bootstrap(aws, leaving="BUCKET") | {"cluster_name": "unfilled"}, head)
    assert "Put your bucket's name in cluster.yaml." in capfd.readouterr().err.splitlines()
    assert not head.calls("image/sudo")


def test_declared_resources_are_what_the_instances_have(aws):
    facts, kinds = {x["InstanceType"]: x for x in aws.types}, yaml.safe_load(TEXT)["available_node_types"]
    for kind in (kinds[name] for name in WORKERS):
        instance = facts[kind["node_config"]["InstanceType"]]
        has = {"CPU": instance["VCpuInfo"]["DefaultVCpus"]}
        for gpu in instance.get("GpuInfo", {}).get("Gpus", []):
            name = NvidiaGPUAcceleratorManager._gpu_name_to_accelerator_type(f"NVIDIA {gpu['Name']}")
            has |= {"GPU": gpu["Count"], f"accelerator_type:{name}": 1}
        for chip in instance.get("NeuronInfo", {}).get("NeuronDevices", []):
            name = NeuronAcceleratorManager.get_current_node_accelerator_type()
            cores = chip["Count"] * chip["CoreInfo"]["Count"] // 2  # Trn2 joins its cores in pairs
            has |= {"neuron_cores": cores, f"accelerator_type:{name}": 1}
        assert kind["resources"] == has


def v1_rents(config, groups):
    kinds, provider = config["available_node_types"], mock.Mock()
    provider.node_tags.return_value = {tags.TAG_RAY_NODE_KIND: "head", tags.TAG_RAY_USER_NODE_TYPE: "head"}
    waiting = [
        gcs_pb2.PlacementGroupTableData(
            strategy=common_pb2.PACK, bundles=[common_pb2.Bundle(unit_resources=x) for x in bundles]
        )
        for bundles in groups
    ]
    chooser = resource_demand_scheduler.ResourceDemandScheduler(provider, kinds, config["max_workers"], "head", 99)
    return set(chooser.get_nodes_to_launch(["head"], {}, [], {}, waiting, {}, [], NodeAvailabilitySummary({}))[0])


def v2_rents(config, groups):
    config = AutoscalingConfig(config, skip_content_hash=True)
    waiting = [autoscaler_pb2.GangResourceRequest(requests=map(ResourceRequestUtil.make, x)) for x in groups]
    request = scheduler.SchedulingRequest(
        True, config.get_node_type_configs(), config.get_max_num_worker_nodes(), gang_resource_requests=waiting
    )
    return {x.instance_type for x in scheduler.ResourceDemandScheduler().schedule(request).to_launch}


@pytest.mark.parametrize("rents", [v1_rents, v2_rents])
@pytest.mark.parametrize(
    ("asked", "trials", "allowed"),
    [
        ({"accelerator": "cpu"}, 0, []),
        ({"accelerator": "cpu"}, 1, ["cpu"]),
        ({"accelerator": "cpu", "memory": "24GB", "workers": 2}, 1, ["cpu"]),
        ({"accelerator": "cpu", "cpus": 32}, 1, ["cpu_large"]),
        ({"accelerator": "cpu", "cpus": 16}, 130, ["cpu", "cpu_large"]),  # more than the cluster can hold
        ({}, 1, ["gpu"]),
        ({"accelerator": "gpu", "devices": 0.5}, 3, ["gpu"]),
        ({"accelerator": "gpu", "accelerator_type": "L40S", "workers": 8}, 1, ["gpu"]),
        ({"accelerator": "trainium"}, 1, ["trainium"]),
        ({"accelerator": "trainium", "accelerator_type": "aws-neuron-core", "workers": 64}, 1, ["trainium"]),
    ],
)
def test_the_autoscaler_rents_what_a_trial_needs(on_head, rents, asked, trials, allowed):
    kinds = [kind["resources"] for kind in on_head.config["available_node_types"].values()]
    trial = SimpleNamespace(resources=Resources(**asked), hidden=(), imported_files=(), recipe=Recipe("any"))
    shape = Capacity([], kinds).shape(trial)
    rented = rents(on_head.config, [[dict(shape.bundle)] * shape.workers] * trials)
    assert rented <= set(allowed) and bool(rented) == bool(allowed)


def v1_sets_up(up, kind, instance, node):
    autoscaler = StandardAutoscaler.__new__(StandardAutoscaler)  # without its threads
    vars(autoscaler).update(
        config=up.config,
        available_node_types=up.config["available_node_types"],
        provider=up.provider,
        process_runner=node,
        non_terminated_nodes=SimpleNamespace(head_id=up.head_id),
        node_tracker=mock.Mock(),
        updaters={},
        num_successful_updates={},
        runtime_hash="new",
        file_mounts_contents_hash=None,
        can_update=lambda _: True,
    )
    plan = autoscaler.should_update(instance)
    autoscaler.spawn_updater(instance, plan.setup_commands, plan.ray_start_commands, {}, {}, plan.docker_config)
    autoscaler.updaters[instance].join()
    assert autoscaler.updaters[instance].exitcode == 0


def v2_sets_up(up, kind, instance, node):
    instance = instance_manager_pb2.Instance(instance_type=kind, cloud_instance_id=instance)
    installer = RayInstaller(up.provider, AutoscalingConfig(up.config), node)
    installer.install_ray(instance, up.provider.internal_ip(up.head_id))


def after(arguments, option):
    return arguments[arguments.index(option) + 1]


def test_the_head_serves_on_loopback_only(up):
    wait_for(lambda: up.head.calls("venv/bin/mlflow"), "MLflow")
    (mlflow,), (_, start) = up.head.calls("venv/bin/mlflow").values(), up.head.calls("venv/bin/ray").values()
    assert after(mlflow, "--host") == "127.0.0.1" and "--dashboard-host=127.0.0.1" in start
    assert (up.head.home / "tracker-start").read_text() == "http://127.0.0.1:5000\n"
    assert (up.head.home / "token-start").read_text() == "secret"


@pytest.mark.parametrize("sets_up", [v1_sets_up, v2_sets_up])
@pytest.mark.parametrize("kind", WORKERS)
def test_a_worker_is_set_up_like_the_head_and_drains_on_a_spot_notice(on_head, sets_up, kind, tmp_path):
    up, node = on_head, Node(tmp_path)
    sets_up(up, kind, launch(up, kind), node)

    pythons = {after(x, "--python") for host in (up.head, node) for x in host.calls("uv/bin/uv").values()}
    assert len(node.calls("uv/bin/uv")) == len(pythons) == 1 and re.fullmatch(r"3\.1[2-4]\.\d+", *pythons)
    pins = [x for x in (ROOT / "constraints.txt").read_text().split("\n") if x.startswith(("ray==", "torch=="))]
    for arguments, held in up.head.installs() + node.installs():
        assert set(pins) <= set(held) or "--no-deps" in arguments
    assert any(arguments[-1] == f"{tmp_path}/sweep[chat]" for arguments, _ in node.installs())

    wait_for(lambda: (tmp_path / "token-drain-node").exists(), "the drain")
    start, drain = node.calls("venv/bin/ray").values()
    address = f"{up.provider.internal_ip(up.head_id)}:6379"
    assert start == ["start", f"--address={address}"] and after(drain, "--address") == address
    assert (tmp_path / "token-start").read_text() == "secret"
    assert (tmp_path / "tracker-start").read_text() == "\n"  # a trial that logs to MLflow would find no server there

    neuron = [arguments for arguments, _ in node.installs() if NEURON_INDEX in arguments]
    assert bool(neuron) == (kind == "trainium")
    if neuron:
        assert after(neuron[0], "--index-url") == NEURON_INDEX
        wanted = {x.name: x.specifier for x in map(Requirement, neuron[0][neuron[0].index(NEURON_INDEX) + 1 :])}
        (extra,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["trainium"]
        torch = pins[1].partition("==")[2]  # torch-neuronx's version begins with its torch's
        assert torch in wanted["torch-neuronx"] and torch in Requirement(extra).specifier and "neuronx-cc" in wanted
