"""The plausible range of a brain's volume, for each decision that depends on it."""

# The limits are heuristic. A smaller mask is refused: it is below a newborn's brain volume.
MIN_BRAIN_ML = 200
# A foreground or a label in this range may be a whole brain; above it, it includes the scalp.
WHOLE_BRAIN_RANGE_ML = (700, 2100)
# A brain mask, which may include CSF and a dilation, is reviewed outside this range.
ADULT_BRAIN_RANGE_ML = (800, 2200)


def is_whole_brain_volume(volume_ml: float) -> bool:
    """Return whether `volume_ml` is within `WHOLE_BRAIN_RANGE_ML`."""
    return WHOLE_BRAIN_RANGE_ML[0] < volume_ml < WHOLE_BRAIN_RANGE_ML[1]
