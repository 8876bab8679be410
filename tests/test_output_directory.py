"""A reused `out` directory: stale outputs, the user's files, and full disks."""

import json
import os
import resource
from contextlib import contextmanager

import pytest

from vpeg_dist import VpegError
from vpeg_dist.config.schema import RunSettings
from vpeg_dist.evaluation.pages import write_csv
from vpeg_dist.storage.files import list_files, open_atomically, resolve_path
from vpeg_dist.storage.output_directory import MANIFEST_NAME
from vpeg_dist.workflows.outputs import copy_outputs
from vpeg_dist.workflows.preflight import validate_paths

LEGACY_RESULT = json.dumps({"data_fingerprint": "0", "metrics": {}, "search_folder": "search"})


@contextmanager
def limit_file_size(max_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def write_files(directory, contents):
    for name, text in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


def read_files(directory):
    return {name: path.read_text() for name, path in list_files(directory).items()}


@pytest.mark.parametrize("backend", ["disk", "s3"])
def test_reused_directory_loses_stale_outputs_and_keeps_user_files(tmp_path, request, backend):
    output = resolve_path(
        tmp_path / "out" if backend == "disk" else request.getfixturevalue("s3_url")
    )
    first = {"result.json": "1", "results.csv": "1", "best.yaml": "1", "pictures/old/a.png": "1"}
    copy_outputs(write_files(tmp_path / "first", first), str(output))
    user_files = {"best.yaml": "edited", "pictures/b.png": "user", "run.log": "user"}
    write_files(output, user_files)
    validate_paths(RunSettings(out=str(output)))
    second = {"result.json": "2", "pictures/a.png": "2", "run.log": "2", "model/MLmodel": "2"}
    for _ in range(2):
        copy_outputs(write_files(tmp_path / "second", second), str(output))
    expected = {"result.json": "2", "pictures/a.png": "2", "run.1.log": "2"}
    assert read_files(output) == expected | user_files
    assert not (output / "pictures" / "old").exists()


def test_outputs_of_release_0_1_0_are_recognized_without_a_manifest(tmp_path):
    legacy_files = {"result.json": LEGACY_RESULT, "report.html": "1", "results.csv": "1"}
    legacy_files["pictures/random_examples/filmstrip-1.png"] = "1"
    user_files = {"pictures/photo.png": "user", "best.yaml": "edited"}
    output = write_files(tmp_path / "out", legacy_files | user_files)
    edit_time = (output / "result.json").stat().st_mtime + 3600
    os.utime(output / "best.yaml", (edit_time, edit_time))
    validate_paths(RunSettings(out=str(output)))
    outputs = {"result.json": "2", "report.html": "2"}
    copy_outputs(write_files(tmp_path / "run", outputs), str(output))
    assert read_files(output) == outputs | user_files


@pytest.mark.parametrize("name", ["result.json", "report.html", "results.csv", "pictures"])
def test_user_file_with_the_name_of_an_output_is_rejected(tmp_path, name):
    write_files(tmp_path, {name: "user"})
    with pytest.raises(VpegError, match=f"out: .*{name}"):
        validate_paths(RunSettings(out=str(tmp_path)), ("results.csv",))
    assert read_files(tmp_path) == {name: "user"}


def test_directory_of_a_training_run_is_rejected(tmp_path):
    write_files(tmp_path, {"result.json": LEGACY_RESULT, "model/MLmodel": ""})
    with pytest.raises(VpegError, match="directory of a training run"):
        validate_paths(RunSettings(out=str(tmp_path)))


def test_unwritable_directory_is_rejected(tmp_path):
    # Permission bits do not restrict root, so a size limit makes the write fail.
    with pytest.raises(VpegError, match="is not writable"), limit_file_size(0):
        validate_paths(RunSettings(out=str(tmp_path)))
    assert not list(tmp_path.iterdir())


def test_manifest_cannot_name_a_file_outside_the_directory(tmp_path):
    run_directory = write_files(tmp_path / "run", {"result.json": "1"})
    copy_outputs(run_directory, str(tmp_path / "out"))
    manifest_path = tmp_path / "out" / MANIFEST_NAME
    manifest_path.write_text(manifest_path.read_text().replace("result", "../run/result"))
    copy_outputs(run_directory, str(tmp_path / "out"))
    assert read_files(run_directory) == {"result.json": "1"}


def test_full_disk_changes_no_output(tmp_path):
    output = tmp_path / "out"
    first = {"result.json": "1", "report.html": "1", "pictures/a.png": "1", "results.csv": "1"}
    copy_outputs(write_files(tmp_path / "first", first), str(output))
    second = {"result.json": "2", "report.html": "2" * 5000, "pictures/a.png": "2"}
    write_files(tmp_path / "second", second)
    with limit_file_size(4096):
        with pytest.raises(VpegError, match=r"report\.html.*saved in"):
            copy_outputs(tmp_path / "second", str(output))
        with pytest.raises(OSError, match=r"results\.csv"):
            write_csv(output / "results.csv", [["2" * 5000]])
    assert read_files(output) == first
    assert not list(output.rglob("*.partial"))
    copy_outputs(tmp_path / "second", str(output))
    assert read_files(output) == second


def test_atomic_write_keeps_a_symbolic_link(tmp_path):
    (tmp_path / "link").symlink_to(write_files(tmp_path, {"target": "1"}) / "target")
    with open_atomically(tmp_path / "link") as file:
        file.write(b"2")
    assert read_files(tmp_path) == {"link": "2", "target": "2"}
