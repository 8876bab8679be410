"""Network use: only loopback by default, and multi-node jobs in isolated network namespaces."""

import json
import os
import re
import secrets
import shutil
import signal
import socket
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from support.pipelines import TINY_OVERRIDES
from support.processes import (
    BIN_DIRECTORY,
    REPOSITORY_ROOT,
    find_processes_by_title,
    find_surviving_processes,
    get_mlflow_server_command,
    get_s3_environment,
    get_s3_server_command,
    is_loopback,
    monitor_process,
    run_command,
    start_process,
    wait_until,
)
from train_command import TrainCommand

from vpeg_dist.utils.system import kill_processes

BRIDGE_HOST = "10.77.0.1"  # Also runs the S3 and MLflow servers.
NODE_HOSTS = ("10.77.0.11", "10.77.0.12", "10.77.0.13")
HEAD_HOST = NODE_HOSTS[0]
NAMESPACE_PREFIX = f"vpeg{os.getpid()}-"

requires_namespaces = pytest.mark.skipif(
    os.geteuid() or not shutil.which("ip"), reason="requires root and iproute2"
)


@pytest.fixture(autouse=True)
def ray_directory(monkeypatch):
    """The directory in which `ray start` writes its address file. Its path must be short."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        monkeypatch.setenv("RAY_TMPDIR", directory)
        (Path(directory) / "ray").mkdir()
        yield Path(directory) / "ray"


@pytest.fixture
def unrelated_cluster_port(ray_directory):
    """The port of a mock cluster in Ray's address file, which a run must not connect to."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        _, port = server.getsockname()
        (ray_directory / "ray_current_cluster").write_text(f"127.0.0.1:{port}")
        yield port


@pytest.mark.skipif(not shutil.which("strace"), reason="requires strace")
@pytest.mark.parametrize(
    ("override", "address_variable", "exit_status"),
    [
        pytest.param("workers=2", None, 0, id="success"),
        pytest.param("optimiser.lr=1e30", "RAY_ADDRESS", 2, id="failure"),
        pytest.param("steps=100000", "RAY_API_SERVER_ADDRESS", 130, id="interrupt"),
    ],
)
def test_default_run_contacts_only_loopback_and_leaves_no_process(
    penn_dataset, tmp_path, unrelated_cluster_port, override, address_variable, exit_status
):
    command = TrainCommand(tmp_path, penn_dataset.directory)
    if address_variable:  # A user of `ray job submit` sets these.
        command.environment[address_variable] = f"http://127.0.0.1:{unrelated_cluster_port}"
    command.arguments = ("penn_keypoints", f"data={penn_dataset.directory}", *TINY_OVERRIDES)
    is_interrupted = exit_status == 130
    trace_path = tmp_path / "trace"
    filters = ("-e", "trace=connect,sendto,sendmsg,sendmmsg", "-e", "signal=none")
    prefix = ("strace", "-f", "--seccomp-bpf", *filters, "-o", trace_path)
    with command.start_process(override, prefix=prefix) as strace:
        process_tree, _ = monitor_process(
            strace, until=lambda: is_interrupted and command.get_latest_step("predictor")
        )
        if is_interrupted:
            strace.children()[0].send_signal(signal.SIGINT)
        assert strace.wait(90) == exit_status
    trace = trace_path.read_text()
    hosts = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', trace))
    assert str(unrelated_cluster_port) not in re.findall(r"htons\((\d+)\)", trace)
    assert hosts and all(map(is_loopback, hosts)), hosts
    assert not find_surviving_processes(process_tree)
    assert "Traceback" not in command.read_log()


def get_namespace_name(host):
    return NAMESPACE_PREFIX + host.split(".")[-1]


def get_exec_prefix(host):
    """Return the command prefix that runs a program in the network namespace of `host`."""
    return ("ip", "netns", "exec", get_namespace_name(host))


def run_ip_command(host, *arguments):
    run_command("ip", "-n", get_namespace_name(host), *arguments, check=True)


@pytest.fixture
def network_namespaces():
    """One namespace per host. They share a bridge, and have no route to any other network."""
    with ExitStack() as stack:
        for host in (BRIDGE_HOST, *NODE_HOSTS):
            namespace = get_namespace_name(host)
            run_command("ip", "netns", "add", namespace, check=True)
            stack.callback(run_command, "ip", "netns", "delete", namespace)
            run_ip_command(host, "link", "set", "lo", "up")
            if host == BRIDGE_HOST:
                run_ip_command(BRIDGE_HOST, "link", "add", "eth0", "type", "bridge")
            else:
                port = f"port{host[-2:]}"
                peer = ("peer", "eth0", "netns", namespace)
                run_ip_command(BRIDGE_HOST, "link", "add", port, "type", "veth", *peer)
                run_ip_command(BRIDGE_HOST, "link", "set", port, "master", "eth0", "up")
            run_ip_command(host, "addr", "add", f"{host}/24", "dev", "eth0")
            run_ip_command(host, "link", "set", "eth0", "up")
        yield


def build_node_environment(**variables):
    """Return this environment without its Ray and Gloo settings, extended by `variables`."""
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "GLOO_"))
    }
    return inherited | {
        "RAY_TMPDIR": os.environ["RAY_TMPDIR"],
        "PATH": f"{BIN_DIRECTORY}:{os.environ['PATH']}",
        "GLOO_SOCKET_IFNAME": "eth0",
        **variables,
    }


class NamespaceCluster(ExitStack):
    """Servers and Ray nodes in the network namespaces, with logs and caches in `directory`."""

    def __init__(self, directory):
        super().__init__()
        self.directory = directory
        self.server_log_path = directory / "servers.log"
        self.environment = build_node_environment(
            **get_s3_environment(BRIDGE_HOST, 9000),
            VPEG_HOME="s3://vpeg/workspace",
            MLFLOW_TRACKING_URI=f"http://{BRIDGE_HOST}:5000",
            RAY_AUTH_TOKEN=secrets.token_hex(32),
        )

    def start_process(self, host, *command, log_path=None):
        """Run `command` on `host` until the cluster closes."""
        environment = self.environment | {
            "VPEG_CACHE": str(self.directory / host),
            "MLFLOW_SERVER_ALLOWED_HOSTS": "*",
        }
        with (log_path or self.server_log_path).open("a") as log_file:
            options = {"cwd": REPOSITORY_ROOT, "stdout": log_file, "stderr": log_file}
            return self.enter_context(
                start_process(*get_exec_prefix(host), *command, env=environment, **options)
            )

    def start_ray_node(self, host, *arguments):
        """Start a node with one CPU on `host`, and wait until it is ready."""
        node = self.start_process(
            host,
            REPOSITORY_ROOT / "cluster" / "start-node",
            *arguments,
            *(f"--node-ip-address={host}", "--num-cpus=1", "--object-store-memory=200000000"),
        )
        # Nodes share /tmp, so two that start concurrently could choose the same socket name.
        node_count = NODE_HOSTS.index(host) + 1
        wait_until(lambda: self.server_log_path.read_text().count("--block") == node_count, node)
        return node

    def run_python(self, code):
        """Run `code` on `BRIDGE_HOST`, with `copy_directory` and `resolve_path` imported."""
        imports = "from vpeg_dist.storage.files import copy_directory, resolve_path; "
        command = (*get_exec_prefix(BRIDGE_HOST), sys.executable, "-c", imports + code)
        return run_command(*command, env=self.environment)

    def copy_directory(self, source, target):
        code = f"copy_directory(resolve_path('{source}'), resolve_path('{target}'))"
        assert self.run_python(code).returncode == 0


def assert_node_local_workspace_is_rejected(cluster, workspace):
    """Train with `workspace` on a mount that only the driver has, and expect exit status 2."""
    workspace.mkdir()
    script = f"mount -t tmpfs none {workspace} && exec vpeg train data=s3://vpeg/data horizon=5"
    variables = {"VPEG_HOME": str(workspace), "RAY_ADDRESS": f"{HEAD_HOST}:6379"}
    command = (*get_exec_prefix(HEAD_HOST), "unshare", "--mount", "sh", "-c", script)
    process = run_command(*command, env=cluster.environment | variables)
    assert process.returncode == 2, process.stderr
    assert f"cannot access {workspace}" in process.stderr


@requires_namespaces
def test_three_node_job_on_s3_survives_the_loss_of_a_node(
    squares_dataset, reference_command, network_namespaces, tmp_path
):
    command = TrainCommand(tmp_path, "s3://vpeg/data")
    with NamespaceCluster(tmp_path) as cluster:
        cluster.start_process(BRIDGE_HOST, *get_s3_server_command(BRIDGE_HOST, 9000))
        cluster.start_process(BRIDGE_HOST, *get_mlflow_server_command(BRIDGE_HOST, 5000, tmp_path))
        cluster.start_ray_node(HEAD_HOST, "--head", "--port=6379")
        worker_nodes = [
            cluster.start_ray_node(host, f"--address={HEAD_HOST}:6379") for host in NODE_HOSTS[1:]
        ]
        create_bucket = "import boto3; boto3.client('s3').create_bucket(Bucket='vpeg')"
        assert cluster.run_python(create_bucket).returncode == 0
        cluster.copy_directory(squares_dataset.directory, "s3://vpeg/data")
        assert_node_local_workspace_is_rejected(cluster, tmp_path / "private")

        submit = ("ray", "job", "submit", "--address=http://127.0.0.1:8265", "jobs/train.py")
        process = cluster.start_process(
            HEAD_HOST, *submit, *command.arguments, log_path=command.log_path
        )
        cluster.callback(lambda: print(command.read_log()[-6000:]))
        list_checkpoints = (
            "print(*resolve_path('s3://vpeg/workspace').glob('stages/predictor-*/checkpoint-*'))"
        )
        wait_until(lambda: "Encoding" in command.read_log(), process)
        wait_until(lambda: cluster.run_python(list_checkpoints).stdout.strip(), process)
        training_node = next(
            node for node in worker_nodes if find_processes_by_title(node, "ray::RayTrainWorker")
        )
        kill_processes({training_node, *training_node.children(recursive=True)})
        assert process.wait(500) == 0
        assert "Restarting workers" in command.read_log()
        cluster.copy_directory("s3://vpeg/workspace", command.workspace)
    assert command.read_weights() == reference_command.read_weights()
    assert command.read_result()["model_uri"] == "models:/job/1"


@requires_namespaces
def test_slurm_script_trains_with_mock_slurm_commands(penn_dataset, network_namespaces, tmp_path):
    mock_scripts = {
        "scontrol": f"printf '%s\\n' {NODE_HOSTS[0]} {NODE_HOSTS[1]}",
        "srun": 'host=${4#*=}; shift 4; exec ip netns exec "'
        + NAMESPACE_PREFIX
        + '${host##*.}" "$@" --node-ip-address=$host --num-cpus=1',
    }
    for name, body in mock_scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = build_node_environment(SLURM_JOB_ID="7", SLURM_JOB_NODELIST="unused")
    environment["PATH"] = f"{tmp_path}:{environment['PATH']}"
    command = (
        *get_exec_prefix(HEAD_HOST),
        *("cluster/slurm.sh", "train", "penn_keypoints", f"data={penn_dataset.directory}"),
        *(*TINY_OVERRIDES, "workers=2", f"out={tmp_path}"),
    )
    with start_process(*command, env=environment, cwd=REPOSITORY_ROOT) as process:
        process_tree, _ = monitor_process(process)
    assert process.returncode == 0
    assert json.loads((tmp_path / "result.json").read_text())["model_uri"].endswith("/1")
    assert not find_surviving_processes(process_tree)
