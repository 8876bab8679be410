"""Two-worker training under `ray job submit` and in a search. Each takes a minute to start."""

import json
import os
from pathlib import Path

import psutil
import pytest
from support.pipelines import TINY_OVERRIDES
from support.processes import (
    BIN_DIRECTORY,
    REPOSITORY_ROOT,
    find_surviving_processes,
    is_loopback,
    run_command,
    run_vpeg,
    send_request,
)
from support.studies import read_trials, run_tiny_search

import vpeg_dist
from vpeg_dist.distributed.head import JOBS_PORT, JOBS_URL

pytestmark = pytest.mark.skipif(psutil.cpu_count() < 2, reason="requires two CPU cores")


def test_submitted_job_trains_on_a_local_head(penn_dataset, tmp_path):
    if send_request(JOBS_PORT, "/api/healthz") is not None:
        pytest.skip("a Ray head is already running")
    options = {"cwd": REPOSITORY_ROOT, "env": os.environ | {"HOME": str(tmp_path)}}
    start_result = run_vpeg("cluster", "up", **options)
    try:
        assert start_result.returncode == 0, start_result.stderr
        record = json.loads((Path(os.environ["VPEG_HOME"]) / "cluster" / "head.json").read_text())
        head_process = psutil.Process(record["pid"])
        process_tree = {head_process, *head_process.children(recursive=True)}
        submit_result = run_command(
            *(BIN_DIRECTORY / "ray", "job", "submit", "--address", JOBS_URL, "--working-dir", "."),
            *("jobs/train.py", "penn_keypoints", f"data={penn_dataset.directory}"),
            *(*TINY_OVERRIDES, "name=job", "workers=2"),
            **options,
        )
        assert submit_result.returncode == 0, submit_result.stdout + submit_result.stderr
        process_ids = {process.pid for process in process_tree}
        assert all(
            is_loopback(connection.laddr.ip)
            for connection in psutil.net_connections()
            if connection.pid in process_ids and connection.status == "LISTEN"
        )
    finally:
        run_vpeg("cluster", "down", **options)
    assert not find_surviving_processes(process_tree)
    assert vpeg_dist.load("models:/job@champion").card.classes == ["bow", "kick", "wave"]


def test_trial_with_two_workers_runs_on_ray_train(penn_dataset):
    overrides = ("space.examples.k=[3]", "samples.n=4", "workers=2", "name=two")
    result = run_tiny_search("k_n.yaml", penn_dataset, *overrides)
    assert [trial["status"] for trial in read_trials(result)] == ["finished"]
    assert vpeg_dist.load(result["model_uri"]).settings.workers == 2
