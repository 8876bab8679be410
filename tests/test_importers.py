"""Imports of users' files, of the published dataset layouts, and with a registered importer."""

import shutil
import struct
import tracemalloc

import google_crc32c
import numpy as np
import pytest
from google.protobuf.any_pb2 import Any
from google.protobuf.wrappers_pb2 import BytesValue
from hypothesis import given
from hypothesis import strategies as st
from support.datasets import generate_pose_track, write_penn_labels, write_video
from support.media import generate_ramp_frames, get_intensities

import vpeg_dist
from vpeg_dist import VpegError
from vpeg_dist.config.importers import UserDataSettings
from vpeg_dist.data.clip import EncodedClip
from vpeg_dist.data.importers.base import UserDataImporter
from vpeg_dist.data.importers.item import ClipContent
from vpeg_dist.data.importers.layout import find_items
from vpeg_dist.data.importers.registry import IMPORTERS, ImporterSpec
from vpeg_dist.data.split_assignment import assign_splits


def import_clips(kind, source, *overrides):
    """Import `source` into its sibling directory `out`, and return the clips by name."""
    output_directory = source.parent / "out"
    vpeg_dist.prepare(kind, f"source={source}", f"out={output_directory}", *overrides)
    return {clip.name: clip for clip in vpeg_dist.read(output_directory)}


@pytest.fixture
def video_directory(tmp_path):
    """Five videos in each of the classes `a` and `b`, and three files that are not clips."""
    directory = tmp_path / "source"
    for index in range(10):
        frames = generate_ramp_frames(first_intensity=index)
        write_video(directory / "ab"[index % 2] / f"{index}.mkv", frames)
    for name in (".DS_Store", "a/._0.mkv", "a/notes.txt"):
        (directory / name).write_text("x")
    return directory


class TextTrackImporter(UserDataImporter[UserDataSettings]):
    """Import each text file of `x y` lines as the track of one joint."""

    def list_items(self):
        return find_items(self.source_path, (".txt",))

    def read_item(self, item):
        return ClipContent(keypoints=np.loadtxt(item.paths[0], np.float32)[:, None])


def test_one_class_and_one_registration_add_an_importer(tmp_path, monkeypatch):
    monkeypatch.setattr(IMPORTERS, "_entries", dict(IMPORTERS._entries))  # Restored on teardown.
    IMPORTERS.add_entry("text_tracks", ImporterSpec(UserDataSettings, TextTrackImporter))
    class_directory = tmp_path / "source" / "walk"
    class_directory.mkdir(parents=True)
    expected_tracks = np.arange(4 * 6 * 2).reshape(4, 6, 1, 2)
    for index, track in enumerate(expected_tracks):
        np.savetxt(class_directory / f"{index}.txt", track[:, 0])

    clips = import_clips("text_tracks", class_directory.parent, "test_share=0.5").values()

    np.testing.assert_array_equal([clip.keypoints for clip in clips], expected_tracks)
    assert {clip.label for clip in clips} == {"walk"}
    assert sorted(clip.split for clip in clips) == ["test", "test", "train", "train"]


def test_directory_names_determine_classes_and_splits(video_directory):
    clips = import_clips("videos", video_directory)
    assert [(clip.label, clip.split) for clip in clips.values()].count(("a", "test")) == 1
    assert len(clips) == 10
    assert get_intensities(clips["b/3.mkv"].frames)[:2].tolist() == [3, 23]

    shutil.rmtree(video_directory.parent / "out")
    shutil.move(video_directory / "a", video_directory / "Train/cafe\u0301")
    shutil.move(video_directory / "b", video_directory / "val/caf\u00e9")
    clips = import_clips("videos", video_directory)
    labels_and_splits = {(clip.label, clip.split) for clip in clips.values()}
    assert labels_and_splits == {("café", "train"), ("café", "test")}


def test_parallel_import_equals_serial_import(video_directory, tmp_path):
    serial_manifest, parallel_manifest = (
        vpeg_dist.prepare(
            "videos",
            f"source={video_directory}",
            f"out={tmp_path / str(worker_count)}",
            f"workers={worker_count}",
        )
        for worker_count in (1, 2)
    )
    assert serial_manifest == parallel_manifest


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_csv_exported_from_a_spreadsheet_is_imported(video_directory, tmp_path, delimiter):
    rows = [["My clips"], [], ["Group", " Path ", "Class", "Split", ""]]
    for index in range(10):
        quoted_path = f'"{"ab"[index % 2]}\\{index}.mkv"'
        rows.append([f"p{index // 2}", quoted_path, "007", "TEST" if index == 0 else "", ""])
    rows.append(["", "", ""])
    csv_path = video_directory / "list.csv"
    csv_path.write_text("\r\n".join(delimiter.join(row) for row in rows), encoding="utf-8-sig")
    vpeg_dist.prepare("videos", f"source={csv_path}", f"out={tmp_path / 'out'}", "test_share=0")
    test_clips = [clip for clip in vpeg_dist.read(tmp_path / "out") if clip.split == "test"]
    assert [(clip.source, clip.label) for clip in test_clips] == [("p0", "007")] * 2


@pytest.mark.parametrize(
    ("rows", "message_pattern"),
    [
        ("a/0.mkv,a,train,p\nb/1.mkv,b,test,p", "share the source 'p'"),
        ("a/0.mkv,a,train,\na/0.mkv,a,test,", "line 3.*already listed on line 2"),
        ("a/9.mkv,a,train,", "line 2.*does not exist"),
        ("a/0.mkv,a,tset,", "Did you mean 'test'"),
        ("a/0.mkv,,train,", "the class column is empty"),
    ],
)
def test_invalid_csv_row_is_rejected_with_its_cause(video_directory, rows, message_pattern):
    (video_directory / "list.csv").write_text(f"path,class,split,group\n{rows}")
    with pytest.raises(VpegError, match=message_pattern):
        import_clips("videos", video_directory / "list.csv")


def test_import_stops_at_an_unreadable_video_and_resumes_from_cache(video_directory, tmp_path):
    output_directory = tmp_path / "out"
    staging_directory = tmp_path / ".out.work"
    (video_directory / "b" / "z.mp4").write_text("not a video")
    with pytest.raises(VpegError, match=r"z\.mp4 cannot be read"):
        import_clips("videos", video_directory)
    cached_paths = sorted(staging_directory.glob("*/frames"))
    assert len(cached_paths) == 10
    assert not output_directory.exists()

    # This duplicate appears in the dataset only if the cached clips are not decoded again.
    shutil.copy(cached_paths[0], cached_paths[1])
    manifest = vpeg_dist.prepare(
        "videos", f"source={video_directory}", f"out={output_directory}", "skip_unreadable=true"
    )
    assert list(manifest["skipped"]) == ["b/z.mp4"]
    assert len({clip.compute_content_hash() for clip in vpeg_dist.read(output_directory)}) == 9
    assert not staging_directory.exists()


def test_identical_clips_in_both_splits_are_rejected(tmp_path):
    for split in ("train", "test"):
        write_video(tmp_path / "source" / split / "a" / f"{split}.mkv", generate_ramp_frames())
    with pytest.raises(VpegError, match="identical"):
        import_clips("videos", tmp_path / "source")


def test_peak_memory_is_a_fraction_of_the_video_size(tmp_path):
    source = tmp_path / "source"
    noise_frames = np.random.default_rng(0).integers(0, 255, (1500, 64, 64, 3), np.uint8)
    write_video(source / "long.mkv", noise_frames)
    tracemalloc.start()
    manifest = vpeg_dist.prepare("videos", f"source={source}", f"out={tmp_path / 'out'}")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < manifest["shards"]["shard-000000.tar"]["bytes"] / 3


@given(
    rows=st.lists(
        st.tuples(st.integers(0, 2), st.integers(0, 9), st.integers(0, 30)), min_size=1, max_size=40
    ),
    seed=st.integers(0, 9),
)
def test_seeded_split_assigns_groups_and_duplicates_to_one_split(rows, seed):
    clips = [
        EncodedClip(
            name=str(index),
            label=f"c{class_id}",
            split="",
            source=f"g{group_id}",
            length=1,
            content_hash=f"h{content_id}",
            shapes={},
            arrays={},
        )
        for index, (class_id, group_id, content_id) in enumerate(rows)
    ]
    assign_splits(clips, 0.3, seed)
    _, group_ids, content_ids = zip(*rows, strict=True)
    for keys in (group_ids, content_ids):
        assignments = {
            (key, clip.split, clip.source) for key, clip in zip(keys, clips, strict=True)
        }
        assert len(assignments) == len(set(keys))
    assert "train" in {clip.split for clip in clips} <= {"train", "test"}


def test_keypoint_confidences_require_a_threshold_and_mask_joints(tmp_path):
    source = tmp_path / "source"
    (source / "bow").mkdir(parents=True)
    tracks = [generate_pose_track("bow", np.random.default_rng(seed)) for seed in range(2)]
    arrays = [np.dstack([np.nan_to_num(track), ~np.isnan(track[..., 0])]) for track in tracks]
    np.save(source / "bow" / "a.npy", arrays[0])
    np.savez(source / "bow" / "b.npz", keypoints=arrays[1], other=1)
    with pytest.raises(VpegError, match=r"a\.npy contains .*min_confidence"):
        import_clips("keypoints", source)
    clips = import_clips("keypoints", source, "min_confidence=0.5", "bones=[0,1]")
    np.testing.assert_array_equal([clip.keypoints for clip in clips.values()], tracks)


def encode_bytes_field(content):
    """Return a protobuf message with `content` in field 1."""
    return BytesValue(value=content).SerializeToString()


def compute_masked_crc(content):
    """Return TFRecord's masked CRC-32C of `content`."""
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def encode_tfrecord(frames):
    """Encode `frames` as a TFRecord, using protobuf messages with an Example's wire format."""
    entries = [
        Any(
            type_url=f"{frame_index}/{view}/encoded",
            value=encode_bytes_field(encode_bytes_field(pixels.tobytes())),
        )
        for frame_index, frame in reversed(list(enumerate(frames)))
        for view, pixels in (("image_main", ~frame), ("image_aux1", frame))
    ]
    feature_map = b"".join(encode_bytes_field(entry.SerializeToString()) for entry in entries)
    example = encode_bytes_field(feature_map)
    length = struct.pack("<Q", len(example))
    return length + compute_masked_crc(length) + example + compute_masked_crc(example)


def test_bair_records_are_decoded_and_verified(tmp_path):
    videos = np.random.default_rng(0).integers(0, 255, (3, 12, 64, 64, 3), np.uint8)
    for split, split_videos in (("train", videos[:2]), ("test", videos[2:])):
        path = tmp_path / "bair" / "softmotion30_44k" / split / "traj_0_to_255.tfrecords"
        path.parent.mkdir(parents=True)
        path.write_bytes(b"".join(map(encode_tfrecord, split_videos)))
    clips = import_clips("bair", tmp_path / "bair").values()
    np.testing.assert_array_equal([clip.frames for clip in clips], videos)
    assert [clip.split for clip in clips] == ["train", "train", "test"]
    content = path.read_bytes()
    for corrupt_content in (content[:-9], content[:999] + b"?" + content[1000:]):
        path.write_bytes(corrupt_content)
        with pytest.raises(VpegError, match=r"255\.tfrecords is damaged"):
            import_clips("bair", tmp_path / "bair")


def test_kth_segments_become_clips_split_by_person(tmp_path):
    lines = ["Training: person11", "person13_boxing_d3\t*missing*"]
    for person in (1, 21):
        name = f"person{person:02d}_boxing_d1"
        frames = generate_ramp_frames(12, first_intensity=person)
        write_video(tmp_path / "kth" / "boxing" / f"{name}_uncomp.avi", frames)
        lines.append(f"{name}\t\tframes\t1-3, 8-12")
    (tmp_path / "kth" / "00sequences.txt").write_text("\r\n".join(lines))
    clips = import_clips("kth", tmp_path / "kth")
    assert len(clips) == 4
    clip = clips["person21_boxing_d1/8-12"]
    assert (clip.label, clip.split, clip.source) == ("boxing", "test", "person21")
    expected_frames = generate_ramp_frames(12, first_intensity=21)[7:]
    assert get_intensities(clip.frames).tolist() == get_intensities(expected_frames).tolist()


def test_penn_action_split_lists_override_the_official_split(tmp_path):
    labels_directory = tmp_path / "penn" / "labels"
    labels_directory.mkdir(parents=True)
    for clip_id in (1, 2, 3):
        track = generate_pose_track("bow", np.random.default_rng(clip_id))
        write_penn_labels(labels_directory / f"000{clip_id}.mat", track, is_training=clip_id == 1)
    (tmp_path / "kim_train_set.txt").write_text("frames/0002 4\n")
    (tmp_path / "kim_test_set.txt").write_text("frames/0001 4\n")
    clips = import_clips("penn_action", tmp_path / "penn", f"split_lists={tmp_path}")
    assert {name: clip.split for name, clip in clips.items()} == {"0001": "test", "0002": "train"}
