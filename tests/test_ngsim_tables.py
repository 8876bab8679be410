"""NGSIM tables: their saved forms, and the rows that do not fit a one-way road."""

import numpy as np
import pandas as pd
import pytest

from vpeg_dist import VpegError
from vpeg_dist.config.importers import NgsimSettings
from vpeg_dist.data.importers.ngsim import NgsimImporter
from vpeg_dist.data.importers.ngsim_table import STREET_FILE_COLUMNS, TEXT_FILE_COLUMNS

FRAME_IDS = np.arange(11, 21)


def build_vehicle(vehicle_id, **overrides):
    """Return the rows, in feet, of a northbound vehicle that follows `vehicle_id` - 1."""
    columns = {
        "vehicle_id": vehicle_id,
        "frame_id": FRAME_IDS,
        "global_time": 1113433135300 + 100 * FRAME_IDS,
        "local_x": 18.125,
        "local_y": 1040 - 50 * vehicle_id + 3.25 * FRAME_IDS,
        "lane_id": 2,
        "preceding": vehicle_id - 1,
        "direction": 2,
    }
    return pd.DataFrame(dict.fromkeys(STREET_FILE_COLUMNS, 0) | columns | overrides)


def import_text(directory, text):
    path = directory / "road.csv"
    path.write_bytes(text.encode())
    return import_source(path)


def import_source(path):
    return list(NgsimImporter(NgsimSettings(source=str(path))).generate_clips())


def to_csv(table, **options):
    return table.to_csv(index=False, **options)


STREET = pd.concat([build_vehicle(1), build_vehicle(2)], ignore_index=True)
FREEWAY = STREET[TEXT_FILE_COLUMNS]
CSV_LINES = to_csv(STREET.iloc[:, :21]).splitlines(keepends=True)
SAVED_FORMS = {
    "semicolons": to_csv(FREEWAY, sep=";"),
    "tabs": to_csv(FREEWAY, sep="\t", lineterminator="\r\n"),
    "spaces": to_csv(FREEWAY, sep=" "),
    "decimal commas": to_csv(FREEWAY, decimal=","),
    "three decimals after a comma": to_csv(FREEWAY, decimal=",", float_format="%.3f"),
    "thousands commas": to_csv(FREEWAY.map("{:,}".format)),
    "thousands points": to_csv(FREEWAY.map("{:,}".format), sep=";").translate({44: 46, 46: 44}),
    "preceeding": to_csv(FREEWAY.rename(columns={"preceding": "Preceeding"})),
    "empty location": to_csv(FREEWAY.assign(Location="")),
    "title and repeated header": "\ufeffI-80,,\n\n" + to_csv(FREEWAY) + ",,\n" + to_csv(FREEWAY),
    "18 columns": to_csv(FREEWAY, sep=" ", header=False).replace(" ", " \t "),
    "24 columns": to_csv(STREET, sep=" ", header=False),
    "24 columns with commas": to_csv(STREET, header=False),
}
INVALID_FORMS = {
    "Global_Time to increase": to_csv(FREEWAY.assign(global_time="1.11343E+12")),
    "by 100 ms per Frame_ID": to_csv(FREEWAY.assign(global_time=FREEWAY.global_time / 1000)),
    "has no rows": CSV_LINES[0],
    "missing the column lane_id:": to_csv(FREEWAY.rename(columns={"lane_id": "lane"})),
    "18 or 24 numbers": to_csv(STREET.iloc[:, :20], header=False),
    "line 1: a row of data is above": "".join([CSV_LINES[1], CSV_LINES[0], *CSV_LINES[2:]]),
    "line 21: the row has 16 cells": to_csv(FREEWAY)[:-5],
    "line 2: local_y is '1025,75'": to_csv(FREEWAY).replace("1025.75", '"1025,75"'),
    "other rows have a decimal point": to_csv(FREEWAY).replace("18.125", '"18,125"', 1),
    "or a thousands separator": to_csv(FREEWAY.assign(local_x=18, local_y="1,025")),
    "expected an integer": to_csv(FREEWAY.assign(vehicle_id=1.5)),
    "line 12: vehicle_id is '1'.*another position": to_csv(FREEWAY.assign(vehicle_id=1)),
    "line 3: location is ''": to_csv(FREEWAY.assign(location=["i-80", ""] * 10)),
    "consecutive frames": to_csv(FREEWAY[::2]),
    "unit and decimal mark": to_csv(FREEWAY.assign(local_y=FREEWAY.local_y * 1000)),
    "positions in feet": to_csv(FREEWAY.assign(local_x=18.125 * 0.3048)),
    "no vehicle that drives": to_csv(STREET.assign(direction=4)),
    "within the lane": to_csv(STREET.assign(lane_id=11)),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_saved_forms_give_the_same_tracks(tmp_path, form):
    leader, follower = import_text(tmp_path, SAVED_FORMS[form])
    assert follower.name == "road/11134331353/2@11"
    expected = np.column_stack([940 + 3.25 * FRAME_IDS, [18.125] * 10, [18] * 10]) * 0.3048
    np.testing.assert_allclose(follower.keypoints[:, 0], expected, rtol=1e-6)
    np.testing.assert_array_equal(follower.keypoints[:, 1, :2], leader.keypoints[:, 0, :2])


@pytest.mark.parametrize("message_pattern", INVALID_FORMS)
def test_invalid_table_is_rejected_with_its_cause(tmp_path, message_pattern):
    with pytest.raises(VpegError, match=message_pattern):
        import_text(tmp_path, INVALID_FORMS[message_pattern])


@pytest.mark.parametrize("columns", [STREET_FILE_COLUMNS, TEXT_FILE_COLUMNS])
def test_oncoming_vehicles_are_neither_tracks_nor_neighbors(tmp_path, caplog, columns):
    oncoming = build_vehicle(3, direction=4, local_x=-18.5, local_y=1000 - 3.0 * FRAME_IDS)
    clips = import_text(tmp_path, to_csv(pd.concat([STREET, oncoming])[columns]))
    assert [clip.source[-1] for clip in clips] == ["1", "2"]
    assert not any((clip.keypoints[:, 1:, 2] == 3).any() for clip in clips)
    assert "dropped 10 of 30 rows" in caplog.text


def test_rows_outside_the_lanes_are_only_neighbors(tmp_path, caplog):
    merging = build_vehicle(3, lane_id=[7] * 4 + [2] * 6)
    clips = import_text(tmp_path, to_csv(pd.concat([STREET, merging])[TEXT_FILE_COLUMNS]))
    assert [len(clip.keypoints) for clip in clips] == [10, 10, 6]
    assert (clips[1].keypoints[:, 2, 2] == 3).all()
    assert "dropped 4 of 30 rows outside the numbered lanes" in caplog.text


def test_combined_table_keeps_only_the_freeways(tmp_path, caplog):
    sites = [
        FREEWAY.assign(location=["US-101", "us-101"] * 10),
        STREET.assign(location="peachtree"),
    ]
    clips = import_text(tmp_path, to_csv(pd.concat(sites)))
    assert [clip.source for clip in clips] == ["US-101/11134331353/1", "US-101/11134331353/2"]
    assert "dropped 20 of 40 rows of street sites" in caplog.text


def test_recordings_that_reuse_vehicle_ids_stay_separate(tmp_path):
    later = FREEWAY.assign(global_time=FREEWAY.global_time + 900_000)
    clips = import_text(tmp_path, to_csv(pd.concat([FREEWAY, later]).assign(location=101)))
    assert [len(clip.keypoints) for clip in clips] == [10] * 4
    assert clips[-1].source == "101/11134340353/2"


def test_recording_in_two_files_is_imported_once(tmp_path):
    FREEWAY[:-3].to_parquet(tmp_path / "a.parquet")
    (tmp_path / "b.txt").write_text(SAVED_FORMS["18 columns"])
    assert [len(clip.keypoints) for clip in import_source(tmp_path)] == [10, 10]
