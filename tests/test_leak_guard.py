"""The guard against scoring a model on clips that it has seen, and on another frame rate."""

from types import SimpleNamespace

import pytest
from support.datasets import write_video
from support.pipelines import build_pipeline
from support.sources import generate_scene, import_source, write_random_walks

from vpeg_dist import VpegError
from vpeg_dist.config.schema import EvaluateSettings
from vpeg_dist.data.writer import write_dataset
from vpeg_dist.families.leak_guard import collect_provenance, require_unseen_clips
from vpeg_dist.families.model import ModelCard, TrainedModel
from vpeg_dist.families.serialization import read_model, save_model


def build_model(dataset):
    """Return a model without networks whose card describes the training split of `dataset`."""
    records = dataset.select_records("train")
    card = ModelCard(
        classes=dataset.classes,
        input_shape=dataset.shapes["frames"],
        skeleton=dataset.skeleton,
        framing=dataset.framing,
        data_fingerprint=dataset.fingerprint,
        seen=[record.content for record in records],
        weights="",
        scores={},
        provenance=collect_provenance(dataset, records),
    )
    return TrainedModel(SimpleNamespace(data=str(dataset.directory)), card)


def import_videos(directory, rows, *overrides, output_name="out"):
    """Import the `path,split,group` `rows` of videos in `directory`."""
    clip_list = directory / f"{output_name}.csv"
    clip_list.write_text("class,path,split,group\n" + "".join(f"a,{row}\n" for row in rows))
    return import_source("videos", clip_list, directory / output_name, "size=16", *overrides)


def run_guard(model, dataset):
    require_unseen_clips(model, dataset, dataset.select_records("test"))


def remove_provenance(dataset):
    """Rewrite `dataset` as release 0.1.0 stores it."""
    return write_dataset(dataset.directory, list(dataset), origin=dataset.manifest["origin"])


@pytest.fixture
def dataset(tmp_path):
    for seed in range(4):
        write_video(tmp_path / f"{seed}.mkv", generate_scene(seed, frame_count=10))
    return import_videos(tmp_path, ["0.mkv,train,", "1.mkv,train,anna", "2.mkv,test,ben"])


@pytest.mark.parametrize("is_old_format", [False, True])
@pytest.mark.parametrize("override", ["crop=pad", "size=32", "fps=10"])
def test_trained_file_is_rejected_under_other_settings(dataset, tmp_path, override, is_old_format):
    model = build_model(dataset)
    other = import_videos(tmp_path, ["0.mkv,test,"], override, output_name="other")
    if is_old_format:
        remove_provenance(dataset)
        other = remove_provenance(other)
        model.card.provenance = {}
    with pytest.raises(VpegError, match=r"'0\.mkv', come from the same files"):
        run_guard(model, other)


@pytest.mark.parametrize("is_old_format", [False, True])
def test_new_clip_of_a_trained_group_is_rejected(dataset, tmp_path, is_old_format):
    model = build_model(remove_provenance(dataset) if is_old_format else dataset)
    run_guard(model, import_videos(tmp_path, ["3.mkv,test,ben"], output_name="unseen"))
    with pytest.raises(VpegError, match=r"'3\.mkv', share a group \('anna'\)"):
        run_guard(model, import_videos(tmp_path, ["3.mkv,test,anna"], output_name="seen"))


def test_guard_compares_file_contents_and_not_names(dataset, tmp_path):
    model = build_model(dataset)
    (tmp_path / "0.mkv").rename(tmp_path / "renamed.mkv")
    (tmp_path / "3.mkv").rename(tmp_path / "0.mkv")
    run_guard(model, import_videos(tmp_path, ["0.mkv,test,"], output_name="unseen"))
    renamed = import_videos(tmp_path, ["renamed.mkv,test,"], "crop=pad", output_name="seen")
    with pytest.raises(VpegError, match="same files"):
        run_guard(model, renamed)


def test_dataset_with_another_frame_rate_is_rejected(dataset, tmp_path):
    model = build_model(import_videos(tmp_path, ["0.mkv,train,"], "fps=10", output_name="slow"))
    assert model.card.framing.fps == 10
    with pytest.raises(VpegError, match=r"has 25 fps.*fps=10"):
        model.validate_dataset(dataset)


def test_stored_bank_counts_as_seen_until_it_is_replaced(tmp_path):
    write_random_walks(tmp_path, range(13))

    def import_tracks(output_name, rows):
        clip_list = tmp_path / f"{output_name}.csv"
        clip_list.write_text("\n".join(["path,class,split,group", *rows]))
        return import_source("keypoints", clip_list, tmp_path / output_name)

    rows = [f"{index}.npy,{'ab'[index % 2]},train,g{index}" for index in range(8)]
    dataset = import_tracks("first", [*rows, "8.npy,b,test,"])
    overrides = ("classes.train=[a]", "classes.test=[b]", "steps=1", "validation.share=0")
    pipeline = build_pipeline(dataset, tmp_path / "workspace", *overrides)
    save_model(pipeline.train_model(), tmp_path / "model")
    model = read_model(tmp_path / "model")

    other = import_tracks("second", ["9.npy,b,test,g1", "10.npy,b,train,", "11.npy,b,train,"])
    with pytest.raises(VpegError, match="share a group"):
        run_guard(model, other)
    settings = EvaluateSettings(model="unused", data="unused")
    model = model.with_evaluation_bank(settings, other, other.select_records("train"))
    run_guard(model, other)
    with pytest.raises(VpegError, match="share a group"):
        run_guard(model, import_tracks("third", ["12.npy,b,test,g0"]))
