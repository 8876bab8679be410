"""The limits on scored windows, and the facts that a result states."""

import logging
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.format_1 import extract_archive, train_case
from support.pipelines import build_pipeline
from support.scoring import score_pipeline, write_pose_dataset

from vpeg_dist.config.protocols import PROTOCOLS, Protocol, ProtocolSpec
from vpeg_dist.data.writer import write_dataset
from vpeg_dist.families.video.evaluation import chunks, evaluator
from vpeg_dist.families.video.evaluation.methods import STATIC_METHODS
from vpeg_dist.families.video.evaluation.scoring import VideoEvaluator
from vpeg_dist.storage.hashing import compute_digest
from vpeg_dist.training.executor import LocalExecutor

VIDEO_PROTOCOL = Protocol.parse_name("video-5-10")
TWO_CLASSES = (("bow", "train", 3), ("bow", "test", 1), ("kick", "train", 3), ("kick", "test", 1))


@pytest.fixture(autouse=True)
def skip_galleries(monkeypatch):
    monkeypatch.setattr(evaluator, "save_gallery", lambda *arguments, **options: None)


def set_pose_limits(monkeypatch, **limits):
    spec = ProtocolSpec(scores_pixels=False, window_stride=4, **limits)
    monkeypatch.setattr(PROTOCOLS, "get_entry", lambda name: spec)


@given(st.integers(0, 1607) | st.integers(1608, 1_000_000))
def test_a_clip_gives_at_most_200_evenly_spaced_windows(clip_length):
    all_starts = range(0, clip_length - 14, 8)
    starts = list(VIDEO_PROTOCOL.get_window_starts(clip_length))
    if len(all_starts) <= 200:
        assert starts == list(all_starts)
        return
    assert len(starts) == 200
    assert all(start in all_starts for start in starts)
    gaps = np.diff(starts)
    assert max(1, gaps.max() - 8) <= gaps.min()
    assert max(starts[0], all_starts[-1] - starts[-1]) <= gaps.max()


@given(st.lists(st.integers(15, 20_000), min_size=20, max_size=128))
def test_validation_uses_the_highest_limit_within_its_total(clip_lengths):
    def count_windows(protocol):
        return sum(len(protocol.get_window_starts(length)) for length in clip_lengths)

    protocol = VIDEO_PROTOCOL.to_validation_protocol(clip_lengths)
    assert count_windows(protocol) <= 5000
    limit = protocol.max_clip_window_count
    assert limit == 200 or count_windows(replace(protocol, window_limit=limit + 1)) > 5000


def test_result_states_the_window_limits(tmp_path, monkeypatch, caplog):
    set_pose_limits(monkeypatch, max_clip_window_count=5, max_validation_window_count=2)
    dataset = write_pose_dataset(tmp_path, *TWO_CLASSES, ("bow", "test", 1, 400))
    pipeline = build_pipeline(dataset, tmp_path, "steps=1")
    with caplog.at_level(logging.DEBUG, "vpeg_dist"):
        result = score_pipeline(pipeline)
    assert result["metrics"]["test/windows"] == 3 + 3 + 5
    assert (result["max_clip_windows"], result["capped_clips"]) == (5, 1)
    facts = " ".join(result["facts"])
    assert "At most 5 evenly spaced windows are scored in each clip, which limits 1 of 3" in facts
    assert "Validation scored at most 1 evenly spaced" in facts
    assert "Scoring 11/11  windows" in caplog.text


def test_only_a_binding_limit_names_validation(tmp_path, monkeypatch):
    dataset = write_pose_dataset(tmp_path, *TWO_CLASSES)
    keys = []
    for limit in (1000, 3, 2):  # Every clip has 3 windows.
        set_pose_limits(monkeypatch, max_clip_window_count=limit)
        pipeline = build_pipeline(dataset, tmp_path, "steps=1")
        keys.append((pipeline.validation_basis, pipeline.predictor_stage))
    names = [record.name for record in pipeline.clips.validation]
    assert keys[0][0] == compute_digest(dataset.fingerprint, names)
    assert keys[0] == keys[1]
    assert set(keys[0]).isdisjoint(keys[2])


def test_long_clip_is_scored_in_several_tasks_with_equal_results(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "POSE_WINDOWS_PER_CHUNK", 64)
    dataset = write_pose_dataset(tmp_path, ("bow", "test", 2), ("bow", "test", 1, 600))
    protocol = Protocol.parse_name("penn-5-16")
    window_chunks = chunks.split_windows(protocol, dataset.directory, dataset.records)
    assert [len(chunk.locations) for chunk in window_chunks] == [64, 64, 23]
    scorer = VideoEvaluator(
        protocol=protocol, methods=STATIC_METHODS, codec=None, sample_count=1, seed=0
    )
    table = evaluator.score_records(LocalExecutor(), scorer, dataset, dataset.records)
    expected = scorer.score_clips(dataset)
    assert table.sources == expected.sources
    np.testing.assert_equal(table.get_scores("frozen"), expected.get_scores("frozen"))


def test_released_checkpoint_resumes_under_a_binding_limit(tmp_path, monkeypatch, caplog):
    set_pose_limits(monkeypatch, max_clip_window_count=1)
    archive = extract_archive(tmp_path)
    pipeline, _, _ = train_case("anchored", archive, archive / "cases/anchored/interrupted")
    assert pipeline.clips.validation_window_limit == 1
    assert "Resuming the predictor" in caplog.text


@pytest.mark.parametrize(
    ("overrides", "expected_recipients"),
    [
        ((), "the model's retrieval and the baselines' retrieval"),
        (("predictor=unguided",), "the baselines' retrieval"),
        (("examples.same_class=false", "network.conditional=true"), "the network"),
        (("examples.same_class=false",), None),
        (("classes.test=[bow]", "classes.bank=[kick]"), None),
    ],
)
def test_facts_state_what_was_given_the_labels(tmp_path, overrides, expected_recipients):
    dataset = write_pose_dataset(tmp_path, *TWO_CLASSES)
    facts = score_pipeline(build_pipeline(dataset, tmp_path, "steps=1", *overrides))["facts"]
    expected = [f"The test clips' labels were given to {expected_recipients}."]
    assert [fact for fact in facts if "labels" in fact] == expected * bool(expected_recipients)
    assert any(fact.startswith("Every clip is its own source") for fact in facts)
    assert not any("evenly spaced" in fact for fact in facts)


def test_facts_do_not_call_grouped_clips_separate_sources(tmp_path):
    dataset = write_pose_dataset(tmp_path, *TWO_CLASSES)
    clips = [replace(clip, source=clip.name.removeprefix(clip.label)) for clip in dataset]
    pipeline = build_pipeline(write_dataset(tmp_path / "grouped", clips), tmp_path, "steps=1")
    assert not any("own source" in fact for fact in score_pipeline(pipeline)["facts"])
