"""Importer for NGSIM vehicle trajectories (US Department of Transportation).

A clip is one vehicle's track [T, 8, 3], in meters. Row 0 is the vehicle's longitudinal position,
lateral position and lane center. Row 1 is its leader, and rows 2 to 7 are the nearest other
vehicles, each as longitudinal position, lateral position and id, or NaN if absent.

Only positions are imported. The files' speeds and accelerations are smoothed over time, so they
would leak future frames.

Clips describe a straight one-way road: traffic moves toward increasing `local_y`, in lanes of equal
width that are numbered from `local_x` = 0. Rows that contradict this are dropped and logged.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from vpeg_dist.config.importers import NgsimSettings
from vpeg_dist.data.clip import Clip
from vpeg_dist.data.file_listing import list_files
from vpeg_dist.data.importers.base import GeneratedImporter
from vpeg_dist.data.importers.ngsim_table import read_ngsim_table, validate_rows
from vpeg_dist.utils.errors import require

logger = logging.getLogger(__name__)

METERS_PER_FOOT = 0.3048
LANE_WIDTH_METERS = 3.6576
NEIGHBOR_COUNT = 7
TABLE_SUFFIXES = (".parquet", ".csv", ".tsv", ".txt")
FREEWAY_SITES = ("i-80", "us-101")
STREET_SITES = ("lankershim", "peachtree")
# On the streets, `local_y` increases northward, which is direction 2.
EAST_WEST_SOUTH_DIRECTIONS = (1, 3, 4)
POSITION_NOISE_METERS = 1.0
MAX_METERS_PER_FRAME = 10.0  # 360 km/h.
MIN_RECORDING_OFFSET_FRAMES = 50  # The published recordings of a site start 15 minutes apart.


@dataclass(kw_only=True)
class _VehicleTrack:
    """A run of consecutive frames of one vehicle."""

    start_time: float  # In frames of 100 ms.
    vehicle_id: int
    name: str
    source: str
    keypoints: np.ndarray  # float32 [T, 1 + NEIGHBOR_COUNT, 3]


class NgsimImporter(GeneratedImporter[NgsimSettings]):
    """Import the published tables, in feet, or car-following pairs, in meters.

    The quarter of the vehicles with the latest start times is the test split.
    """

    def generate_clips(self) -> Iterator[Clip]:
        root = self.source_path
        paths = list_files(root, TABLE_SUFFIXES) if root.is_dir() else [root]
        require(paths, f"source: {root} has no {', '.join(TABLE_SUFFIXES)} file.")
        tracks = _read_distinct_tracks(paths)
        require(
            tracks,
            f"source: {root} has no vehicle that drives toward increasing Local_Y (northbound, on "
            "a street) within the lane that its Lane_ID specifies.",
        )
        tracks.sort(key=lambda track: (track.start_time, track.name))
        sources = list(dict.fromkeys(track.source for track in tracks))
        test_sources = set(sources[len(sources) - len(sources) // 4 :])
        for track in tracks:
            yield Clip(
                name=track.name,
                label="cars",
                split="test" if track.source in test_sources else "train",
                source=track.source,
                keypoints=track.keypoints,
            )


def _read_distinct_tracks(paths: list[Path]) -> list[_VehicleTrack]:
    """Read the tables at `paths`. Of a track that several tables contain, keep the longest copy.

    The published archives contain each recording as both text and CSV.
    """
    copies: dict[tuple[float, ...], list[list[_VehicleTrack]]] = {}
    for path in paths:
        tracks_by_start: dict[tuple[float, ...], list[_VehicleTrack]] = {}
        for track in _read_tracks(path):
            start = (track.start_time, track.vehicle_id, *track.keypoints[0, 0, :2].round(1))
            tracks_by_start.setdefault(start, []).append(track)
        for start, tracks in tracks_by_start.items():
            copies.setdefault(start, []).append(tracks)
    if copy_count := sum(len(versions) - 1 for versions in copies.values()):
        logger.warning("Dropped %d track(s) that another table also contains.", copy_count)
    return [
        track
        for versions in copies.values()
        for track in max(versions, key=lambda tracks: len(tracks[0].keypoints))
    ]


def _read_tracks(path: Path) -> Iterator[_VehicleTrack]:
    """Yield the tracks in the table at `path`. A gap in a vehicle's frames starts a new track."""
    table = read_ngsim_table(path)
    has_pairs = "pair_id" in table
    if "location" not in table:
        table["location"] = path.stem
    table["site"] = table["location"].str.lower()
    is_street = table["site"].isin(STREET_SITES)
    if table["site"].isin(FREEWAY_SITES).any():
        _log_dropped_rows(path, is_street, "of street sites, in a table that also has freeways")
        table = table[~is_street].copy()
    if has_pairs:
        table["vehicle_key"] = table["pair_id"]
        table["timestamp"] = table["frame_id"]
    else:
        _identify_recordings(path, table)
        table[["local_x", "local_y"]] *= METERS_PER_FOOT
    table["lane_center"] = (table["lane_id"] - 0.5) * LANE_WIDTH_METERS
    table = _sort_distinct_rows(path, table)
    _validate_sampling(path, table)
    table = table[~_find_opposing_rows(path, table)]
    if table.empty:
        return
    # A vehicle outside the lanes has no track of its own, but is still a neighbor.
    is_in_lane = _find_rows_in_lane(path, table)
    keypoints = _build_keypoints(table, has_pairs)[is_in_lane.to_numpy()]
    table = table[is_in_lane]
    start_rows = np.flatnonzero(_find_track_starts(table))
    track_arrays = np.split(keypoints, start_rows)[1:]
    for row, track_array in zip(table.iloc[start_rows].itertuples(), track_arrays, strict=True):
        yield _VehicleTrack(
            start_time=row.timestamp,
            vehicle_id=int(row.vehicle_id),
            name=f"{row.vehicle_key}@{int(row.frame_id)}",
            source=row.vehicle_key,
            keypoints=track_array,
        )


def _identify_recordings(path: Path, table: pd.DataFrame) -> None:
    """Add the columns `timestamp`, `recording` and `vehicle_key` to `table`.

    Vehicle ids are unique only within a recording, which its site and start time identify.
    """
    table["timestamp"] = (table["global_time"] + 50) // 100
    table["recording_start"] = (table["timestamp"] - table["frame_id"]).astype(int)
    recordings = table.drop_duplicates(["site", "recording_start"]).sort_values("recording_start")
    offsets = recordings.groupby("site")["recording_start"].diff()
    validate_rows(
        path=path,
        column=recordings["global_time"].map("{:.15g}".format),
        is_valid=~(offsets < MIN_RECORDING_OFFSET_FRAMES),
        expectation="expected Global_Time to increase by 100 ms per Frame_ID. A spreadsheet rounds "
        "it to a value such as 1.11343E+12 unless the column is formatted as an integer",
    )
    location = table.groupby("site")["location"].transform("first")
    table["recording"] = location + "/" + table["recording_start"].astype(str)
    table["vehicle_key"] = table["recording"] + "/" + table["vehicle_id"].astype(int).astype(str)


def _sort_distinct_rows(path: Path, table: pd.DataFrame) -> pd.DataFrame:
    """Sort `table` by vehicle and frame, without repeated rows. Reject contradictory ones."""
    row_key = ["vehicle_key", "frame_id"]
    table = table.drop_duplicates([*row_key, "local_x", "local_y"])
    validate_rows(
        path=path,
        column=table["vehicle_id"].astype(int),
        is_valid=~table.duplicated(row_key),
        expectation="an earlier row gives this vehicle another position in the same frame",
    )
    return table.sort_values(row_key)


def _find_track_starts(table: pd.DataFrame) -> np.ndarray:
    """Return whether each row of the sorted `table` starts a run of a vehicle's frames."""
    return (table.groupby("vehicle_key", sort=False)["frame_id"].diff() != 1).to_numpy()


def _validate_sampling(path: Path, table: pd.DataFrame) -> None:
    """Reject a sorted `table` that is subsampled, or whose longitudinal scale is impossible."""
    steps = table["local_y"].diff()[~_find_track_starts(table)]
    require(
        2 * len(steps) >= len(table),
        f"{path}: only {len(steps):,} of {len(table):,} rows follow the same vehicle's previous "
        "Frame_ID; expected consecutive frames at 10 Hz.",
    )
    median_step = steps.abs().median()
    require(
        median_step <= MAX_METERS_PER_FRAME,
        f"{path}: Local_Y changes by a median of {median_step:,.1f} m per frame; expected at most "
        f"{MAX_METERS_PER_FRAME:g} m. Check its unit and decimal mark.",
    )


def _find_opposing_rows(path: Path, table: pd.DataFrame) -> pd.Series:
    """Return and log the rows of the sorted `table` that are oncoming or crossing traffic."""
    positions = table["local_y"].groupby(_find_track_starts(table).cumsum())
    displacement = positions.transform("last") - positions.transform("first")
    is_opposing = (displacement < -POSITION_NOISE_METERS) | (
        table["direction"].isin(EAST_WEST_SOUTH_DIRECTIONS) & ~table["site"].isin(FREEWAY_SITES)
    )
    _log_dropped_rows(
        path, is_opposing, "of vehicles that are not northbound, or whose Local_Y decreases"
    )
    return is_opposing


def _find_rows_in_lane(path: Path, table: pd.DataFrame) -> pd.Series:
    """Return the rows of `table` within a lane width of their lane's center, and log the others.

    Ramps, turning bays and junctions have lane ids that do not specify a lateral position.
    """
    is_in_lane = (
        ((table["local_x"] - table["lane_center"]).abs() <= LANE_WIDTH_METERS)
        & (table["local_x"] >= -POSITION_NOISE_METERS)
        & (table["lane_id"] >= 1)
    )
    is_street = table["direction"].notna().any() or table["site"].isin(STREET_SITES).any()
    require(
        is_street or is_in_lane.mean() >= 0.5,
        f"{path}: in {(~is_in_lane).sum():,} of {len(table):,} rows, Local_X is outside the lane "
        "that Lane_ID specifies; expected lanes of 12 ft, numbered from 1 at Local_X = 0, and "
        f"positions in {'meters' if 'pair_id' in table else 'feet'}.",
    )
    _log_dropped_rows(path, ~is_in_lane, "outside the numbered lanes, as on ramps and in junctions")
    return is_in_lane


def _log_dropped_rows(path: Path, is_dropped: pd.Series, description: str) -> None:
    if is_dropped.any():
        logger.warning(
            "%s: dropped %d of %d rows %s.", path, is_dropped.sum(), len(is_dropped), description
        )


def _build_keypoints(table: pd.DataFrame, has_pairs: bool) -> np.ndarray:
    """Return the vehicle and neighbors of each row of `table`: [rows, 1 + NEIGHBOR_COUNT, 3].

    With `has_pairs`, the only neighbor is the leader, which the row itself specifies.
    """
    keypoints = np.full((len(table), 1 + NEIGHBOR_COUNT, 3), np.nan, np.float32)
    lane_center = table["lane_center"]
    keypoints[:, 0] = np.column_stack([table["local_y"], table["local_x"], lane_center])
    if has_pairs:
        leader_columns = [table["preceding_local_y"], lane_center, table["preceding"]]
        keypoints[:, 1] = np.column_stack(leader_columns)
    else:
        vehicles = table[["local_y", "local_x", "vehicle_id", "preceding"]].to_numpy()
        for row_indices in table.groupby(["recording", "frame_id"]).indices.values():
            keypoints[row_indices, 1:] = _find_neighbors(vehicles[row_indices])
    return keypoints


def _find_neighbors(vehicles: np.ndarray) -> np.ndarray:
    """Return each vehicle's leader, then the nearest other vehicles: [N, NEIGHBOR_COUNT, 3].

    `vehicles` [N, 4] holds the longitudinal position, lateral position, id and leader id of each
    vehicle in one frame. The distance is L1, with the lateral offset weighted by 3.
    """
    leader_ids = vehicles[:, 3:]
    is_leader = (leader_ids == vehicles[:, 2]) & (leader_ids != 0)  # 0 means no leader.
    offsets = vehicles[:, None, :2] - vehicles[:, :2]
    distances = np.abs(offsets) @ [1, 3]
    distances[is_leader | np.eye(len(vehicles), dtype=bool)] = np.inf
    nearest_indices = np.argsort(distances, axis=1)[:, : NEIGHBOR_COUNT - 1]
    nearest_indices[np.isinf(np.take_along_axis(distances, nearest_indices, axis=1))] = -1
    neighbor_indices = np.full((len(vehicles), NEIGHBOR_COUNT), -1)
    neighbor_indices[:, 0] = np.where(is_leader.any(axis=1), is_leader.argmax(axis=1), -1)
    neighbor_indices[:, 1 : 1 + nearest_indices.shape[1]] = nearest_indices
    # Index -1 selects the appended row of NaN.
    return np.vstack([vehicles[:, :3], np.full(3, np.nan)])[neighbor_indices]
