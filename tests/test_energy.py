"""The numerical routines of the energy-based models, checked against independent references."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import solve_discrete_are

from vpeg_dist.config.energy import ControlSettings, PointNetSettings
from vpeg_dist.config.training import OptimizerSettings
from vpeg_dist.families.driving.costs import FEATURE_SCALES
from vpeg_dist.families.driving.dynamics import CONTROL_UNITS, simulate_trajectory
from vpeg_dist.families.driving.gauss_newton import recover_controls
from vpeg_dist.families.driving.ilqr import IlqrSolver
from vpeg_dist.families.driving.network import DrivingEnergy
from vpeg_dist.families.driving.tasks import DrivingTask
from vpeg_dist.families.driving.toy_scenes import build_toy_scenes
from vpeg_dist.families.driving.traffic import estimate_traffic_state
from vpeg_dist.families.shapes.clouds import generate_toy_chairs
from vpeg_dist.families.shapes.importance import build_grid, estimate_log_partition, sample_proposal
from vpeg_dist.families.shapes.metrics import (
    compute_chamfer_distance,
    compute_emd,
    compute_jsd,
    compute_mmd_and_coverage,
)
from vpeg_dist.families.shapes.tasks import PointNetTask
from vpeg_dist.families.video.predictors.base import (
    PredictorDimensions,
    PredictorInput,
    PredictorOutput,
)
from vpeg_dist.families.video.predictors.energy_critic import MotionEnergy
from vpeg_dist.nn.noise import NoiseStream
from vpeg_dist.nn.sampling import run_langevin
from vpeg_dist.training.trainer import Schedule, Trainer


def create_noise(row_count, seed=0):
    return NoiseStream(seed, torch.arange(row_count))


def test_langevin_sampling_recovers_gaussian_moments():
    mean = torch.tensor([1.0, -2.0])
    covariance = torch.tensor([[1.0, 0.5], [0.5, 0.7]])
    log_density = torch.distributions.MultivariateNormal(mean, covariance).log_prob
    samples = run_langevin(
        log_density, torch.zeros(4000, 2), step_count=400, step_size=0.25, noise=create_noise(4000)
    )
    torch.testing.assert_close(samples.mean(0), mean, atol=0.06, rtol=0)
    torch.testing.assert_close(samples.T.cov(), covariance, atol=0.07, rtol=0)
    [mode] = run_langevin(log_density, torch.zeros(1, 2), step_count=400, step_size=0.4)
    torch.testing.assert_close(mode, mean, atol=1e-3, rtol=0)


def test_differentiable_langevin_chain_passes_gradcheck():
    def run_chain(start):
        return run_langevin(
            lambda x: -(x.prod(1) ** 2) - x.cosh().sum(1),
            start,
            step_count=5,
            step_size=0.3,
            differentiable=True,
        )

    start = torch.tensor([[0.3, -0.8]]).double().requires_grad_()
    assert torch.autograd.gradcheck(run_chain, start)


def compute_shell_log_density(points):
    """Return the log density of a thin spherical shell whose density increases with x."""
    return points[..., 0] - ((points.norm(dim=-1) - 0.6) / 0.08) ** 2


@pytest.mark.parametrize("refinement_count", [0, 2])
def test_partition_function_estimate_matches_quadrature(refinement_count):
    expected = compute_shell_log_density(build_grid(128, torch.device("cpu"))).exp().mean() * 8
    samples = sample_proposal(
        compute_shell_log_density,
        resolution=8,
        refinement_count=refinement_count,
        sample_count=2000,
        noise=create_noise(40),
    )
    log_weights = compute_shell_log_density(samples.points) - samples.log_proposal
    estimates = estimate_log_partition(log_weights).exp()
    assert estimates.mean().item() == pytest.approx(expected.item(), rel=0.02)


def test_ilqr_matches_riccati_solution():
    # The dynamics are x' = a x + b u, and the stage cost is x^T q x + u^T r u.
    rng = np.random.default_rng(0)
    a = np.eye(3) + 0.2 * rng.normal(size=(3, 3))
    b = rng.normal(size=(3, 2))
    initial_state = rng.normal(size=3)
    q = np.diag([1.0, 2, 3])
    r = np.diag([0.5, 1.5])
    value_matrix = solve_discrete_are(a, b, q, r)
    gain = np.linalg.solve(r + b.T @ value_matrix @ b, b.T @ value_matrix @ a)
    state = initial_state
    expected_controls = []
    for _ in range(10):
        expected_controls.append(-gain @ state)
        state = a @ state + b @ expected_controls[-1]
    a, b, q, r = map(torch.tensor, (a, b, q, r))
    solver = IlqrSolver(
        transition=lambda x, u: x @ a.T + u @ b.T,
        stage_cost=lambda x, u: (x @ q * x).sum(-1) + (u @ r * u).sum(-1),
        initial_state=torch.tensor(initial_state)[None],
    )
    controls = solver.optimize_controls(torch.zeros(1, 80, 2).double(), iteration_count=2)
    np.testing.assert_allclose(controls[0, :10], expected_controls, atol=1e-6)


def test_pointnet_energy_is_permutation_invariant_after_training():
    settings = PointNetSettings(points=32, widths=[16, 16], head=[16], chain=4)
    task = PointNetTask(settings, OptimizerSettings(lr=0.03))
    schedule = Schedule(step_count=20, batch_size=4, seed=0, precision="fp32")
    trainer = Trainer(task, schedule, slots=range(4), device=torch.device("cpu"))
    clouds, _ = generate_toy_chairs(4, 64, seed=0)
    for _ in range(20):
        trainer.train_step({"clip": clouds[:, None]})
    assert task.network.layers[1].scale.std() > 1e-3
    scores = task.network(clouds)
    torch.testing.assert_close(task.network(clouds[:, torch.randperm(64)]), scores)
    assert scores.std() > 1e-4


def test_chamfer_distance_and_emd_match_brute_force():
    first, second = np.random.default_rng(0).normal(size=(2, 5, 3))
    distances = np.linalg.norm(first[:, None] - second, axis=-1)
    expected_chamfer = (distances.min(0) ** 2 + distances.min(1) ** 2).mean()
    assert compute_chamfer_distance(first, second) == pytest.approx(expected_chamfer)
    permutations = itertools.permutations(range(5))
    expected_emd = min(distances[range(5), permutation].mean() for permutation in permutations)
    assert compute_emd(first, second) == pytest.approx(expected_emd)


def test_mmd_and_coverage_match_hand_computed_values():
    # Both generated shapes are nearest to the first of three references.
    assert compute_mmd_and_coverage(np.array([[1.0, 2, 9], [3, 4, 6]])) == (3, 1 / 3)


def test_jsd_is_zero_for_equal_sets_and_one_for_disjoint_sets():
    clouds = np.full((1, 4, 3), 0.5)
    assert compute_jsd(clouds, clouds) == pytest.approx(0)
    assert compute_jsd(clouds, -clouds) == pytest.approx(1)


def integrate_bicycle_model(initial_state, controls):
    """Return the states of the kinematic bicycle, from an explicit loop of Euler steps."""
    x, y, speed, heading, acceleration, steering = initial_state
    states = []
    for control in controls.repeat(5, axis=0):
        acceleration, steering = np.array([acceleration, steering]) + control * CONTROL_UNITS / 5
        slip_angle = np.arctan(np.tan(steering) * 1.5 / 3)
        x = x + 0.1 * speed * np.cos(heading + slip_angle)
        y = y + 0.1 * speed * np.sin(heading + slip_angle)
        heading = heading + 0.1 * speed / 1.5 * np.sin(slip_angle)
        speed = speed + 0.1 * acceleration
        states.append([x, y, speed, heading, acceleration, steering])
    return states


@given(st.integers(0, 10_000))
def test_simulation_matches_euler_loop_and_recovered_controls_reproduce_it(seed):
    rng = np.random.default_rng(seed)
    initial_state = rng.normal([0, 5, 10, 0, 0, 0], [1, 1, 2, 0.02, 0.3, 0])
    controls = rng.normal(0, [0.3, 0.1], (8, 2))
    expected_states = integrate_bicycle_model(initial_state, controls)
    state = torch.tensor(initial_state).float()[None, None]
    states = simulate_trajectory(state, torch.tensor(controls).float()[None, None])
    np.testing.assert_allclose(states[0, 0], expected_states, atol=1e-4)
    recovered_states = simulate_trajectory(state, recover_controls(state, states[..., :2]))
    torch.testing.assert_close(recovered_states[..., :2], states[..., :2], atol=0.1, rtol=0)


def generate_car_following_traffic(scene_count):
    """Return scenes of one vehicle behind a leader, with random speeds, gaps and lane offsets."""
    rng = np.random.default_rng(0)
    times = np.arange(-9, 1) / 10
    parameters = rng.normal([10, 10, 22, 0], [2, 2, 4, 0.5], (scene_count, 4))
    speed, leader_speed, gap, lane_offset = parameters.T[..., None]
    tracks = np.zeros((scene_count, 1, 10, 2, 3), np.float32)
    tracks[:, 0, :, 0, 0] = speed * times
    tracks[:, 0, :, 0, 1] = lane_offset
    tracks[:, 0, :, 1, 0] = gap + leader_speed * times
    return estimate_traffic_state(torch.from_numpy(tracks))


def test_cost_weights_are_recovered_from_demonstrations():
    settings = ControlSettings("linear", initialiser=False)
    traffic = generate_car_following_traffic(192)
    expected_weights = {"jerk": 6, "steering_change": 0.4, "lane_offset": 5, "closing_speed": 8}
    feature_indices = [list(FEATURE_SCALES).index(name) for name in expected_weights]
    expert = DrivingEnergy(settings)
    expert.cost.log_weights.data[feature_indices] = torch.tensor([*expected_weights.values()]).log()
    expert_controls = expert.refine_controls(
        traffic,
        expert.initialize_controls(traffic, None),
        step_count=16,
        noise=create_noise(192, seed=999),
    )
    task = DrivingTask(settings, OptimizerSettings("adam", 0.15, weight_decay=0))
    [optimizer] = task.build_optimizers()
    for step in range(70):
        optimizer.zero_grad()
        losses = task.compute_losses(traffic, expert_controls, create_noise(192, seed=step))
        losses["likelihood"].mean().backward()
        optimizer.param_groups[0]["lr"] = 0.15 * min(1, 2 - step / 35)
        optimizer.step()
    learned_weights = task.network.cost.feature_weights[feature_indices].detach()
    np.testing.assert_allclose(learned_weights, [*expected_weights.values()], rtol=0.3)


def compute_min_separation(states):
    """Return the least distance between the two vehicles of `states` [2, 40, 6]."""
    return (states[0, :, :2] - states[1, :, :2]).norm(dim=1).min()


@pytest.mark.parametrize("scene_name", ["braking", "lane keeping", "collision avoidance"])
def test_descent_and_ilqr_agree_on_a_safe_plan(scene_name):
    traffic = estimate_traffic_state(torch.tensor(build_toy_scenes()[scene_name])[None])
    [plan] = DrivingEnergy(ControlSettings("linear", "descent")).plan_trajectory(traffic)
    [ilqr_plan] = DrivingEnergy(ControlSettings("linear", "ilqr")).plan_trajectory(traffic)
    torch.testing.assert_close(plan[..., :2], ilqr_plan[..., :2], atol=0.5, rtol=0)
    [uncontrolled] = simulate_trajectory(traffic.ego_state, torch.zeros(8, 2))
    if scene_name == "braking":
        final_leader_position = 24 + 4 * 4
        assert plan[0, -1, 0] < final_leader_position - 5 < uncontrolled[0, -1, 0]
    elif scene_name == "lane keeping":
        max_lane_offset = (plan[0, :, 1] - traffic.lane_center).abs().max()
        assert max_lane_offset < 1.5 < uncontrolled[0, -1, 1] - traffic.lane_center
    else:
        assert compute_min_separation(plan) > 5
        assert compute_min_separation(uncontrolled) < 1


def test_energy_critic_loss_increases_a_scale_too_small_for_its_chains():
    torch.manual_seed(0)
    dimensions = PredictorDimensions(
        context_length=3,
        segment_length=4,
        joint_count=5,
        coordinate_count=2,
        example_count=6,
        sample_count=6,
        class_count=1,
    )
    critic = MotionEnergy(dimensions, 8)
    inputs = PredictorInput(torch.randn(7, 3, 5, 2), torch.zeros(7))
    output = PredictorOutput(0.1 * torch.randn(7, 6, 4, 5, 2), torch.zeros(7, 6))
    truth = output.displacements.mean(1) + 0.01 * torch.randn(7, 4, 5, 2)
    torch.nn.init.constant_(critic.log_scale_head.bias, -5)
    losses = critic.compute_losses(inputs=inputs, output=output, truth=truth, noise=create_noise(7))
    losses["discriminator"].sum().backward()
    assert (critic.log_scale_head.bias.grad < 0).all()
