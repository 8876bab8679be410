"""A local Ray head for `ray job submit`, which keeps running after the command exits."""

import json
import os
import secrets
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil

from vpeg_dist.distributed.environment import prepare_ray_environment
from vpeg_dist.storage.files import write_json
from vpeg_dist.storage.workspace import create_lock, get_local_directory, get_workspace
from vpeg_dist.utils.errors import VpegError, require
from vpeg_dist.utils.system import kill_processes

JOBS_PORT = 8265
JOBS_URL = f"http://127.0.0.1:{JOBS_PORT}"
START_TIMEOUT_SECONDS = 120
STOP_TIMEOUT_SECONDS = 15
PROCESS_RECORD_NAME = "head.json"
HEAD_LOG_NAME = "head.log"


def start_head() -> str:
    """Start a head on loopback in the working directory, and wait until it accepts jobs.

    Returns:
        A status message for the user.
    """
    directory = _get_cluster_directory()
    with create_lock(directory):
        if _find_head_process(directory):
            return f"A Ray head is already running at {JOBS_URL}."
        with socket.socket() as probe:
            is_port_in_use = probe.connect_ex(("127.0.0.1", JOBS_PORT)) == 0
        require(
            not is_port_in_use,
            f"Port {JOBS_PORT} is in use, possibly by the Ray head of another workspace.",
        )
        auth_token = _load_or_create_token()
        process = _spawn_head(directory, auth_token)
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while not _is_accepting_jobs(directory, auth_token):
            if process.poll() is not None or time.monotonic() > deadline:
                _terminate_head(directory)
                raise VpegError(f"The Ray head did not start. See {directory / HEAD_LOG_NAME}.")
            time.sleep(0.3)
    return f"A Ray head is running at {JOBS_URL}, with the workspace {get_workspace()}."


def stop_head() -> str:
    """Stop the head that this workspace started, and no other process. Return a status message."""
    directory = _get_cluster_directory()
    with create_lock(directory):
        if _terminate_head(directory):
            return "The Ray head has stopped."
        return f"The workspace {get_workspace()} has no running Ray head."


def _get_cluster_directory() -> Path:
    return get_local_directory(get_workspace()) / "cluster"


def _find_head_process(directory: Path) -> psutil.Process | None:
    """Return the live process recorded in `directory`. Its start time guards against PID reuse."""
    with suppress(FileNotFoundError, psutil.NoSuchProcess):
        record = json.loads((directory / PROCESS_RECORD_NAME).read_bytes())
        process = psutil.Process(record["pid"])
        if abs(process.create_time() - record["started"]) < 2 and process.status() != "zombie":
            return process
    return None


def _load_or_create_token() -> str:
    """Return the token that Ray's command line will send, creating its file if there is none."""
    if token := os.environ.get("RAY_AUTH_TOKEN"):
        return token
    path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
        path.write_text(secrets.token_hex(32))
    return path.read_text().strip()


def _spawn_head(directory: Path, auth_token: str) -> psutil.Popen:
    """Run `ray start --head` in a new session, with its log and process record in `directory`."""
    variables = os.environ | prepare_ray_environment(directory / "home", auth_token)
    # Job scripts start with `#!/usr/bin/env python`, which must resolve to this interpreter.
    variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), variables["PATH"]])
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block"]
    command += ["--port=0", "--dashboard-host=127.0.0.1", "--disable-usage-stats"]
    with (directory / HEAD_LOG_NAME).open("wb") as log_file:
        process = psutil.Popen(
            command,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            start_new_session=True,
        )
    record = {"pid": process.pid, "started": process.create_time()}
    write_json(directory / PROCESS_RECORD_NAME, record)
    return process


def _is_accepting_jobs(directory: Path, auth_token: str) -> bool:
    """Return whether the jobs API responds and the log in `directory` shows a complete start."""
    headers = {"Authorization": f"Bearer {auth_token}"}
    request = urllib.request.Request(f"{JOBS_URL}/api/jobs/", headers=headers)
    opener_without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError):
        opener_without_proxy.open(request, timeout=5).close()
        return "--block" in (directory / HEAD_LOG_NAME).read_text(errors="replace")
    return False


def _terminate_head(directory: Path) -> bool:
    """Stop the head recorded in `directory` and its descendants. Return whether it was running."""
    process = _find_head_process(directory)
    if process is not None:
        process_tree = {process, *process.children(recursive=True)}
        process.terminate()
        deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
        while _find_head_process(directory) and time.monotonic() < deadline:
            time.sleep(0.1)
        kill_processes(process_tree)
    (directory / PROCESS_RECORD_NAME).unlink(missing_ok=True)
    return process is not None
