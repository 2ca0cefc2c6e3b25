"""Batched limited-memory BFGS (L-BFGS) with a trust radius, for many independent problems.

References:
    Nocedal, Updating quasi-Newton matrices with limited storage, Math. Comp., 1980.
"""

from collections import deque
from collections.abc import Callable

import numpy as np

from bregma.compute import Array, limit_blas_threads

Objective = Callable[[Array, Array], tuple[Array, Array]]
"""Maps (k, n) parameters and their k problem indices to (k,) costs and (k, n) gradients."""

_HISTORY_SIZE = 8  # Heuristic.


@limit_blas_threads()
def minimise_lbfgs(
    objective: Objective, start: Array, *, step: float, tolerance: float, max_evaluations: int
) -> Array:
    """Minimise `objective` from each row of the (problems, n) array `start`, scaled to mm.

    The trust radius, in the maximum norm, starts at `step` and never exceeds twice that. A problem
    has converged when its next update is below `tolerance`.
    """
    best = start.copy()
    cost, gradient = objective(best, np.arange(len(best)))
    radius = np.full(len(best), step, best.dtype)
    scale = step / np.maximum(np.abs(gradient).max(axis=1), 1e-20)
    history: deque[tuple[Array, Array, Array]] = deque(maxlen=_HISTORY_SIZE)
    for _ in range(max_evaluations):
        update = -_apply_inverse_hessian(gradient, scale, history)
        length = np.abs(update).max(axis=1)
        update *= (radius / np.maximum(length, radius))[:, None]
        length = np.minimum(length, radius)
        active = np.flatnonzero(length >= tolerance)
        if not len(active):
            break
        trial_cost, trial_gradient = cost.copy(), gradient.copy()
        trial_cost[active], trial_gradient[active] = objective(
            best[active] + update[active], active
        )

        # A rejected trial still measures curvature, so there is no separate line search.
        gradient_change = trial_gradient - gradient
        curvature = _compute_row_dot_products(update, gradient_change)
        is_convex = curvature > 1e-20
        history.append((update, gradient_change, is_convex / np.where(is_convex, curvature, 1)))
        scale[is_convex] = (
            curvature[is_convex]
            / _compute_row_dot_products(gradient_change, gradient_change)[is_convex]
        )

        is_accepted = trial_cost < cost
        scale[is_accepted & ~is_convex] *= 2
        best[is_accepted] += update[is_accepted]
        cost[is_accepted], gradient[is_accepted] = (
            trial_cost[is_accepted],
            trial_gradient[is_accepted],
        )
        radius[active] = np.where(is_accepted, np.minimum(2 * radius, 2 * step), length / 2)[active]
    return best


def _compute_row_dot_products(first: Array, second: Array) -> Array:
    return np.asarray(np.einsum("kn,kn->k", first, second))


def _apply_inverse_hessian(
    gradient: Array, scale: Array, history: deque[tuple[Array, Array, Array]]
) -> Array:
    """Multiply `gradient` by the approximate inverse Hessian, using the two-loop recursion."""
    direction, alphas = gradient.copy(), []
    for update, gradient_change, rho in reversed(history):
        alphas.append(rho * _compute_row_dot_products(update, direction))
        direction -= alphas[-1][:, None] * gradient_change
    direction *= scale[:, None]
    for update, gradient_change, rho in history:
        direction += (alphas.pop() - rho * _compute_row_dot_products(gradient_change, direction))[
            :, None
        ] * update
    return direction
