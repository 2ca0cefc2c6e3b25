"""The volume of the planned tumour that lies outside the resection cavity."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from bregma.geometry import Transform, Volume, sample_volume
from bregma.geometry.morphology import dilate_mask, erode_mask
from bregma.ultrasound.cavity_segmentation import CavitySegmentation

_MAX_SAMPLE_COUNT = 30_000
# Heuristic: how far the true wall may lie outside the segmented one, behind blood or a haemostat,
# and how far inside it.
_OUTER_MARGIN_MM, _INNER_MARGIN_MM = 1.5, 0.5


@dataclass(frozen=True)
class ResidualTumour:
    """Volumes of the pre-operative tumour outline, in mL.

    Attributes:
        planned_ml: The whole outline.
        residual_ml: The part outside the cavity.
        lower_ml: The least that the stated registration error and the wall's uncertainty allow, if
            tumour outside the sweep and in doubtful regions has been removed too.
        upper_ml: The most that they allow.
        unseen_ml: The part outside the sweep, which `residual_ml` includes.
    """

    planned_ml: float
    residual_ml: float
    lower_ml: float
    upper_ml: float
    unseen_ml: float


def measure_residual_tumour(
    tumour: Volume,
    to_ultrasound: Transform,
    change: CavitySegmentation,
    sweep_mask: Volume,
    error_bound_mm: float,
) -> ResidualTumour:
    """Compare the mask `tumour`, in the MRI's space, with the cavity of a sweep.

    The range covers shifts of the outline by `error_bound_mm` in 26 directions.
    """
    indices = np.argwhere(tumour.data)
    if len(indices) > _MAX_SAMPLE_COUNT:
        indices = np.random.default_rng(0).choice(indices, _MAX_SAMPLE_COUNT, replace=False)
    points, planned_ml = to_ultrasound(tumour.grid.to_world(indices)), tumour.compute_mask_ml()
    directions = np.array(list(product((0, -1, 1), repeat=3)))
    lengths = np.maximum(np.linalg.norm(directions, axis=1, keepdims=True), 1)
    shifted = points + (error_bound_mm * directions / lengths)[:, None]

    def measure_inside(mask: Volume) -> list[float]:
        """Return the outline's volume in `mask` under each shift, of which the first is zero."""
        return list(planned_ml * sample_volume(mask, shifted, "nearest").mean(axis=1))

    widest = dilate_mask(change.extent, _OUTER_MARGIN_MM).data | change.uncertain.data
    return ResidualTumour(
        planned_ml,
        planned_ml - measure_inside(change.cavity)[0],
        min(measure_inside(sweep_mask.with_data(sweep_mask.data & ~widest))),
        planned_ml - min(measure_inside(erode_mask(change.cavity, _INNER_MARGIN_MM))),
        planned_ml - measure_inside(sweep_mask)[0],
    )
