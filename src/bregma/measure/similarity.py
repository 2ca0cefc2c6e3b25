"""Similarity of a synthetic image to a reference, and the quality of a confidence map."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage, optimize, stats
from skimage.metrics import structural_similarity

from bregma.compute import Array
from bregma.errors import InputError

_MAX_RANKED_VOXELS = 200_000
_MIN_SLICE_FRACTION = 0.01  # Slices with less mask coverage are skipped. Heuristic.
_MAD_TO_SD = 1.4826  # For normally distributed residuals.
_HUBER_THRESHOLD = 1.345  # Gives 95% efficiency for normally distributed residuals.


@dataclass(frozen=True)
class SimilarityMetrics:
    """Image similarity metrics, on intensities normalised to [0, 1].

    Attributes:
        psnr_db: The peak signal-to-noise ratio inside the mask.
        mae: The mean absolute error inside the mask.
        ncc: The mean per-slice normalised cross-correlation inside the mask.
        ssim: The mean structural similarity of whole slices, which empty background inflates.
        ssim_inside: The mean structural similarity inside the mask.
    """

    psnr_db: float
    mae: float
    ncc: float
    ssim: float
    ssim_inside: float


def normalise_by_reference(image: Array, reference: Array, mask: Array) -> tuple[Array, Array]:
    """Scale both images to [0, 1] by the 1st and 99th percentiles of `reference` in `mask`.

    Voxels outside `mask` become 0.
    """
    low, high = np.percentile(reference[mask], (1, 99))
    if not high > low:
        raise InputError(f"the reference is constant inside the mask, at {low:g}")
    first, second = (np.clip((v - low) / (high - low), 0, 1) for v in (image, reference))
    return np.where(mask, first, 0), np.where(mask, second, 0)


def compute_similarity_metrics(image: Array, reference: Array, mask: Array) -> SimilarityMetrics:
    """Compare an image with a reference.

    Args:
        image: The (x, y, z) image, with one slice per z.
        reference: The reference on the same grid.
        mask: The boolean region to compare, which is first eroded by one voxel.

    Returns:
        The metrics.

    Raises:
        InputError: If the eroded `mask` is empty, or `reference` is constant inside it.
    """
    mask = ndimage.binary_erosion(mask)
    if not mask.any():
        raise InputError("the mask is too thin: it is empty after erosion by one voxel")
    image, reference = normalise_by_reference(image, reference, mask)
    error, slice_indices = (image - reference)[mask], _select_slices(mask)
    ssim_results = [
        structural_similarity(image[..., z], reference[..., z], data_range=1.0, full=True)
        for z in slice_indices
    ]
    inside = [
        ssim_map[mask[..., z]] for z, (_, ssim_map) in zip(slice_indices, ssim_results, strict=True)
    ]
    return SimilarityMetrics(
        psnr_db=float(-10 * np.log10(max(np.mean(error**2), 1e-12))),
        mae=float(np.abs(error).mean()),
        ncc=compute_slice_ncc(image, reference, mask),
        ssim=float(np.mean([slice_ssim for slice_ssim, _ in ssim_results])),
        ssim_inside=float(np.concatenate(inside).mean()),
    )


def compute_slice_ncc(first: Array, second: Array, mask: Array) -> float:
    """Return the mean per-slice correlation inside `mask`, counting a constant slice as 0."""
    correlations = []
    for z in _select_slices(mask):
        a, b = (v[..., z][mask[..., z]].astype(np.float64) for v in (first, second))
        sd_product = a.std() * b.std()
        correlations.append(
            np.mean((a - a.mean()) * (b - b.mean())) / sd_product if sd_product > 1e-12 else 0
        )
    return float(np.mean(correlations))


def compute_lpips(image: Array, reference: Array, mask: Array) -> float:
    """Return the mean LPIPS (Zhang et al., 2018) of the slices.

    It requires the `lpips` extra, which downloads AlexNet's weights on first use.
    """
    import torch

    try:
        from lpips import LPIPS
    except ImportError as error:
        raise InputError("LPIPS needs an extra: pip install 'bregma[lpips]'") from error
    mask, network = ndimage.binary_erosion(mask), LPIPS(net="alex", verbose=False)
    first, second = (
        torch.tensor(2 * v[..., _select_slices(mask)] - 1).float().permute(2, 0, 1)[:, None]
        for v in normalise_by_reference(image, reference, mask)
    )
    with torch.no_grad():
        return float(network(first.expand(-1, 3, -1, -1), second.expand(-1, 3, -1, -1)).mean())


@dataclass(frozen=True)
class UncertaintyMetrics:
    """How well low confidence predicts large errors.

    Attributes:
        spearman: The rank correlation of negated confidence with error. Higher is better.
        ause: The area under the sparsification error curve, in the error's unit. Lower is better.
    """

    spearman: float
    ause: float


def compute_uncertainty_metrics(confidence: Array, error: Array) -> UncertaintyMetrics:
    """Evaluate a flat array of per-voxel `confidence` against the absolute `error`."""
    stride = -(-len(error) // _MAX_RANKED_VOXELS)
    confidence, error = confidence[::stride], error[::stride].astype(np.float64)
    # Shuffling first keeps ties from being broken by position.
    shuffled = np.random.default_rng(0).permutation(len(error))
    order = shuffled[np.argsort(-confidence[shuffled], kind="stable")]
    sparsification_error = np.cumsum(error[order] - np.sort(error)) / np.arange(1, len(error) + 1)
    rho = stats.spearmanr(-confidence, error).statistic if np.ptp(confidence) else 0.0
    return UncertaintyMetrics(float(rho), float(sparsification_error.mean()))


def compute_spacing_sensitivity(
    spacings: Sequence[Sequence[float]], values: Sequence[float]
) -> float:
    """Return the absolute Huber slope of `values` against log-distance from `spacings[0]`."""
    log_spacings, measured = np.log(spacings), np.asarray(values)
    distances = np.linalg.norm(log_spacings - log_spacings[0], axis=1)
    initial_line = np.array(stats.theilslopes(measured, distances)[:2])
    scale = _MAD_TO_SD * np.median(np.abs(np.polyval(initial_line, distances) - measured))
    fit = optimize.least_squares(
        lambda line: np.polyval(line, distances) - measured,
        initial_line,
        loss="huber",
        f_scale=_HUBER_THRESHOLD * max(scale, 1e-6),
    )
    return float(abs(fit.x[0]))


def _select_slices(mask: Array) -> Array:
    """Return the indices of the z slices that `mask` covers sufficiently."""
    fractions = mask.mean(axis=(0, 1))
    return np.flatnonzero(fractions > min(_MIN_SLICE_FRACTION, fractions.max() / 2))
