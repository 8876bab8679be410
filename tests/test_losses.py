"""Losses, example alignment and noise, against hand calculations or independent implementations."""

import math

import numpy as np
import pytest
import torch
from pytest import approx
from sklearn.linear_model import Ridge
from torch.distributions import Normal, kl_divergence

from vpeg_dist.families.video.predictors.base import PredictorInput
from vpeg_dist.families.video.predictors.guidance import align_examples, apply_ridge_adjustment
from vpeg_dist.nn import losses
from vpeg_dist.nn.noise import NoiseStream

# One query, two samples, two steps, one joint. Distances to the target: (5, 0) and (1, 2).
SAMPLES = torch.tensor([[[3.0, 4], [0, 0]], [[0, 1], [2, 0]]]).view(1, 2, 2, 1, 2)
TARGET = torch.zeros(1, 2, 1, 2)


@pytest.mark.parametrize(
    ("squared", "per_step", "expected"),
    [(False, False, 3 / 2), (True, False, 5 / 2), (False, True, 1 / 2), (True, True, 1 / 2)],
)
def test_best_of_n_loss_selects_the_lowest_error(squared, per_step, expected):
    step_errors = losses.compute_step_errors(SAMPLES, TARGET, squared)
    assert losses.compute_best_of_n_loss(step_errors, per_step).item() == approx(expected, abs=1e-4)


def test_missing_target_points_have_zero_error_and_zero_gradient():
    samples = SAMPLES.clone().requires_grad_()
    target = TARGET.clone()
    target[0, 0] = math.nan
    step_errors = losses.compute_step_errors(samples, target)
    step_errors.sum().backward()
    assert step_errors.sum(-1)[0].tolist() == approx([0, 2], abs=1e-4)
    assert not samples.grad[0, :, 0].any()
    assert samples.grad.isfinite().all()


def test_variance_matching_loss_matches_hand_calculation():
    # The samples' variances are (2.25, 2.25) and (1, 0). The examples' are all 1.
    examples = torch.tensor([1.0, -1]).view(1, 2, 1, 1, 1).expand(1, 2, 2, 1, 2)
    loss = losses.compute_variance_matching_loss(SAMPLES, examples)
    assert loss.item() == approx((2 * 1.25**2 + 1) / 2)


def test_hinge_losses_match_hand_calculation():
    real_scores = torch.tensor([0.25])
    fake_scores = torch.tensor([[-2.0, 0.5]])
    discriminator_loss = losses.compute_discriminator_hinge_loss(real_scores, fake_scores)
    assert discriminator_loss.item() == approx((0.75 + (0 + 1.5) / 2) / 2)
    assert losses.compute_generator_hinge_loss(fake_scores).item() == approx(0.75)


def test_gaussian_kl_matches_torch_distributions():
    generator = torch.Generator().manual_seed(0)
    mean, std, reference_mean, reference_std = torch.rand(4, 3, 5, generator=generator) + 0.1
    expected = kl_divergence(Normal(mean, std), Normal(reference_mean, reference_std)).sum(-1)
    actual = losses.compute_gaussian_kl(
        mean, std, reference_mean=reference_mean, reference_std=reference_std
    )
    torch.testing.assert_close(actual, expected)


def test_energy_score_matches_hand_calculation():
    step_errors = losses.compute_step_errors(SAMPLES, TARGET)
    pair_distance = (math.hypot(3, 3) + 2) / 2
    score = losses.compute_energy_score(SAMPLES, TARGET, step_errors)
    assert score.item() == approx(2 - pair_distance / 2, abs=1e-4)


def test_mixture_nll_matches_hand_calculation():
    step_errors = losses.compute_step_errors(SAMPLES, TARGET)
    logits = torch.tensor([[0.25, 0.75]]).log()
    expected = -math.log(0.25 * (2.5**2 + 1) ** -1.3 + 0.75 * (1.5**2 + 1) ** -1.3)
    assert losses.compute_mixture_nll(step_errors, logits, 1.0).item() == approx(expected, abs=1e-4)


def test_ridge_adjustment_matches_scikit_learn():
    rng = np.random.default_rng(0)
    differences = rng.normal(size=(9, 14))
    displacements = rng.normal(size=(9, 3))
    weights = rng.dirichlet([2] * 9)
    centered = differences - weights @ differences
    variance = np.average(centered**2, axis=0, weights=weights).mean()
    coefficients = Ridge(2 * variance).fit(differences, displacements, weights).coef_
    adjusted = apply_ridge_adjustment(
        differences=torch.tensor(differences).float(),
        displacements=torch.tensor(displacements).float(),
        weights=torch.tensor(weights).float(),
        penalty=2.0,
    )
    np.testing.assert_allclose(adjusted, displacements - differences @ coefficients.T, atol=1e-4)


def test_missing_example_joint_is_imputed_from_other_examples():
    positions = torch.tensor([[0, 1, math.nan, 9], [0, 2, 5, 6]])
    examples = positions.view(1, 2, 4, 1, 1).expand(1, 2, 4, 1, 2)
    inputs = PredictorInput(
        past=examples[:, 0, :1], label=torch.zeros(1), examples=examples, distances=torch.ones(1, 2)
    )
    x_displacements = align_examples(inputs).displacements[0, 0, :, ::2]
    # The imputed velocities lead to 4 and then 5. The joint reappears at 9, and 70% of that
    # residual of 4 propagates back one frame.
    assert x_displacements.flatten().tolist() == approx([1, 6.8, 9, 2, 5, 6])


def test_noise_is_standard_normal_and_keyed_by_seed_and_sample_index():
    draws = NoiseStream(7, torch.arange(2000)).draw_normal(20)
    assert draws.mean() == approx(0, abs=0.02)
    assert draws.std() == approx(1, abs=0.02)
    assert (torch.corrcoef(draws.T) - torch.eye(20)).abs().max() < 0.1
    assert torch.equal(NoiseStream(7, torch.tensor([1500])).draw_normal(20)[0], draws[1500])
    assert not torch.equal(NoiseStream(8, torch.arange(2000)).draw_normal(20), draws)
