"""Detection of brain tissue that a scan shows outside its brain mask."""

import numpy as np

from bregma.geometry import Affine, Grid, Volume, resample, resample_labels
from bregma.geometry.filters import gaussian_filter_voxels
from bregma.geometry.morphology import dilate_mask, erode_mask, extract_largest_component
from bregma.preprocessing.atlas import Region
from bregma.preprocessing.location import get_lobes
from bregma.preprocessing.template import load_mni_template

_SPACING_MM = 2.0
# Parenchyma relative to the local mean inside the mask. Bone and fluid are darker in a FLAIR.
_TISSUE_RANGE = (0.65, 1.6)
_OPENING_RADIUS_MM = 3.0
_MASK_TOLERANCE_MM = 2.0
# A wider margin would admit orbital fat and the muscles under the skull base.
_TEMPLATE_TOLERANCE_MM = 2.5
# These and the limits above are heuristic.
_LOCAL_MEAN_SIGMA_VOXELS = 10
_MIN_TEMPLATE_INTENSITY = 0.2


def find_unmasked_brain(scan: Volume, mask: Volume, from_template: Affine) -> Volume:
    """Find the tissue outside `mask` that is continuous with the brain inside it.

    `scan` has air at zero. The result has 2 mm voxels, and is a lower bound: it omits a rim
    around the mask and any sheet under about 6 mm thick.
    """
    template = load_mni_template()
    grid = template.grid.with_spacing(_SPACING_MM).pad_by_margin(3 * _TEMPLATE_TOLERANCE_MM)
    grid = Grid(grid.shape, from_template.matrix @ grid.affine)
    to_template = from_template.inverse()
    values = resample(scan, onto=grid, antialias=False).data
    inside = resample_labels(mask, onto=grid)
    weights = inside.data & (values > 0)
    level = gaussian_filter_voxels(values * weights, _LOCAL_MEAN_SIGMA_VOXELS) / (
        gaussian_filter_voxels(weights, _LOCAL_MEAN_SIGMA_VOXELS) + 1e-12
    )
    low, high = _TISSUE_RANGE
    expected = (
        resample(template, to_template, onto=grid, antialias=False).data > _MIN_TEMPLATE_INTENSITY
    )
    tissue = (values > low * level) & (values < high * level)
    # The erosion cuts the nerves and vessels that cross the skull.
    core = erode_mask(Volume(tissue | inside.data, grid), _OPENING_RADIUS_MM).data
    if not core.any():
        return inside.with_data(core)
    brain = dilate_mask(Volume(extract_largest_component(core), grid), _OPENING_RADIUS_MM).data
    brain &= dilate_mask(Volume(expected, grid), _TEMPLATE_TOLERANCE_MM).data
    unmasked = brain & ~dilate_mask(inside, _MASK_TOLERANCE_MM).data
    # Masks end anywhere along the medulla, and the spinal cord continues it.
    points = to_template(grid.to_world(np.argwhere(unmasked)))
    unmasked[unmasked] = (get_lobes(points) != Region.BRAINSTEM) | (points[:, 2] > -45)
    return inside.with_data(unmasked)
