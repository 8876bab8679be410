"""Small datasets for the shape and driving families, and in-process training on them."""

import numpy as np
import pandas as pd
from pypcd4 import PointCloud

import vpeg_dist
from vpeg_dist.data.dataset import Dataset
from vpeg_dist.data.importers.ngsim import METERS_PER_FOOT
from vpeg_dist.data.importers.ngsim_table import TEXT_FILE_COLUMNS
from vpeg_dist.families.pipeline import create_pipeline
from vpeg_dist.families.settings import parse_train_arguments
from vpeg_dist.families.shapes.clouds import generate_toy_chairs
from vpeg_dist.training.executor import LocalExecutor


def prepare_dataset(kind, source, *arguments):
    """Import `source` with `vpeg prepare KIND` into a sibling directory, and open the result."""
    vpeg_dist.prepare(kind, f"source={source}", f"out={source}.data", *arguments)
    return Dataset(f"{source}.data")


def train_energy_model(dataset, workspace, *arguments):
    """Train on `dataset` in this process. `arguments` are a recipe and its overrides."""
    settings = parse_train_arguments([*arguments, f"data={dataset.directory}"])
    return create_pipeline(settings, dataset, LocalExecutor(), workspace).train_model()


def prepare_chair_dataset(directory):
    """Prepare 24 training and 8 test chairs, in two mirrored classes and at differing scales."""
    chairs, _ = generate_toy_chairs(32, 512, seed=1)
    for index, cloud in enumerate(chairs.numpy()):
        label = "leaning" if index % 2 else "upright"
        y_sign = -1 if index % 2 else 1
        split = "test" if index < 8 else "train"
        path = directory / "chairs" / label / split / f"{index}.pcd"
        path.parent.mkdir(parents=True, exist_ok=True)
        PointCloud.from_xyz_points((cloud * [1, y_sign, 1] + 3) * (1 + index)).save(path)
    return prepare_dataset("shapes", directory / "chairs", "points=512")


def generate_traffic_table(vehicle_count=16, frame_count=140):
    """Return an NGSIM table, in metres, of two lanes whose vehicles track their leaders' speeds."""
    rng = np.random.default_rng(0)
    total_frame_count = frame_count + 2 * vehicle_count
    leader_speeds_by_lane = {}
    vehicle_tables = []
    for vehicle_id in range(1, vehicle_count + 1):
        lane_id = 1 + vehicle_id % 2
        speeds = 10 + 2 * np.sin(np.arange(total_frame_count) / 15 + rng.uniform(0, 6))
        if lane_id in leader_speeds_by_lane:
            leader_speeds = leader_speeds_by_lane[lane_id]
            for frame in range(total_frame_count - 1):
                speeds[frame + 1] = speeds[frame] + 0.08 * (leader_speeds[frame] - speeds[frame])
        leader_speeds_by_lane[lane_id] = speeds
        frame_ids = np.arange(2 * vehicle_id, 2 * vehicle_id + frame_count)
        columns = {
            "vehicle_id": vehicle_id,
            "frame_id": frame_ids,
            "global_time": 1113433136100 + 100 * frame_ids,
            "local_y": 500 - 12 * vehicle_id + speeds.cumsum()[frame_ids] / 10,
            "local_x": 3.66 * lane_id - 1.8,
            "lane_id": lane_id,
            "preceding": max(0, vehicle_id - 2),
        }
        vehicle_tables.append(pd.DataFrame(columns))
    return pd.concat(vehicle_tables).reindex(columns=TEXT_FILE_COLUMNS, fill_value=0)


def to_feet(table):
    """Return a copy of the NGSIM `table` with its positions converted from metres."""
    return table.assign(
        local_x=table.local_x / METERS_PER_FOOT, local_y=table.local_y / METERS_PER_FOOT
    )


def prepare_road_dataset(directory):
    """Prepare the generated traffic table from a file in NGSIM's headerless text format."""
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / "road.txt"
    to_feet(generate_traffic_table()).to_csv(path, sep=" ", header=False, index=False)
    return prepare_dataset("ngsim", path)
