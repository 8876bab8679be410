"""Loss functions. Each loss returns one value per query: [B].

`samples` is [B, N, H, J, D]. `target` is [B, H, J, D], with NaN for missing points, which are
excluded from every loss. A query with no visible target point has zero error.
"""

import torch
from torch import Tensor
from torch.nn import functional

from vpeg_dist.nn.masks import get_visibility_mask


def _compute_norm(vectors: Tensor) -> Tensor:
    """Return the Euclidean norm over the last axis of `vectors`, with a finite gradient at 0."""
    # Reducing an axis this short is several times slower than adding its slices.
    squared_norm = sum(component.square() for component in vectors.unbind(-1))
    return (squared_norm + torch.tensor(1e-10)).sqrt()


def _compute_point_weights(target: Tensor) -> Tensor:
    """Return weights [B, 1, H, J] that average over each query's visible points of `target`."""
    mask = get_visibility_mask(target)[:, None, ..., 0]
    return mask / mask.sum((2, 3), keepdim=True).clamp_min(1)


def compute_step_errors(samples: Tensor, target: Tensor, squared: bool = False) -> Tensor:
    """Return each step's contribution [B, N, H] to the mean distance from `samples` to `target`.

    Distances are squared if `squared` is true.
    """
    distances = _compute_norm(samples - target.nan_to_num()[:, None])
    point_errors = distances.square() if squared else distances
    return (point_errors * _compute_point_weights(target)).sum(-1)


def compute_best_of_n_loss(step_errors: Tensor, per_step: bool = False) -> Tensor:
    """Return Eq. 10, the error of the best sample, from `step_errors` [B, N, H].

    If `per_step` is true, the best sample is selected separately at each step.
    """
    return step_errors.amin(1).sum(-1) if per_step else step_errors.sum(-1).amin(1)


def compute_variance(values: Tensor) -> Tensor:
    """Return the population variance of `values` over axis 1."""
    # Tensor.var is ten times slower over a short outer axis.
    return (values - values.mean(1, keepdim=True)).square().mean(1)


def compute_variance_matching_loss(samples: Tensor, examples: Tensor) -> Tensor:
    """Return Eq. 11, the squared difference between the variances of `samples` and `examples`.

    `examples` is [B, K, H, J, D]. The result is averaged over steps and joints.
    """
    return (compute_variance(samples) - compute_variance(examples)).square().sum(-1).mean((1, 2))


def compute_discriminator_hinge_loss(real_scores: Tensor, fake_scores: Tensor) -> Tensor:
    """Return Eq. 12 as a hinge loss, from `real_scores` [B] and `fake_scores` [B, N]."""
    return (functional.relu(1 - real_scores) + functional.relu(1 + fake_scores).mean(1)) / 2


def compute_generator_hinge_loss(fake_scores: Tensor) -> Tensor:
    """Return Eq. 13 as the generator's term of the hinge loss, from `fake_scores` [B, N]."""
    return -fake_scores.mean(1)


def compute_gaussian_kl(
    mean: Tensor, std: Tensor, reference_mean: Tensor, reference_std: Tensor
) -> Tensor:
    """Return Eq. 6, KL(N(mean, std^2) || N(reference_mean, reference_std^2)).

    The Gaussians are diagonal, with parameters [..., Z]. The result includes the squares and the
    constant that the printed equation omits.
    """
    ratio = (std.square() + (mean - reference_mean).square()) / (2 * reference_std.square())
    return ((reference_std / std).log() + ratio - 0.5).sum(-1)


def compute_energy_score(
    samples: Tensor, target: Tensor, step_errors: Tensor, stride: Tensor | int = 1
) -> Tensor:
    """Return the mean error minus half the distance between samples `stride` indices apart.

    `step_errors` is `compute_step_errors(samples, target)`. Averaged over strides from 1 to N - 1
    the result is the energy score, at 1 / N of its cost.
    """
    sample_count = samples.shape[1]
    paired_indices = (torch.arange(sample_count, device=samples.device) - stride) % sample_count
    point_distances = _compute_norm(samples - samples.index_select(1, paired_indices))
    pair_distances = (point_distances * _compute_point_weights(target)).sum((2, 3))
    return (step_errors.sum(-1) - pair_distances / 2).mean(1)


def compute_mixture_nll(step_errors: Tensor, logits: Tensor, scale: Tensor | float) -> Tensor:
    """Return the negative log-likelihood of a heavy-tailed mixture with one component per sample.

    Args:
        step_errors: [B, N, H], from `compute_step_errors`.
        logits: [B, N], the unnormalized log-weights of the components.
        scale: The width of each component.
    """
    log_densities = -1.3 * (step_errors.sum(-1).square() + scale**2).log()
    return -(logits.log_softmax(1) + log_densities).logsumexp(1)
