"""One-to-one matching of the points of two clouds, in bounded memory."""

import torch
from torch import Tensor

MAX_ASSIGNMENT_POINT_COUNT = 4096  # An optimal assignment needs a square matrix of this size.


def match_points(first: Tensor, second: Tensor) -> Tensor:
    """Return the order [N] of `second` [N, 3] that puts each point near its partner in `first`.

    Up to `MAX_ASSIGNMENT_POINT_COUNT` points, the order minimizes the squared distances. Larger
    clouds are halved at their medians along the axis of most variance, and matched by halves.
    """
    from scipy.optimize import linear_sum_assignment

    if len(first) <= MAX_ASSIGNMENT_POINT_COUNT:
        _, columns = linear_sum_assignment(torch.cdist(first, second).square().cpu())
        return torch.tensor(columns, device=first.device)
    axis = (first.var(0) + second.var(0)).argmax()
    first_halves = first[:, axis].argsort(stable=True).chunk(2)
    second_halves = second[:, axis].argsort(stable=True).chunk(2)
    order = torch.empty(len(first), dtype=torch.long, device=first.device)
    for first_rows, second_rows in zip(first_halves, second_halves, strict=True):
        order[first_rows] = second_rows[match_points(first[first_rows], second[second_rows])]
    return order
