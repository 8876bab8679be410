"""Settings resolution, command-line errors and resource planning."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.processes import REPOSITORY_ROOT, run_command, run_vpeg

from vpeg_dist import VpegError
from vpeg_dist.cli import main
from vpeg_dist.cli.settings_reference import format_markdown_reference
from vpeg_dist.distributed.plan import NodeResources, plan_resources
from vpeg_dist.families.settings import parse_train_arguments

GIB = 1 << 30


def test_later_layers_override_earlier_layers(tmp_path):
    path = tmp_path / "my run.yaml"
    text = "recipe: penn_keypoints\r\ndata: here\r\nsteps: 7\r\noptimiser: {lr: 1e-4}\r\n"
    path.write_text(text, encoding="utf-8-sig")
    settings = parse_train_arguments([str(path), "steps=9", "predictor=paper", "horizon=8"])
    assert settings.steps == 9
    assert settings.optimiser.lr == 1e-4
    assert settings.resolved_protocol.name == "penn-5-8"
    assert settings.examples.mirror
    assert settings.examples.k == 5
    assert parse_train_arguments([str(path), "predictor=paper", "examples.k=3"]).examples.k == 3


@given(st.text("ab${}\\:#'. 0é", max_size=12))
def test_string_values_are_not_interpolated(text):
    assert parse_train_arguments([f"data=/{text}x"]).data == f"/{text}x"


def test_class_names_are_not_parsed_as_numbers_or_booleans():
    settings = parse_train_arguments(["classes.train=[007,no,1e3]"])
    assert settings.classes.train == ["007", "no", "1e3"]


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("train stpes=3", "Did you mean 'steps'?"),
        ("train k=3", "Did you mean 'examples.k'?"),
        ("train steps=many", "steps: cannot be 'many'"),
        ("train steps=0", "the minimum is 1"),
        ("train optimiser.lr=nan", "must be finite"),
        ("train predictor=anchor", "Did you mean 'anchored'?"),
        ("train task=ebiff", "Did you mean 'ebif'?"),
        ("train penn_keypoint", "Did you mean 'penn_keypoints'?"),
        ("train nowhere.yaml", "nowhere.yaml does not exist"),
        ("train penn_keypoints", "data=DIR"),
        ("train penn_keypoints data=/nowhere", "/nowhere does not exist"),
        ("train data=DATA", "has no frames"),
        ("train penn_keypoints data=DATA classes.train=[bwo]", "Choose from: bow, kick, wave"),
        ("train penn_keypoints data=DATA classes.bank=[]", "classes.bank is empty"),
        ("train penn_keypoints data=DATA horizon=99", "needs 104 frames, and the longest has 30"),
        ("train penn_keypoints data=DATA workers=9999", "9999 x (1 CPU"),
        ("evaluate data=DATA model=models:/nobody@champion", "Registered: nothing"),
        ("evaluate data=DATA model=/nowhere", "/nowhere is not a directory"),
        ("prepare penn_action source=/nowhere out=unused", "/nowhere does not exist"),
        ("holdout TUNE/baseball_pitch.yaml data=DATA", "Choose from: bow, kick, wave"),
        ("holdout TUNE/leave_one_out.yaml data=DATA heldout=[bow]", "Did you mean 'held_out'?"),
        ("search TUNE/k_n.yaml data=DATA space.examples.kk=[1]", "Did you mean 'examples.k'?"),
        ("search TUNE/k_n.yaml data=DATA space.examples.k=[0]", "the minimum is 1"),
        ("search TUNE/k_n.yaml data=DATA space.horizon=[4,8]", "could not be compared"),
        (
            "search TUNE/k_n.yaml data=DATA classes.train=[bow,kick] classes.test=[bow] "
            "validation.classes=[bow]",
            "bow is the search's target",
        ),
        ("trian", "Did you mean 'train'?"),
    ],
)
def test_invalid_arguments_print_one_error_line(
    command_line, expected_message, penn_dataset, capsys
):
    dataset_directory = str(penn_dataset.directory)
    tune_directory = str(REPOSITORY_ROOT / "tune")
    arguments = [
        argument.replace("DATA", dataset_directory).replace("TUNE", tune_directory)
        for argument in command_line.split()
    ]
    assert main(arguments) == 2
    [error_line] = capsys.readouterr().err.splitlines()
    assert expected_message in error_line


def test_settings_error_imports_no_torch_ray_or_mlflow():
    script = (
        "import sys; from vpeg_dist.cli import main; main(['train', 'x=1']); print(*sys.modules)"
    )
    module_names = set(run_command(sys.executable, "-c", script).stdout.split())
    assert "vpeg_dist.cli" in module_names
    assert not {"torch", "ray", "mlflow"} & module_names


def test_help_lists_defaults_and_registry_choices():
    help_text = run_vpeg("train", "--help").stdout
    assert "examples.k=40" in help_text
    assert "One of video, gpointnet, ebif, ebioc." in " ".join(help_text.split())


def test_settings_reference_matches_settings_classes():
    reference_path = REPOSITORY_ROOT / "docs" / "settings.md"
    assert reference_path.read_text("utf-8") == format_markdown_reference()


def test_worker_and_index_shard_share_a_single_gpu():
    nodes = [NodeResources("a", 4, 1, 16 * GIB)]
    plan = plan_resources(nodes, worker_count=None, batch_size=64, bank_bytes=1 << 20)
    assert plan.worker_count == 1
    assert plan.uses_gpu
    assert plan.shards == (("a", 0),)


def test_large_bank_is_sharded_across_nodes_or_rejected():
    nodes = [NodeResources(node_id, 4, 0, 8 * GIB) for node_id in "ab"]
    plan = plan_resources(nodes, worker_count=1, batch_size=8, bank_bytes=7 * GIB)
    assert [shard.node_id for shard in plan.shards] == ["a", "b", "a", "b"]
    with pytest.raises(VpegError, match=r"21\.5 GB \+ 10 shard"):
        plan_resources(nodes, worker_count=1, batch_size=8, bank_bytes=20 * GIB)


@given(
    cpu_counts=st.lists(st.integers(1, 20), min_size=1, max_size=4),
    worker_count=st.integers(1, 30),
    run_count=st.integers(1, 9),
)
def test_plan_never_exceeds_available_cpus(cpu_counts, worker_count, run_count):
    nodes = [
        NodeResources(str(node_index), cpu_count, 0, 16 * GIB)
        for node_index, cpu_count in enumerate(cpu_counts)
    ]
    request = {"worker_count": worker_count, "batch_size": 64, "bank_bytes": 0}
    if worker_count > sum(cpu_counts):
        with pytest.raises(VpegError, match="does not fit"):
            plan_resources(nodes, run_count=run_count, **request)
    else:
        plan = plan_resources(nodes, run_count=run_count, **request)
        worker_capacity = sum(cpu_count // plan.cpus_per_worker for cpu_count in cpu_counts)
        assert 1 <= plan.concurrent_runs * worker_count <= worker_capacity


def test_memory_is_reserved_only_for_concurrent_runs():
    request = {"worker_count": 1, "batch_size": 8, "bank_bytes": GIB, "run_count": 90}
    cpu_bound_plan = plan_resources([NodeResources("a", 2, 0, 8 * GIB)], **request)
    assert cpu_bound_plan.concurrent_runs == 2
    assert len(cpu_bound_plan.shards) == 1
    memory_bound_plan = plan_resources([NodeResources("a", 16, 0, 8 * GIB)], **request)
    assert memory_bound_plan.concurrent_runs == 4
