"""The splits, classes and groups that the paths of users' clips specify."""

import pytest
from PIL import Image
from support.datasets import write_video
from support.media import generate_ramp_frames
from support.sources import import_source, write_random_walks

from vpeg_dist import VpegError
from vpeg_dist.config.importers import KeypointSettings, UserDataSettings
from vpeg_dist.data.importers.layout import find_items
from vpeg_dist.data.importing import import_dataset

HMDB51_TAGS = "u_cm_np1_fr_med"


def list_items(root, names, **settings):
    """Create the empty files `names` under `root`, and return the items by name."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    items = find_items(root, (".mp4",), (".png", ".tif"), settings=UserDataSettings(**settings))
    return {item.name: item for item in items}


@pytest.mark.parametrize("template", ["{}/wave", "wave/{}", "wave/anna/day1/{}"])
@pytest.mark.parametrize(
    ("train_name", "test_name"),
    [
        ("train", "test"),
        ("train_set", "test_set"),
        ("train2017", "val2017"),
        ("Training", "Testing"),
        ("train-1", "test-1"),
        ("TrainData", "eval"),
        ("01 train", "dev"),
    ],
)
def test_split_directories_count_at_any_depth(tmp_path, template, train_name, test_name):
    names = [f"{template.format(name)}/a.mp4" for name in (train_name, test_name)]
    items = list_items(tmp_path, names)
    assert [(items[name].label, items[name].split) for name in names] == [
        ("wave", "train"),
        ("wave", "test"),
    ]


@pytest.mark.parametrize("prefix", ["", "train/"])
def test_class_names_with_split_words_are_classes(tmp_path, prefix):
    labels = ["weight_training", "train_arriving", "testing_microphone", "train tracks", "contest"]
    items = list_items(tmp_path, [f"{prefix}{label}/anna/a.mp4" for label in labels])
    expected_split = prefix.rstrip("/") or None
    assert {(item.label, item.split) for item in items.values()} == {
        (label, expected_split) for label in labels
    }


@pytest.mark.parametrize(
    ("directories", "message_pattern"),
    [
        (["train/wave/test"], "'train' and 'test'"),
        (["ucf_train/wave", "ucf_test/jump"], "ucf_test may be a split"),
        (["train_day/wave", "test_night/wave"], "test_night may be a split"),
        (["train/wave", "test_unseen/jump"], "test_unseen may be a split"),
        (["train/wave", "unseen/wave"], "unseen may be a split"),
        (["wave/train", "wave/tset"], "tset may be a split"),
        (["wave/anna", "wave/dev"], "dev may be a split"),
        (["car", "train"], "train may be a class or a split"),
    ],
)
def test_ambiguous_split_directory_is_rejected(tmp_path, directories, message_pattern):
    with pytest.raises(VpegError, match=message_pattern):
        list_items(tmp_path, [f"{directory}/a.mp4" for directory in directories])


def test_source_named_test_is_the_test_split_only_beside_a_training_split(tmp_path):
    def find_split(**settings):
        return list_items(tmp_path / "test", ["wave/a.mp4"], **settings)["wave/a.mp4"].split

    assert find_split() is None
    (tmp_path / "train").mkdir()
    assert find_split() == "test"
    assert find_split(test_share=0) is None


def test_frame_directories_can_be_named_after_splits(tmp_path):
    names = [f"wave/{name}/{index}.png" for name in ("train_1", "test_1") for index in range(2)]
    items = list_items(tmp_path, names)
    assert [items[f"wave/{name}_1"].split for name in ("train", "test")] == ["train", "test"]


def test_cuts_of_one_video_share_a_source(tmp_path):
    expected_sources = {
        "Squat/v_Squat_g01_c01.mp4": "v_Squat_g01",
        "Squat/v_Squat_g01_c02.mp4": "v_Squat_g01",
        "Squat/v_Squat_g02_c01.mp4": "v_Squat_g02",
        f"clap/My_Film_clap_{HMDB51_TAGS}_0.mp4": "My_Film",
        "shoot_ball/My_Film_shoot_ball_f_nm_np2_le_goo_11.mp4": "My_Film",
        "clap/take_1.mp4": "clap/take_1.mp4",
    }
    items = list_items(tmp_path, expected_sources)
    assert {name: item.source for name, item in items.items()} == expected_sources
    assert all(
        item.source == name for name, item in list_items(tmp_path, [], infer_groups=False).items()
    )


def test_given_splits_may_separate_a_video_only_between_classes(tmp_path):
    names = [f"train/clap/Film_clap_{HMDB51_TAGS}_0.mp4", f"test/run/Film_run_{HMDB51_TAGS}_1.mp4"]
    assert {item.source for item in list_items(tmp_path, names).values()} == {
        "Film_clap",
        "Film_run",
    }
    with pytest.raises(VpegError, match=r"cuts of the video 'Film_clap'.*infer_groups=false"):
        list_items(tmp_path, [f"test/clap/Film_clap_{HMDB51_TAGS}_2.mp4"])


@pytest.mark.parametrize("override", ["group_level=2", "group_pattern=/(p[0-9]+)/"])
def test_group_setting_keeps_each_person_in_one_split(tmp_path, override):
    for index in range(6):
        directory = tmp_path / "source" / ("wave", "jump")[index % 2] / f"p{index // 2}"
        write_random_walks(directory, [2 * index, 2 * index + 1])
    dataset = import_source("keypoints", tmp_path / "source", tmp_path / "out", override)
    assert all(record.source == record.name.split("/")[1] for record in dataset.records)
    assert len({(record.source, record.split) for record in dataset.records}) == 3


def test_group_setting_applies_to_videos(tmp_path):
    write_video(tmp_path / "source/wave/anna/a.mkv", generate_ramp_frames())
    dataset = import_source("videos", tmp_path / "source", tmp_path / "out", "group_level=2")
    assert dataset.records[0].source == "anna"


@pytest.mark.parametrize(
    ("override", "message_pattern"),
    [
        ("group_level=2", r"2 exceeds the 1 directory level\(s\) of 'wave/0.npy'"),
        ("group_pattern=person", "does not match 'wave/0.npy'"),
        ("group_pattern=(", "not a regular expression"),
    ],
)
def test_group_setting_that_gives_no_group_is_rejected(tmp_path, override, message_pattern):
    write_random_walks(tmp_path / "source/wave", [0])
    with pytest.raises(VpegError, match=message_pattern):
        import_source("keypoints", tmp_path / "source", tmp_path / "out", override)


def test_clip_list_uses_split_names_and_default_groups(tmp_path):
    list_items(tmp_path, ["v_A_g01_c01.mp4", "v_A_g02_c01.mp4"])
    rows = ["path,class,split,group", "v_A_g01_c01.mp4,A,test_set,", "v_A_g02_c01.mp4,A,dev,anna"]
    (tmp_path / "list.csv").write_text("\n".join(rows))
    items = find_items(tmp_path / "list.csv", (".mp4",))
    assert [(item.split, item.source) for item in items] == [("test", "v_A_g01"), ("train", "anna")]


def test_frames_beside_a_clip_are_rejected_but_thumbnails_are_not(tmp_path):
    names = [f"wave/{index}.{suffix}" for index in range(4) for suffix in ("mp4", "png")]
    assert len(list_items(tmp_path, [*names, "wave/cover.png", "wave/poster1.png"])) == 4
    with pytest.raises(VpegError, match=r"take contains both 5 numbered images.*preview\.mp4"):
        list_items(tmp_path, ["take/preview.mp4", *(f"take/{index}.png" for index in range(5))])


def test_single_multi_page_image_is_not_skipped(tmp_path):
    (tmp_path / "source/wave").mkdir(parents=True)
    pages = [Image.new("L", (16, 16), value) for value in range(3)]
    pages[0].save(tmp_path / "source/wave/a.tif", save_all=True, append_images=pages[1:])
    with pytest.raises(VpegError, match=r"a\.tif is a multi-page"):
        import_source("videos", tmp_path / "source", tmp_path / "out")


def test_home_directory_is_expanded_in_source(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_random_walks(tmp_path / "source/wave", [0, 1])
    assert len(import_source("keypoints", "~/source", tmp_path / "first").records) == 2
    dataset = import_dataset("keypoints", KeypointSettings(source="~/source"), tmp_path / "second")
    assert len(dataset.records) == 2
