"""Which clips a run holds out, and which data it refuses before any stage."""

from dataclasses import replace

import pytest
from support.datasets import write_sliding_squares
from support.pipelines import build_pipeline
from support.scoring import build_pose_clips, write_pose_dataset

import vpeg_dist
from vpeg_dist import VpegError
from vpeg_dist.data import block_cache
from vpeg_dist.data.splits import split_validation
from vpeg_dist.data.writer import write_dataset
from vpeg_dist.families.serialization import save_model
from vpeg_dist.families.video.evaluation.methods import build_baseline_methods

BOW = (("bow", "train", 4), ("bow", "test", 1))
KICK_TEST = ("kick", "test", 1)
ONE_SOURCE_PER_CLASS = (("bow", "train", 1), ("bow", "test", 1), ("kick", "train", 1), KICK_TEST)


@pytest.mark.parametrize(
    ("groups", "overrides", "expected_message"),
    [
        (ONE_SOURCE_PER_CLASS, (), "fewer than 2 training sources of bow, kick"),
        ((("bow", "train", 4, 30, 3), ("bow", "test", 1)), (), "no training clip of bow has"),
        ((*BOW, ("kick", "train", 1)), ("validation.classes=[kick]",), "validation clips of kick"),
        ((*BOW, KICK_TEST), (), "no examples for kick"),
        ((*BOW, KICK_TEST, ("kick", "train", 2, 10)), (), "no examples for kick"),
        ((*BOW, KICK_TEST, ("kick", "train", 2, 30, 3)), (), "no examples for kick"),
        ((*BOW, KICK_TEST, ("kick", "train", 2, 30, 3)), ("predictor=unguided",), "for kick"),
        ((*BOW, ("kick", "train", 2, 30, 3)), ("classes.bank=[bow,kick]",), "bank: .* of kick"),
        ((("bow", "train", 4), ("bow", "test", 2, 30, 5)), (), "no clip of bow can be scored"),
    ],
)
def test_unusable_clips_are_refused_by_class(tmp_path, groups, overrides, expected_message):
    pipeline = build_pipeline(write_pose_dataset(tmp_path, *groups), tmp_path, *overrides)
    with pytest.raises(VpegError, match=expected_message):
        pipeline.train_model()
    assert not (tmp_path / "stages").exists()


@pytest.mark.parametrize(
    ("groups", "override"),
    [
        (ONE_SOURCE_PER_CLASS, "predictor=unguided"),
        (ONE_SOURCE_PER_CLASS, "examples.same_class=false"),
        ((*BOW, KICK_TEST), "classes.bank=[bow]"),
        ((*BOW, KICK_TEST), "examples.same_class=false"),
    ],
)
def test_sparse_data_is_accepted_where_it_suffices(tmp_path, groups, override):
    pipeline = build_pipeline(write_pose_dataset(tmp_path, *groups), tmp_path, override)
    assert [record.label for record in pipeline.clips.test] == ["bow", "kick"]


def test_one_video_is_refused_before_the_disentangler(tmp_path):
    dataset = write_sliding_squares(tmp_path / "data", clip_count=3)
    dataset = write_dataset(tmp_path / "two", list(dataset)[1:])
    pipeline = build_pipeline(dataset, tmp_path, "features.steps=1", recipe="videos")
    with pytest.raises(VpegError, match="fewer than 2 training sources of across"):
        pipeline.train_model()
    assert not (tmp_path / "stages").exists()


def test_single_point_tracks_are_refused(tmp_path):
    clips = [clip for group in BOW for clip in build_pose_clips(*group)]
    clips = [replace(clip, keypoints=clip.keypoints[:, :1]) for clip in clips]
    dataset = write_dataset(tmp_path / "data", clips)
    with pytest.raises(VpegError, match="0 for a single point"):
        _ = build_pipeline(dataset, tmp_path, "motion.frame=image").clips


def test_class_with_one_long_source_does_not_stop_training(tmp_path, caplog):
    dataset = write_pose_dataset(tmp_path, *BOW, ("kick", "train", 1, 3000))
    model = build_pipeline(dataset, tmp_path, "steps=2", "batch=1").train_model()
    assert model.card.scores["val/error_best"] > 0
    assert "fewer than 2 training sources of kick" in caplog.text


def test_checks_stop_at_the_first_usable_clips(tmp_path, monkeypatch):
    dataset = write_pose_dataset(tmp_path, ("bow", "train", 60), ("bow", "test", 20))
    read_offsets = set()

    def record_read(path, offset, size):
        read_offsets.add((path, offset))
        return block_cache.read_range(path, offset, size)

    monkeypatch.setattr("vpeg_dist.data.dataset.read_range", record_read)
    assert len(build_pipeline(dataset, tmp_path).clips.test) == 20
    assert 3 <= len(read_offsets) <= 5


def test_evaluate_refuses_a_class_that_the_stored_bank_lacks(tmp_path):
    dataset = write_pose_dataset(tmp_path, *BOW)
    save_model(build_pipeline(dataset, tmp_path, "steps=1").train_model(), tmp_path / "model")
    other_dataset = write_pose_dataset(tmp_path / "other", KICK_TEST)
    with pytest.raises(VpegError, match="no examples for kick"):
        vpeg_dist.evaluate(f"model={tmp_path}/model", f"data={other_dataset.directory}")


def test_baselines_search_a_class_whose_clips_are_shorter_than_the_horizon(tmp_path):
    dataset = write_pose_dataset(tmp_path, *BOW, KICK_TEST, ("kick", "train", 2, 12))
    pipeline = build_pipeline(dataset, tmp_path, "examples.every=4")
    methods = build_baseline_methods(
        pipeline.executor,
        pipeline.build_catalog(pipeline.clips.bank),
        protocol=pipeline.settings.resolved_protocol,
        sample_count=2,
        test_classes=["bow", "kick"],
    )
    assert methods["copy"].forecaster.bank.catalog.labels == ["bow", "kick"]


@pytest.mark.parametrize("clips_per_source", [1, 3])
def test_validation_holds_out_only_the_sources_that_it_scores(tmp_path, clips_per_source):
    clips = [
        replace(clip, source=f"person-{index // clips_per_source}")
        for index, clip in enumerate(build_pose_clips("bow", "train", 60))
    ]
    dataset = write_dataset(tmp_path / "data", clips + build_pose_clips("bow", "test", 1))
    records = dataset.select_records("train")
    unlimited, limited = (
        build_pipeline(dataset, tmp_path, "validation.share=0.5", f"validation.clips={count}").clips
        for count in (30, 4)
    )
    assert unlimited.training == split_validation(records, 0.5)[0]
    assert limited.validation == unlimited.validation[:4]
    held_out_sources = {record.source for record in set(records) - set(limited.training)}
    assert held_out_sources == {record.source for record in limited.validation}
    assert limited.validation_bank == limited.training
