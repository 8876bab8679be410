"""Training steps replayed as CUDA graphs match eager steps."""

import pytest
import torch
from support.datasets import write_sliding_squares
from support.pipelines import SVG_OVERRIDES, build_pipeline
from support.tasks import PREDICTOR_NAMES, build_task_and_batch

from vpeg_dist.config.networks import FeatureSettings
from vpeg_dist.families.video.tasks.disentangling import DisentanglingTask
from vpeg_dist.training.cuda_graphs import CudaGraphRunner, prefetch_to_device
from vpeg_dist.training.task import Task
from vpeg_dist.training.trainer import MIN_COMPILE_STEP_COUNT, Schedule, Trainer

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def require_successful_capture(caplog):
    yield
    messages = [record.getMessage() for record in caplog.get_records("call")]
    assert not [message for message in messages if "CUDA graph capture failed" in message]


def create_trainer(task, device_name, step_count, slots=range(2)):
    schedule = Schedule(step_count=step_count, batch_size=2, seed=0, precision="fp32")
    return Trainer(task=task, schedule=schedule, slots=slots, device=torch.device(device_name))


def compute_predictor_losses(predictor_name, device_name, step_count, slots=range(2)):
    """Return every loss of the first 12 steps of a schedule of `step_count`, on rows `slots`."""
    task, global_batch = build_task_and_batch(predictor_name)
    trainer = create_trainer(task, device_name, step_count, slots=slots)
    batch = {name: tensor[slots] for name, tensor in global_batch.items()}
    batches = (batch | {"window": batch["window"] * (1 + step / 10)} for step in range(12))
    losses = []
    for device_batch in prefetch_to_device(trainer.device, batches):
        trainer.train_step(device_batch)
        losses += trainer.collect_losses().values()
    return losses


@pytest.mark.parametrize("step_count", [12, MIN_COMPILE_STEP_COUNT])
@pytest.mark.parametrize("predictor_name", PREDICTOR_NAMES)
def test_gpu_losses_match_cpu_losses(predictor_name, step_count):
    expected = compute_predictor_losses(predictor_name, "cpu", step_count)
    actual = compute_predictor_losses(predictor_name, "cuda", step_count)
    assert actual == pytest.approx(expected, rel=0.01, abs=1e-3)


def test_function_that_cannot_be_captured_runs_once_per_call(caplog):
    total = torch.zeros(1, device="cuda")
    runner = CudaGraphRunner(lambda step: total.add_(step).item(), total.device)
    for step in torch.arange(8, device="cuda"):
        runner(step=step)
    assert total == 28
    assert "slower" in caplog.text
    caplog.clear()


def assert_worker_losses_match(rank, rendezvous_path, expected):
    store = torch.distributed.FileStore(rendezvous_path, 2)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    losses = compute_predictor_losses("paper", "cuda", 12, slots=range(rank, rank + 1))
    assert losses == pytest.approx(expected, rel=0.01, abs=1e-3)


def test_two_gpu_workers_match_one_cpu_worker(tmp_path, monkeypatch):
    """The workers share one GPU through Gloo, because NCCL requires one GPU per rank."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    arguments = (str(tmp_path / "rendezvous"), compute_predictor_losses("paper", "cpu", 12))
    torch.multiprocessing.spawn(assert_worker_losses_match, arguments, nprocs=2)


def compute_reconstruction_losses(dataset, workspace, overrides):
    """Train the `videos` recipe, and return the reconstruction loss of each step of each stage."""
    records = []
    build_pipeline(
        dataset,
        workspace,
        "features.steps=12",
        *overrides,
        recipe="videos",
        on_metrics=lambda stage_name, record: records.append(record),
    ).train_model()
    return [record["loss/reconstruction"] for record in records]


@pytest.mark.parametrize(
    "overrides",
    [
        ("critic=energy", "features.adversarial=0.01"),
        ("predictor=keypoint_vae", "features.decoder=dcgan", *SVG_OVERRIDES),
        *((f"predictor={baseline}",) for baseline in ("svg_lp", "dfn", "cdna", "sv2p")),
    ],
)
def test_cuda_graphs_do_not_change_the_losses(tmp_path, monkeypatch, overrides):
    dataset = write_sliding_squares(tmp_path / "data")
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(Task, "supports_cuda_graphs", True)
    graph_losses = compute_reconstruction_losses(dataset, tmp_path / "graph", overrides)
    monkeypatch.setattr(Task, "supports_cuda_graphs", False)
    eager_losses = compute_reconstruction_losses(dataset, tmp_path / "eager", overrides)
    assert len(graph_losses) >= 12
    assert graph_losses == pytest.approx(eager_losses, rel=0.02)


def compute_disentangler_losses(decoder, device_name):
    """Return the mean losses of 8 steps of a schedule that is long enough to enable compilation."""
    torch.manual_seed(0)
    settings = FeatureSettings("learnt", points=2, decoder=decoder, width=4, lr=0.01, augment=True)
    task = DisentanglingTask([32, 32, 3], settings)
    frame_pairs = (255 * torch.rand(2, 2, 32, 32, 3)).byte()
    trainer = create_trainer(task, device_name, MIN_COMPILE_STEP_COUNT)
    for _ in range(8):
        trainer.train_step({"pair": frame_pairs.to(device_name)})
    return trainer.collect_losses()


@pytest.mark.parametrize("decoder", ["warp", "translator", "dcgan"])
def test_compiled_disentangler_matches_cpu_losses(decoder):
    expected = compute_disentangler_losses(decoder, "cpu")
    assert compute_disentangler_losses(decoder, "cuda") == pytest.approx(expected, rel=0.01)
