"""How strongly a sweep matches an MRI, and whether one side of it matches better elsewhere."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from bregma.registration.block_matching import match_blocks
from bregma.registration.mind_ssc import MindDescriptors

# These constants are heuristic.
_BLOCK_SIZE, _SEARCH_RADIUS = 3, 5  # In voxels.
_REGION_FRACTIONS = (0.2, 1 / 3)
_NEAR_MM, _FAR_MM = 2.5, 4.5


@dataclass(frozen=True)
class RegionalAgreement:
    """Sums of small blocks' descriptor correlations.

    `correlation` is their mean without a shift. `significance` is that mean times the square root
    of the block count, so its chance level doesn't depend on the overlap. `displaced_gain`, in the
    same unit, is the most that one side of the sweep would add by a shift of over 4.5 mm.
    """

    correlation: float = 0.0
    significance: float = 0.0
    displaced_gain: float = 0.0


def compute_regional_agreement(
    fixed: MindDescriptors, moving: MindDescriptors
) -> RegionalAgreement:
    """Compare descriptors on one grid, the moving scan's through the transform under test."""
    matches = match_blocks(
        fixed.apply_mask(moving.inside.data), moving, _BLOCK_SIZE, _SEARCH_RADIUS
    )
    block_count = len(matches.centres)
    if not block_count:
        return RegionalAgreement()
    scores = matches.scores.reshape(block_count, -1)
    shifts = np.indices(matches.scores.shape[1:]).reshape(3, -1) - _SEARCH_RADIUS
    distances = np.linalg.norm(shifts, axis=0) * matches.step
    normals = np.array([normal for normal in product((-1, 0, 1), repeat=3) if any(normal)])
    ranks = (normals @ matches.centres.T).argsort(kind="stable").argsort()
    regions = np.vstack([ranks < fraction * block_count for fraction in _REGION_FRACTIONS])
    totals = regions.astype(np.float32) @ scores
    near, far = totals[:, distances < _NEAR_MM], totals[:, distances > _FAR_MM]
    correlation = float(scores[:, distances.argmin()].mean())
    return RegionalAgreement(
        correlation,
        correlation * block_count**0.5,
        float((far.max(axis=1) - near.max(axis=1)).max() / block_count**0.5),
    )
