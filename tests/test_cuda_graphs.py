"""A CUDA graph replays one step's kernels, so every step must dispatch the same operators.

These tests check that property on the CPU.
"""

from functools import partialmethod

import pytest
import torch
from support.datasets import write_sliding_squares
from support.energy import prepare_chair_dataset, prepare_road_dataset, train_energy_model
from support.pipelines import SVG_OVERRIDES, build_pipeline
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from vpeg_dist.training.trainer import Trainer

SYNCHRONIZING_OPERATORS = {
    "_local_scalar_dense",
    "nonzero",
    "masked_select",
    "_linalg_check_errors",
    "equal",
}


class OperatorRecorder(TorchDispatchMode):
    """Record each operator call, with the shapes of its tensors and its other arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        assert name not in SYNCHRONIZING_OPERATORS
        assert not (name == "lift_fresh" and args[0].dim()), "host-to-device copy"
        if operator.namespace == "aten":
            arguments = tree_map_only(torch.Tensor, torch.Tensor.size, (args, kwargs))
            self.calls.append((name, arguments))
        return operator(*args, **kwargs or {})


@pytest.fixture
def verified_tasks(monkeypatch):
    """The names of the task classes whose steps after the first had identical operator calls."""
    reference_calls = {}
    task_names = set()

    def run_and_compare_phase(trainer, phase, /, **batch):
        if not trainer.step:
            return phase(trainer, **batch)
        with OperatorRecorder() as recorder:
            phase(trainer, **batch)
        expected_calls = reference_calls.setdefault((trainer, phase), recorder.calls)
        if expected_calls is not recorder.calls:
            assert repr(recorder.calls) == repr(expected_calls)
            task_names.add(type(trainer.task).__name__)

    for name in ("_compute_gradients", "_step_optimizers"):
        wrapped_phase = partialmethod(run_and_compare_phase, getattr(Trainer, name))
        monkeypatch.setattr(Trainer, name, wrapped_phase)
    return task_names


@pytest.mark.parametrize(
    ("overrides", "task_count"),
    [
        (("critic=energy", "features.adversarial=0.01"), 2),
        (("predictor=paper", "features.decoder=warp", "network.variational=true"), 2),
        (("predictor=keypoint_vae", "features.decoder=dcgan", *SVG_OVERRIDES), 2),
        *(((f"predictor={baseline}",), 1) for baseline in ("svg_lp", "dfn", "sv2p")),
    ],
)
def test_video_task_dispatches_the_same_operators_on_every_step(
    tmp_path, verified_tasks, overrides, task_count
):
    dataset = write_sliding_squares(tmp_path / "data")
    short_schedule = ("steps=4", "features.steps=3", "horizon=2", "validation.share=0")
    build_pipeline(dataset, tmp_path, *short_schedule, *overrides, recipe="videos").train_model()
    assert len(verified_tasks) == task_count


@pytest.mark.parametrize(
    ("recipe", "prepare_dataset"),
    [
        ("gpointnet", prepare_chair_dataset),
        ("ebif", prepare_chair_dataset),
        ("ebioc", prepare_road_dataset),
    ],
)
def test_energy_task_dispatches_the_same_operators_on_every_step(
    tmp_path, verified_tasks, recipe, prepare_dataset
):
    dataset = prepare_dataset(tmp_path / "source")
    train_energy_model(dataset, tmp_path, recipe, "steps=3", "batch=2", "validation.share=0")
    assert len(verified_tasks) == 1
