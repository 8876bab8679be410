"""Seeded splits, and their stability when clips are added."""

import json
import shutil
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.sources import (
    generate_random_walk,
    get_splits,
    import_source,
    write_random_walks,
    write_track,
)

from vpeg_dist import VpegError
from vpeg_dist.config.importers import NgsimSettings
from vpeg_dist.data.clip import Clip, EncodedClip
from vpeg_dist.data.importers.base import GeneratedImporter
from vpeg_dist.data.importers.staging import open_serial_mapper
from vpeg_dist.data.split_assignment import assign_splits
from vpeg_dist.data.writer import write_dataset


def draw_splits(source_count, seed, test_fraction=0.2):
    clips = [
        EncodedClip(
            name=name,
            label="walk",
            split="",
            source=name,
            length=1,
            content_hash=name,
            shapes={},
            arrays={},
        )
        for name in map(str, range(source_count))
    ]
    assign_splits(clips, test_fraction, seed)
    return [clip.split for clip in clips]


@pytest.mark.parametrize("seed", range(5))
def test_seeded_split_is_independent_of_other_sources(seed):
    splits = draw_splits(1000, seed)
    assert splits.count("test") == pytest.approx(200, abs=40)
    for source_count in (50, 60, 200):
        assert draw_splits(source_count, seed) == splits[:source_count]


@given(st.integers(1, 8), st.integers(0, 99), st.floats(0.01, 0.99))
def test_small_class_has_test_and_training_sources(source_count, seed, test_fraction):
    splits = draw_splits(source_count, seed, test_fraction)
    assert splits.count("train") >= (2 if source_count > 2 else 1)
    assert ("test" in splits) == (source_count > 1)


def test_reimport_keeps_the_splits_of_an_earlier_release(tmp_path, monkeypatch):
    source = tmp_path / "source"
    write_random_walks(source / "walk", range(8))
    imported = import_source("keypoints", source, tmp_path / "out")
    opposite_split = {"train": "test", "test": "train"}
    clips = [replace(clip, split=opposite_split[clip.split]) for clip in imported]
    origin = {"kind": "keypoints", "source": str(source), "test_share": 0.2, "seed": 0}
    expected = get_splits(write_dataset(tmp_path / "out", clips, origin=origin))

    write_random_walks(source / "walk", range(8, 12))
    (source / "walk/0.npy").rename(source / "walk/renamed.npy")
    expected["walk/renamed.npy"] = expected.pop("walk/0.npy")
    monkeypatch.chdir(tmp_path)
    splits = get_splits(import_source("keypoints", "./source/", tmp_path / "out"))
    assert len(splits) == 12
    assert expected.items() <= splits.items()

    monkeypatch.chdir(source)
    assert get_splits(import_source("keypoints", source, tmp_path / "out")) == splits
    with pytest.raises(VpegError, match="different settings"):
        import_source("keypoints", source, tmp_path / "out", "seed=1")


def test_new_clips_that_connect_the_splits_are_rejected(tmp_path):
    write_random_walks(tmp_path, range(2))
    clip_list = tmp_path / "clips.csv"
    rows = "path,class,group\n0.npy,walk,anna\n1.npy,walk,ben\n"
    clip_list.write_text(rows)
    expected = get_splits(import_source("keypoints", clip_list, tmp_path / "out"))

    write_track(tmp_path / "rounded.npy", generate_random_walk(0).round(1))
    clip_list.write_text(f"{rows}rounded.npy,walk,ben\n")
    with pytest.raises(VpegError, match=r"'0\.npy'.*'1\.npy'.*'rounded\.npy'.*leak"):
        import_source("keypoints", clip_list, tmp_path / "out")
    clip_list.write_text(rows)
    assert get_splits(import_source("keypoints", clip_list, tmp_path / "out")) == expected


def test_stated_split_changes_only_without_new_clips(tmp_path):
    source = tmp_path / "source"
    write_random_walks(source / "train/walk", range(3))
    write_random_walks(source / "val/walk", [3])
    import_source("keypoints", source, tmp_path / "out")
    write_random_walks(source / "test/walk", [4])
    with pytest.raises(VpegError, match=r"'val/walk/3\.npy' to train"):
        import_source("keypoints", source, tmp_path / "out")

    shutil.rmtree(source / "test")
    shutil.move(source / "train/walk/0.npy", source / "val/walk")
    splits = get_splits(import_source("keypoints", source, tmp_path / "out"))
    assert splits["val/walk/0.npy"] == "test"


def test_generated_reimport_keeps_the_split_of_each_source(tmp_path):
    class LatestClipImporter(GeneratedImporter):
        def generate_clips(self):
            for index in range(clip_count):
                split = "test" if index == clip_count - 1 else "train"
                keypoints = generate_random_walk(index).astype("float32")
                yield Clip(str(index), "cars", split, str(index), keypoints=keypoints)

    for clip_count in (2, 4):
        importer = LatestClipImporter(NgsimSettings())
        dataset = importer.import_clips(tmp_path / "out", {"kind": "latest"}, open_serial_mapper)
        assert len(dataset.records) == clip_count
    assert list(get_splits(dataset).values()) == ["train", "test", "train", "test"]


def test_provenance_table_is_verified_and_optional(tmp_path):
    write_random_walks(tmp_path / "source/walk", range(3))
    dataset = import_source("keypoints", tmp_path / "source", tmp_path / "out")
    copy = write_dataset(tmp_path / "copy", dataset, skeleton=dataset.skeleton)
    assert copy.fingerprint == dataset.fingerprint
    assert copy.read_provenance() is None
    (dataset.directory / "provenance.json").write_text(json.dumps({}))
    with pytest.raises(VpegError, match=r"provenance\.json does not match"):
        type(dataset)(dataset.directory)
