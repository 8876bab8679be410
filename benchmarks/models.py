"""Training steps at the paper's sizes. `python -m benchmarks.models` needs only torch and NumPy."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.plain import PlainDisentangler, PlainPredictor
from benchmarks.timing import BenchmarkRow, Workload, measure_seconds, print_table
from vpeg_dist.config.networks import FeatureSettings, NetworkSettings
from vpeg_dist.config.training import AugmentSettings, LossSettings, OptimizerSettings
from vpeg_dist.families.video.networks.disentangler import Disentangler
from vpeg_dist.families.video.networks.svg import Autoencoder
from vpeg_dist.families.video.predictors.base import PredictorDimensions
from vpeg_dist.families.video.predictors.paper import PaperPredictor
from vpeg_dist.families.video.tasks.disentangling import DisentanglingTask
from vpeg_dist.families.video.tasks.prediction import PredictionConfig, PredictionTask
from vpeg_dist.training.task import Batch, Task
from vpeg_dist.training.trainer import Schedule, Trainer, has_bfloat16
from vpeg_dist.utils.process import configure_process

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TRAINING_DTYPE = torch.bfloat16 if has_bfloat16(DEVICE) else torch.float32
# A training loop does not synchronize the GPU after every step, so neither does a measurement.
CALLS_PER_SYNCHRONIZATION = 10 if DEVICE.type == "cuda" else 1


class PredictorCase(NamedTuple):
    """The sizes of one of the paper's recipes."""

    name: str
    batch_size: int
    dimensions: PredictorDimensions
    network: NetworkSettings

    @property
    def window_length(self) -> int:
        return self.dimensions.context_length + self.dimensions.segment_length


BAIR_CASE = PredictorCase(
    name="BAIR",
    batch_size=16,
    dimensions=PredictorDimensions(
        context_length=5,
        segment_length=10,
        joint_count=64,
        coordinate_count=2,
        example_count=5,
        sample_count=5,
        class_count=1,
    ),
    network=NetworkSettings(width=256, depth=2, noise=16),
)
PENN_CASE = PredictorCase(
    name="Penn",
    batch_size=8,
    dimensions=PredictorDimensions(
        context_length=1,
        segment_length=32,
        joint_count=40,
        coordinate_count=2,
        example_count=5,
        sample_count=5,
        class_count=9,
    ),
    network=NetworkSettings(width=1024, depth=2, noise=64, noise_once=True),
)


def run_and_synchronize(workload: Workload) -> None:
    for _ in range(CALLS_PER_SYNCHRONIZATION):
        workload()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def measure_device_seconds(*workloads: Workload, repeat_count: int = 5) -> list[float]:
    """Return the median duration of one call of each of `workloads`, including its GPU time."""
    synchronized = [partial(run_and_synchronize, workload) for workload in workloads]
    durations = measure_seconds(*synchronized, repeat_count=repeat_count)
    return [seconds / CALLS_PER_SYNCHRONIZATION for seconds in durations]


def count_flops(workload: Workload) -> int:
    with FlopCounterMode(display=False) as counter, torch.compiler.set_stance("force_eager"):
        workload()
    return counter.get_total_flops()


def build_peak_workloads(dtype: torch.dtype) -> dict[str, Workload]:
    """Return a matrix product and a convolution in `dtype`, large enough to saturate the device."""
    scale = 1 if DEVICE.type == "cpu" else 4
    matrix = torch.randn(2048 * scale, 2048 * scale, dtype=dtype, device=DEVICE)
    feature_maps, kernels = (
        torch.randn(shape, dtype=dtype, device=DEVICE).contiguous(memory_format=torch.channels_last)
        for shape in ((16 * scale**2, 256, 32, 32), (256, 256, 3, 3))
    )
    return {
        "matmul": partial(torch.matmul, matrix, matrix),
        "convolution": partial(functional.conv2d, feature_maps, kernels, padding=1),
    }


def print_peak_rates(dtype: torch.dtype) -> None:
    rates = []
    for name, workload in build_peak_workloads(dtype).items():
        flop_count = count_flops(workload)
        [seconds] = measure_device_seconds(workload)
        rates.append(f"{name} {flop_count / seconds / 1e9:,.0f}")
    print(f"| peak GFLOP/s in {dtype} | | | | | {', '.join(rates)} |")


def build_train_step(task: Task, batch: Batch) -> Workload:
    """Return a function that trains `task` on `batch` for one step."""
    batch_size = len(next(iter(batch.values())))
    schedule = Schedule(step_count=100_000, batch_size=batch_size, seed=0)
    trainer = Trainer(task, schedule, slots=range(batch_size), device=DEVICE)
    return partial(trainer.train_step, batch)


def compare_steps(
    *, name: str, peak_name: str, train_step: Workload, reference_step: Workload
) -> BenchmarkRow:
    """Time `train_step` and `reference_step`, and note the former's fraction of a peak rate."""
    flop_count = count_flops(train_step)  # First, since a CUDA graph replay cannot be counted.
    peak_workload = build_peak_workloads(TRAINING_DTYPE)[peak_name]
    repeat_count = 3 if peak_name == "convolution" else 5
    seconds, reference_seconds, peak_seconds = measure_device_seconds(
        train_step, reference_step, peak_workload, repeat_count=repeat_count
    )
    utilization = (flop_count / seconds) / (count_flops(peak_workload) / peak_seconds)
    return BenchmarkRow(
        name=name,
        seconds=seconds,
        reference_name="plain loop",
        reference_seconds=reference_seconds,
        note=f"{utilization:.0%} of the {peak_name} peak",
    )


def benchmark_disentangler(
    architecture: str, channel_count: int
) -> tuple[BenchmarkRow, Disentangler]:
    """Time a training step of `architecture`, and return its row and the network."""
    frame_shape = [64, 64, channel_count]
    pair = torch.randint(256, (16, 2, *frame_shape), dtype=torch.uint8, device=DEVICE)
    settings = FeatureSettings(kind="learnt", points=64, decoder=architecture, width=64, lr=0.002)
    task = DisentanglingTask(frame_shape, settings)
    autoencoder = Autoencoder(
        architecture=architecture, frame_shape=frame_shape, width=64, feature_size=128
    )
    row = compare_steps(
        name=f"disentangler step, {architecture}",
        peak_name="convolution",
        train_step=build_train_step(task, {"pair": pair}),
        reference_step=partial(PlainDisentangler(autoencoder, DEVICE).train_step, pair),
    )
    return row, task.disentangler


def benchmark_predictor(case: PredictorCase) -> BenchmarkRow:
    config = PredictionConfig(
        predictor_class=PaperPredictor,
        dimensions=case.dimensions,
        network=case.network,
        loss=LossSettings(variance=1e-4, discriminator=1, generator=0.01, energy=0),
        optimizer=OptimizerSettings(kind="adam", lr=1e-4),
        augment=AugmentSettings(),
        mirror_partners=[],
    )
    example_count = case.dimensions.example_count
    shape = (case.batch_size, 1 + example_count, case.window_length, case.dimensions.joint_count, 2)
    tracks = 0.02 * torch.randn(shape, device=DEVICE).cumsum(2)
    batch = {
        "window": tracks[:, 0],
        "examples": tracks[:, 1:],
        "distances": tracks.new_ones(case.batch_size, example_count),
        "label": tracks.new_ones(case.batch_size).long(),
    }
    reference = PlainPredictor(config, DEVICE)
    return compare_steps(
        name=f"predictor step, {case.name}",
        peak_name="matmul",
        train_step=build_train_step(PredictionTask(config), batch),
        reference_step=partial(reference.train_step, batch["window"], batch["examples"]),
    )


def benchmark_feature_cache(
    case: PredictorCase, disentangler: Disentangler, step_seconds: float
) -> BenchmarkRow:
    """Compare `step_seconds` with a step that also encodes its queries and examples.

    `disentangler` is timed on one clip, and the result is scaled to the batch of `case`.
    """
    with torch.no_grad(), torch.autocast(DEVICE.type, TRAINING_DTYPE, enabled=has_bfloat16(DEVICE)):
        images = torch.rand(case.window_length, 3, 64, 64, device=DEVICE)
        [clip_seconds] = measure_device_seconds(partial(disentangler.locate_keypoints, images))
    clips_per_query = 1 + case.dimensions.example_count
    return BenchmarkRow(
        name=f"predictor step on cached features, {case.name}",
        seconds=step_seconds,
        reference_name=f"encoding {clips_per_query} clips per query at each step",
        reference_seconds=step_seconds + clip_seconds * case.batch_size * clips_per_query,
    )


def run_suite(_directory: Path | None = None) -> Iterator[BenchmarkRow]:
    torch.manual_seed(0)
    for dtype in dict.fromkeys((torch.float32, TRAINING_DTYPE)):
        print_peak_rates(dtype)
    dcgan_row, _ = benchmark_disentangler("dcgan", channel_count=1)
    yield dcgan_row
    vgg_row, vgg_disentangler = benchmark_disentangler("vgg", channel_count=3)
    yield vgg_row
    bair_row = benchmark_predictor(BAIR_CASE)
    yield bair_row
    yield benchmark_feature_cache(BAIR_CASE, vgg_disentangler, bair_row.seconds)
    yield benchmark_predictor(PENN_CASE)


if __name__ == "__main__":
    configure_process()
    print_table(run_suite())
