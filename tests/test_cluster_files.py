"""Checks of cluster/ that require no cloud account. tests/faults runs its two scripts."""

import json
import os
from importlib.resources import files

import jsonschema
import yaml
from support.processes import REPOSITORY_ROOT, run_command

from vpeg_dist.families.settings import parse_train_arguments

CLUSTER_DIRECTORY = REPOSITORY_ROOT / "cluster"


def test_launcher_config_matches_ray_schema_and_has_no_public_address():
    config = yaml.safe_load((CLUSTER_DIRECTORY / "launcher.yaml").read_text())
    schema = json.loads((files("ray.autoscaler") / "ray-schema.json").read_text())
    jsonschema.validate(config, schema)
    assert "--env=RAY_AUTH_MODE=token" in config["docker"]["run_options"]
    for node_type in config["available_node_types"].values():
        assert not node_type["node_config"]["NetworkInterfaces"][0]["AssociatePublicIpAddress"]


def test_kuberay_manifests_match_each_other_and_pinned_ray_version():
    cluster, policy = yaml.safe_load_all((CLUSTER_DIRECTORY / "raycluster.yaml").read_text())
    cluster_spec = cluster["spec"]
    job_spec = yaml.safe_load((CLUSTER_DIRECTORY / "rayjob.yaml").read_text())["spec"]
    constraints = (REPOSITORY_ROOT / "constraints.txt").read_text()
    assert f"ray=={cluster_spec['rayVersion']}\n" in constraints
    assert cluster_spec["authOptions"]["mode"] == "token"
    assert cluster_spec["headGroupSpec"]["serviceType"] == "ClusterIP"
    expected_labels = policy["spec"]["podSelector"]["matchLabels"]
    for group_spec in (cluster_spec["headGroupSpec"], *cluster_spec["workerGroupSpecs"]):
        assert group_spec["template"]["metadata"]["labels"] == expected_labels
    assert job_spec["clusterSelector"]["ray.io/cluster"] == cluster["metadata"]["name"]
    assert parse_train_arguments(job_spec["entrypoint"].split()[2:]).data == "s3://BUCKET/bair"


def test_start_node_fails_without_auth_token(tmp_path):
    environment = {"HOME": str(tmp_path), "PATH": os.defpath}
    result = run_command(CLUSTER_DIRECTORY / "start-node", "--head", env=environment)
    assert result.returncode == 2
    assert "has no token" in result.stderr
