"""The energy-based models, from source files to stored models, and the energy critic."""

import mlflow
import numpy as np
import pandas as pd
import pytest
import trimesh
from pypcd4 import PointCloud
from support.energy import (
    generate_traffic_table,
    prepare_chair_dataset,
    prepare_dataset,
    prepare_road_dataset,
    to_feet,
    train_energy_model,
)
from support.pipelines import build_pipeline

import vpeg_dist
from vpeg_dist import VpegError
from vpeg_dist.families.serialization import save_model
from vpeg_dist.tracking.pyfunc import save_mlflow_model


@pytest.fixture(scope="module")
def chair_dataset(workspace):
    return prepare_chair_dataset(workspace)


@pytest.fixture(scope="module")
def road_dataset(workspace):
    return prepare_road_dataset(workspace)


@pytest.fixture
def model_directory(tmp_path):
    return tmp_path / "model"


def train_and_evaluate(dataset, model_directory, *arguments):
    """Train a model, save it to `model_directory`, and return the result of `vpeg evaluate`."""
    model = train_energy_model(dataset, model_directory.parent, *arguments)
    save_mlflow_model(model, model_directory)
    return vpeg_dist.evaluate(f"model={model_directory}", f"data={dataset.directory}")


def test_every_shape_format_yields_surface_points(tmp_path):
    directory = tmp_path / "source" / "box" / "train"
    directory.mkdir(parents=True)
    for half_extent, name in enumerate(("a.off", "b.PLY", "c.obj"), 1):
        trimesh.creation.box([2 * half_extent] * 3).export(directory / name, name[-3:].lower())
    # Some ModelNet files lack the line break after the OFF header.
    off_text = trimesh.creation.box([8] * 3).export(file_type="off")
    (directory / "d.off").write_text(off_text.replace("OFF\n", "OFF"))
    points, _ = trimesh.sample.sample_surface(trimesh.creation.box([2] * 3), 300)
    pcd_path = directory / "e.pcd"
    PointCloud.from_xyz_points(np.vstack([5 * points, [[np.nan] * 3]])).save(pcd_path)
    trimesh.PointCloud(6 * points).export(directory / "f.ply")

    clips = list(prepare_dataset("shapes", tmp_path / "source"))
    assert len(clips) == 6
    for half_extent, clip in enumerate(clips, 1):
        assert (clip.label, clip.split, clip.keypoints.shape) == ("box", "train", (1, 1024, 3))
        np.testing.assert_allclose(np.abs(clip.keypoints).max(-1), half_extent, rtol=1e-5)

    pcd_path.write_bytes(pcd_path.read_bytes()[:-120])
    with pytest.raises(VpegError, match=r"e\.pcd cannot be read"):
        prepare_dataset("shapes", tmp_path / "source")


def test_pointnet_outperforms_baselines(chair_dataset, model_directory):
    overrides = [
        "steps=120",
        "batch=4",
        "gpointnet.points=64",
        "gpointnet.chain=6",
        "gpointnet.widths=[16,32]",
        "optimiser.lr=0.02",
    ]
    metrics = train_and_evaluate(chair_dataset, model_directory, "gpointnet", *overrides)["metrics"]
    assert metrics["test/mmd_cd"] < metrics["gaussian/mmd_cd"]
    assert metrics["test/reconstruction_cd"] < metrics["mean_shape/reconstruction_cd"]
    assert metrics["test/class_accuracy"] > 0.8
    assert metrics["test/part_accuracy"] > 0.8
    model = vpeg_dist.load(model_directory)
    np.testing.assert_allclose(
        model.generate(3, 50, seed=1)[:2], model.generate(2, 50, seed=1), atol=1e-3
    )
    with pytest.raises(VpegError, match=r"clouds: must be numbers of shape \[B, N, 3\]"):
        model.reconstruct(np.ones((5, 3)))


def test_implicit_model_reconstructs_and_exports_meshes(chair_dataset, model_directory, tmp_path):
    overrides = [
        "steps=200",
        "batch=4",
        "ebif.width=32",
        "ebif.depth=2",
        "ebif.latent=8",
        "ebif.grid=4",
        "optimiser.lr=0.03",
    ]
    metrics = train_and_evaluate(chair_dataset, model_directory, "ebif", *overrides)["metrics"]
    assert metrics["test/reconstruction_cd"] < metrics["mean_shape/reconstruction_cd"]
    model = vpeg_dist.load(model_directory)
    clouds = chair_dataset.read_clip(chair_dataset.records[0]).keypoints
    [cloud] = clouds
    model.export_mesh(cloud, tmp_path / "chair.ply", resolution=24)
    mesh = trimesh.load(tmp_path / "chair.ply")
    assert mesh.volume > 0
    np.testing.assert_allclose(mesh.bounds.mean(0), cloud.mean(0), atol=0.25 * np.ptp(cloud))
    response = mlflow.pyfunc.load_model(str(model_directory)).predict(clouds)
    np.testing.assert_array_equal(response["reconstructed"], model.reconstruct(clouds))


def test_ngsim_import_converts_to_meters_finds_leaders_and_splits_by_time(road_dataset):
    table = generate_traffic_table()
    clips = list(road_dataset)
    assert [clip.split for clip in clips] == ["train"] * 12 + ["test"] * 4
    track = clips[4].keypoints
    ego_positions = table[table.vehicle_id == 5].local_y.to_numpy()
    leader_positions = table[table.vehicle_id == 3].local_y.to_numpy()
    np.testing.assert_allclose(track[:, 0, 0], ego_positions, atol=1e-3)
    np.testing.assert_allclose(track[:-4, 1, 0], leader_positions[4:], atol=1e-3)
    assert np.isnan(clips[0].keypoints[:, 1]).all()  # The first vehicle has no leader.
    assert track[50, 2, 2] in (4, 6)  # The nearest neighbor is in the adjacent lane.


def test_ngsim_csv_import_matches_text_import(road_dataset, tmp_path):
    # The CSV has duplicate and shuffled rows, title-case headers, thousands separators and a BOM.
    table = to_feet(generate_traffic_table())
    table = pd.concat([table, table[:5]]).rename(columns=str.title).assign(Location="road")
    table["Local_Y"] = table["Local_Y"].map("{:,.6f}".format)
    csv_path = tmp_path / "road.csv"
    table.sample(frac=1, random_state=0).to_csv(csv_path, index=False, encoding="utf-8-sig")
    for text_clip, csv_clip in zip(road_dataset, prepare_dataset("ngsim", csv_path), strict=True):
        np.testing.assert_allclose(text_clip.keypoints, csv_clip.keypoints, atol=1e-3)


@pytest.mark.parametrize(
    ("cost", "solver"),
    [("linear", "ilqr"), ("mlp", "langevin"), ("cnn", "descent"), ("lstm", "langevin")],
)
def test_driving_model_outperforms_constant_velocity(road_dataset, model_directory, cost, solver):
    overrides = [
        f"ebioc.cost={cost}",
        f"ebioc.solver={solver}",
        f"ebioc.chain={1 if solver == 'ilqr' else 4}",
        "steps=30",
        "batch=32",
        "optimiser.lr=0.08",
        "validation.times=1",
    ]
    result = train_and_evaluate(road_dataset, model_directory, "ebioc", *overrides)
    assert result["rmse_4s"] < 0.8 * result["metrics"]["constant_velocity/rmse_4s"]
    model = vpeg_dist.load(model_directory)
    tracks = next(iter(road_dataset)).keypoints[None, :30]
    response = mlflow.pyfunc.load_model(str(model_directory)).predict(tracks)
    np.testing.assert_array_equal(response["paths"], model.predict(tracks[:, -10:]))


@pytest.mark.parametrize("recipe", ["paper_gpointnet", "paper_ebif", "paper_ebioc"])
def test_paper_size_recipe_trains_one_step(chair_dataset, road_dataset, tmp_path, recipe):
    dataset = road_dataset if recipe == "paper_ebioc" else chair_dataset
    overrides = ["steps=1", "batch=1", "validation.share=0"]
    model = train_energy_model(dataset, tmp_path, recipe, *overrides)
    assert all(parameter.isfinite().all() for parameter in model.network.parameters())


def test_dataset_of_another_family_is_rejected(chair_dataset, penn_dataset, tmp_path):
    with pytest.raises(VpegError, match="vpeg prepare shapes"):
        train_energy_model(penn_dataset, tmp_path, "ebif")
    with pytest.raises(VpegError, match="gpointnet or ebif"):
        train_energy_model(chair_dataset, tmp_path, "penn_keypoints")


@pytest.mark.parametrize("segment_length", [16, 8])
def test_energy_critic_ranks_an_accurate_sample_first(
    penn_dataset, model_directory, tmp_path, segment_length
):
    overrides = ["critic=energy", "steps=60", "samples.n=6", f"examples.every={segment_length}"]
    save_model(build_pipeline(penn_dataset, tmp_path, *overrides).train_model(), model_directory)
    result = vpeg_dist.evaluate(
        f"model={model_directory}", f"data={penn_dataset.directory}", "samples.n=6"
    )
    metrics = result["metrics"]
    assert metrics["test/error_first"] < 0.9 * metrics["unranked/error_mean"]
    assert metrics["medoid/error_best"] <= metrics["medoid/error_first"]
    assert metrics["medoid/error_first"] < metrics["medoid/error_mean"]
