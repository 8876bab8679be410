"""The shard format, window streaming, splits and repeated imports."""

import gzip
import json
import shutil
import struct

import numpy as np
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.datasets import generate_pose_track, write_penn_labels

import vpeg_dist
from vpeg_dist import VpegError
from vpeg_dist.data.dataset import Dataset
from vpeg_dist.data.importers.moving_mnist import generate_trajectories
from vpeg_dist.data.splits import select_first_sources, split_validation
from vpeg_dist.data.stream import WindowOrder, WindowReader, get_worker_slots
from vpeg_dist.data.windows import WindowIndex, resample_track
from vpeg_dist.data.writer import write_dataset

SMALL_MNIST_OVERRIDES = ("train_clips=6", "test_clips=3", "train_frames=8", "test_frames=8")


def test_webdataset_library_reads_the_same_clips(penn_dataset, tmp_path):
    dataset = write_dataset(tmp_path / "data", penn_dataset, shard_bytes=30_000)
    urls = [str(dataset.directory / name) for name in dataset.manifest["shards"]]
    samples = list(webdataset.WebDataset(urls, shardshuffle=False).decode())
    assert len(urls) > 3
    assert dataset.manifest["splits"]["train"] == {"bow": 8, "kick": 8, "wave": 8}
    for sample, clip in zip(samples, penn_dataset, strict=True):
        assert sample["json"]["source"] == clip.source
        np.testing.assert_array_equal(sample["keypoints.npy.gz"], clip.keypoints)


@pytest.mark.parametrize("corruption", ["truncate", "flip_bit", "remove"])
def test_corrupt_shard_error_names_the_shard(penn_dataset, tmp_path, corruption):
    shard_path = shutil.copytree(penn_dataset.directory, tmp_path / "data") / "shard-000000.tar"
    offset = penn_dataset.records[5].offset
    content = bytearray(shard_path.read_bytes())
    content[offset + 1700] ^= 1
    shard_path.write_bytes(content[:offset] if corruption == "truncate" else content)
    if corruption == "remove":
        shard_path.unlink()
    with pytest.raises(VpegError, match=r"shard-000000\.tar"):
        list(vpeg_dist.read(shard_path.parent))


def test_newer_format_version_is_rejected(penn_dataset, tmp_path):
    directory = shutil.copytree(penn_dataset.directory, tmp_path / "data")
    manifest = penn_dataset.manifest | {"format_version": 99}
    (directory / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(VpegError, match="format version 99"):
        Dataset(directory)


def test_record_keys_are_the_leading_columns_of_the_clip_table(penn_dataset):
    rows = json.loads((penn_dataset.directory / "clips.json").read_text())
    for record, row in zip(penn_dataset.records, rows, strict=True):
        assert record.identity == tuple(row[:5])
        assert record.content_key == tuple(row[:6])


@given(
    lengths=st.lists(st.integers(1, 40), min_size=1, max_size=12).filter(
        lambda lengths: max(lengths) >= 5
    ),
    batch_size=st.integers(1, 9),
    worker_count=st.integers(1, 9),
    seed=st.integers(0, 99),
)
def test_epoch_covers_every_window_for_any_worker_count(lengths, batch_size, worker_count, seed):
    windows = WindowIndex(lengths, 5, [1, 1.5])
    worker_count = min(worker_count, batch_size)
    global_order = WindowOrder(windows, batch_size, seed=seed, slots=range(batch_size))
    worker_orders = [
        WindowOrder(
            windows, batch_size, seed=seed, slots=get_worker_slots(batch_size, rank, worker_count)
        )
        for rank in range(worker_count)
    ]
    steps = range(2 * global_order.steps_per_epoch)
    expected_indices = np.array([global_order.get_indices(step) for step in steps])
    for step in reversed(steps):  # Resuming requires random access to the steps.
        indices = np.concatenate([order.get_indices(step) for order in worker_orders])
        assert indices.tolist() == expected_indices[step].tolist()
    for epoch_indices in np.split(expected_indices, 2):
        assert set(epoch_indices.ravel()) == set(range(len(windows)))
        assert epoch_indices.size < len(windows) + batch_size


def test_window_order_depends_on_epoch_and_seed():
    windows = WindowIndex([30] * 20, 5)
    order = WindowOrder(windows, batch_size=4, seed=0, slots=range(4))
    reseeded_order = WindowOrder(windows, batch_size=4, seed=1, slots=range(4))
    first_batches = [
        order.get_indices(0),
        reseeded_order.get_indices(0),
        order.get_indices(order.steps_per_epoch),
    ]
    assert len({tuple(indices) for indices in first_batches}) == 3


def test_reader_returns_the_frames_at_each_window_location(penn_dataset, tmp_path):
    dataset = write_dataset(tmp_path / "data", penn_dataset, shard_bytes=1)
    windows = WindowIndex([record.length for record in dataset.records], 6, [1, 2])
    window_indices = np.arange(0, len(windows), 37)
    reader = WindowReader(
        dataset.directory, dataset.records, windows=windows, array_name="keypoints"
    )
    location = windows.locate_windows(window_indices)
    for window, clip_index, variant, start in zip(
        reader.read_windows(window_indices), *location, strict=True
    ):
        track = penn_dataset.read_clip(penn_dataset.records[clip_index]).keypoints[:: variant + 1]
        np.testing.assert_array_equal(window, track[start : start + 6])


def test_resampling_interpolates_linearly():
    track = np.arange(5, dtype=np.float32).reshape(5, 1, 1)
    assert resample_track(track, 1.5).ravel().tolist() == [0, 1.5, 3]


def test_validation_split_is_by_source_and_independent_of_other_classes(penn_dataset):
    records = [
        record._replace(source=f"{record.label}{index // 2}")
        for index, record in enumerate(penn_dataset.select_records("train"))
    ]
    training_records, validation_records = split_validation(records, 0.25)
    assert len(validation_records) == 6
    training_sources = {record.source for record in training_records}
    assert training_sources.isdisjoint(record.source for record in validation_records)

    bow_records = [record for record in records if record.label == "bow"]
    _, bow_validation_records = split_validation(bow_records, 0.25)
    expected_records = [record for record in validation_records if record.label == "bow"]
    assert bow_validation_records == expected_records

    smaller_selection = select_first_sources(records, 1, seed=3)
    larger_selection = select_first_sources(records, 2, seed=3)
    assert set(smaller_selection) < set(larger_selection)


@pytest.mark.parametrize("deterministic", [True, False])
def test_digit_velocity_changes_only_at_a_boundary(deterministic):
    trajectories = generate_trajectories(
        np.random.default_rng(0), digit_count=500, frame_count=40, deterministic=deterministic
    )
    velocities = np.diff(trajectories, axis=1)
    assert (trajectories.min(), trajectories.max(), np.abs(velocities).max()) == (0, 31, 4)
    is_interior = ((trajectories > 0) & (trajectories < 31)).all(axis=2)
    is_interior_triple = is_interior[:, :-2] & is_interior[:, 1:-1] & is_interior[:, 2:]
    assert (velocities[:, 1:] == velocities[:, :-1])[is_interior_triple].all()
    is_interior_pair = is_interior[:, :-1] & is_interior[:, 1:]
    distinct_speed_counts = [
        len(np.unique(np.abs(digit_velocities[mask]), axis=0))
        for digit_velocities, mask in zip(velocities, is_interior_pair, strict=True)
    ]
    assert (max(distinct_speed_counts) == 1) == deterministic


def test_idx_digits_are_disjoint_between_splits(tmp_path):
    digits = np.arange(1, 21, dtype=np.uint8)[:, None, None] * np.ones((28, 28), np.uint8)
    content = struct.pack(">4I", 2051, 20, 28, 28) + digits.tobytes()
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(content))
    output_directory = tmp_path / "out"
    overrides = (*SMALL_MNIST_OVERRIDES, "train_clips=99")
    vpeg_dist.prepare("moving_mnist", f"source={tmp_path}", f"out={output_directory}", *overrides)
    intensities = {"train": set(), "test": set()}
    for clip in vpeg_dist.read(output_directory):
        assert clip.frames.shape == (8, 64, 64, 1)
        assert (clip.frames[0] > 0).sum() == 32 * 32
        intensities[clip.split].add(clip.frames.max())
    assert len(intensities["train"]) == 16
    assert intensities["train"].isdisjoint(intensities["test"])


def test_prepare_is_idempotent_and_overwrites_no_other_files(tmp_path):
    arguments = ("moving_mnist", f"out={tmp_path}", "digits=2", *SMALL_MNIST_OVERRIDES)
    assert vpeg_dist.prepare(*arguments) == vpeg_dist.prepare(*arguments)
    with pytest.raises(VpegError, match="already contains"):
        vpeg_dist.prepare(*arguments, "seed=1")
    (tmp_path / "notes.txt").write_text("user data")
    with pytest.raises(VpegError, match="already contains"):
        vpeg_dist.prepare(*arguments)
    assert (tmp_path / "notes.txt").read_text() == "user data"


def test_penn_action_imports_frames_and_integer_labels_and_survives_failed_reimports(tmp_path):
    track = generate_pose_track("bow", np.random.default_rng(0), 11).round().clip(0, 255)
    frames_directory = tmp_path / "frames" / "0001"
    frames_directory.mkdir(parents=True)
    annotation_path = tmp_path / "labels" / "0001.mat"
    annotation_path.parent.mkdir()
    write_penn_labels(annotation_path, track, is_training=False, dtype=np.uint8)
    (tmp_path / "labels" / "._0001.mat").write_bytes(b"resource fork")
    for frame_number in range(1, 12):
        image = Image.new("RGB", (48, 36), (20 * frame_number,) * 3)
        image.save(frames_directory / f"{frame_number}.jpg")
    arguments = ("penn_action", f"source={tmp_path}", f"out={tmp_path / 'out'}", "size=16")
    vpeg_dist.prepare(*arguments)

    (frames_directory / "11.jpg").unlink()
    with pytest.raises(VpegError, match="0001 has 10 frames"):
        vpeg_dist.prepare(*arguments)
    annotation_path.write_bytes(b"not a MATLAB file")
    with pytest.raises(VpegError, match=r"0001\.mat is not"):
        vpeg_dist.prepare(*arguments)

    [clip] = vpeg_dist.read(tmp_path / "out")  # The failed imports left the first one intact.
    assert (clip.label, clip.split, clip.source) == ("bow", "test", "0001")
    np.testing.assert_array_equal(clip.keypoints, track)
    np.testing.assert_allclose(clip.frames[:, 8, 8, 0], 20 * np.arange(1, 12), atol=2)
