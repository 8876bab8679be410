"""S3 storage, locks, corrupt files, checkpoints and full disks."""

import gzip
import io
import resource
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from support.pipelines import TINY_OVERRIDES, build_pipeline

import vpeg_dist
from vpeg_dist import VpegError
from vpeg_dist.cli import main
from vpeg_dist.data.clip import Clip, encode_clip
from vpeg_dist.data.dataset import Dataset
from vpeg_dist.data.writer import write_dataset
from vpeg_dist.storage import s3
from vpeg_dist.storage.files import copy_directory, resolve_path
from vpeg_dist.storage.workspace import create_lock
from vpeg_dist.training.checkpoints import load_checkpoint, save_checkpoint


def generate_noise_clips(clip_count, seed=0):
    """Yield `clip_count` training clips whose frames are random, and therefore incompressible."""
    rng = np.random.default_rng(seed)
    for clip_index in range(clip_count):
        frames = rng.integers(256, size=(20, 64, 64, 1), dtype=np.uint8)
        yield Clip(
            name=str(clip_index), label="a", split="train", source=str(clip_index), frames=frames
        )


def build_checkpoint_state(step, weight_count=10):
    return {"step": torch.tensor(step), "weights": torch.full([weight_count], float(step))}


def detect_lock_violation(directory, semaphore):
    """Hold the lock of `directory` briefly, and return whether another thread also held it."""
    with create_lock(directory):
        is_violated = not semaphore.acquire(blocking=False)
        time.sleep(0.1)
        semaphore.release()
    return is_violated


@contextmanager
def limit_file_size(max_bytes):
    """Make writes beyond `max_bytes` of a file fail, as they do on a full disk."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))


def test_training_on_s3_matches_training_on_disk(s3_url, penn_dataset, tmp_path):
    source = penn_dataset.manifest["origin"]["source"]
    vpeg_dist.prepare("penn_action", f"source={source}", f"out={s3_url}/data")
    s3_dataset = Dataset(f"{s3_url}/data")
    assert s3_dataset.fingerprint == penn_dataset.fingerprint
    s3_workspace = resolve_path(s3_url)
    s3_model = build_pipeline(s3_dataset, s3_workspace).train_model()
    local_model = build_pipeline(penn_dataset, tmp_path).train_model()
    torch.testing.assert_close(
        s3_model.predictor.state_dict(), local_model.predictor.state_dict(), atol=0, rtol=0
    )
    assert build_pipeline(s3_dataset, s3_workspace).train_model().card == s3_model.card
    assert not list(s3_workspace.glob("stages/*/checkpoint-*"))


def test_block_cache_is_bounded_and_never_stale(s3_url, tmp_path, monkeypatch):
    monkeypatch.setenv("VPEG_CACHE_GB", "0.002")
    for seed in (0, 1):  # The second dataset replaces the first, under the same file names.
        dataset = write_dataset(resolve_path(s3_url), generate_noise_clips(50, seed))
        pairs = list(zip(dataset.records, generate_noise_clips(50, seed), strict=True))
        if seed == 1:
            pairs.reverse()  # Start with the clips whose stale blocks are still cached.
        for record, expected_clip in pairs:
            np.testing.assert_array_equal(dataset.read_clip(record).frames, expected_clip.frames)
        block_paths = (tmp_path / "cache" / "blocks").iterdir()
        assert 0 < sum(path.stat().st_size for path in block_paths) <= 2e6


@pytest.mark.parametrize("backend", ["disk", "s3"])
@pytest.mark.parametrize("corruption", ["truncated_at_header", "bit_flip", "missing"])
def test_corrupt_shard_fails_training_with_its_name(
    penn_dataset, tmp_path, request, capsys, corruption, backend
):
    """The corrupt shard belongs to a class that the run would never read."""
    dataset = write_dataset(
        tmp_path / "data", penn_dataset, skeleton=penn_dataset.skeleton, shard_bytes=50_000
    )
    record = dataset.select_records("test", ["wave"])[-1]
    shard_path = dataset.directory / record.shard
    content = bytearray(shard_path.read_bytes())
    if corruption == "truncated_at_header":
        shard_path.write_bytes(content[: record.offset])
    elif corruption == "bit_flip":
        content[record.offset + 3000] ^= 1
        shard_path.write_bytes(content)
    else:
        shard_path.unlink()
    dataset_uri = dataset.directory
    if backend == "s3":
        dataset_uri = request.getfixturevalue("s3_url")
        copy_directory(dataset.directory, resolve_path(dataset_uri))
    overrides = [f"data={dataset_uri}", *TINY_OVERRIDES, "classes.train=[bow]"]
    assert main(["train", "penn_keypoints", *overrides]) == 2
    assert record.shard in capsys.readouterr().err


def test_pickled_array_in_shard_is_rejected(tmp_path):
    encoded_clip = encode_clip(next(generate_noise_clips(1)))
    buffer = io.BytesIO()
    np.save(buffer, np.array([{}]), allow_pickle=True)
    encoded_clip.arrays["frames"] = gzip.compress(buffer.getvalue())
    with pytest.raises(VpegError, match=r"shard-000000\.tar is damaged.*pickle"):
        list(write_dataset(tmp_path / "data", [encoded_clip]))


def test_pipe_url_is_not_executed(tmp_path):
    with pytest.raises(VpegError, match="does not exist"):
        Dataset(f"pipe:touch {tmp_path}/executed")
    assert not (tmp_path / "executed").exists()


def test_url_scheme_other_than_s3_is_rejected():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        pytest.raises(VpegError, match="unsupported URL scheme"),
    ):
        Dataset(f"http://127.0.0.1:{server.getsockname()[1]}/data")


def test_shard_path_outside_dataset_directory_is_rejected(penn_dataset, tmp_path):
    manifest_path = shutil.copytree(penn_dataset.directory, tmp_path / "data") / "manifest.json"
    manifest_path.write_text(manifest_path.read_text().replace('"shard-0', '"../shard-0'))
    with pytest.raises(VpegError, match="is outside"):
        Dataset(manifest_path.parent)


def test_missing_bucket_error_names_the_bucket(s3_url):
    with pytest.raises(VpegError, match="s3://nowhere cannot be reached"):
        Dataset("s3://nowhere/data")


def test_s3_lock_is_exclusive_and_expires_without_renewal(s3_url, monkeypatch):
    directory = resolve_path(s3_url) / "run"
    semaphore = threading.Semaphore()
    with ThreadPoolExecutor(3) as executor:
        futures = [executor.submit(detect_lock_violation, directory, semaphore) for _ in range(5)]
    assert [future.result() for future in futures] == [False] * 5

    lock_directory = resolve_path(s3_url) / ".run.lock"
    (lock_directory / "99").write_bytes(b"lease of a killed process")
    monkeypatch.setattr(s3, "LEASE_SECONDS", 0.6)
    assert not detect_lock_violation(directory, semaphore)
    assert [path.name for path in lock_directory.iterdir()] == ["100"]


def test_old_checkpoints_are_pruned_and_corrupt_checkpoint_is_skipped(tmp_path):
    for step in range(1, 5):
        save_checkpoint(tmp_path, build_checkpoint_state(step), [{"step": step}])
    previous_path, latest_path = sorted(tmp_path.iterdir())
    latest_path.write_bytes(latest_path.read_bytes()[:-1] + b"?")
    checkpoint = load_checkpoint(tmp_path)
    assert checkpoint.path == previous_path
    assert checkpoint.history == [{"step": 3}]


def test_full_disk_leaves_published_files_intact(tmp_path):
    dataset = write_dataset(tmp_path / "data", generate_noise_clips(2))
    save_checkpoint(tmp_path, build_checkpoint_state(1), [])
    expected_paths = sorted(tmp_path.rglob("*"))
    with limit_file_size(1 << 20):
        with pytest.raises(OSError, match="checkpoint-0000000002"):
            save_checkpoint(tmp_path, build_checkpoint_state(2, weight_count=1 << 20), [])
        with pytest.raises(OSError):
            write_dataset(tmp_path / "data", generate_noise_clips(30))
    assert sorted(tmp_path.rglob("*")) == expected_paths
    assert load_checkpoint(tmp_path).step == 1
    assert len(list(Dataset(dataset.directory))) == 2
