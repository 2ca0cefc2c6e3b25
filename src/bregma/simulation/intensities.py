"""Typical MRI intensities on the networks' normalised scale of -1 to 1, on which brain is 0."""

from bregma.types import Contrast

CSF_CONTRAST = 0.85  # The absolute normalised intensity of CSF, in every contrast.

# Heuristic values for grey matter, white matter and tumour, which fine-tuning adapts per patient.
TISSUE_INTENSITIES: dict[Contrast, tuple[float, float, float]] = {
    "t1": (-0.22, 0.16, -0.28),
    "t2": (0.13, -0.12, 0.4),
    "flair": (0.16, -0.11, 0.42),
}
CSF_INTENSITIES: dict[Contrast, float] = {
    "t1": -CSF_CONTRAST,
    "t2": CSF_CONTRAST,
    "flair": -CSF_CONTRAST,
}
BONE_INTENSITIES: dict[Contrast, float] = {"t1": -0.8, "t2": -0.4, "flair": -0.85}
