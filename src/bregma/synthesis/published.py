"""Predictions of the published models on a registered pair, in normalised intensities."""

import numpy as np

from bregma.compute import Array
from bregma.geometry import Transform, Volume, resample
from bregma.geometry.morphology import fill_from_nearest
from bregma.synthesis.inference import Prediction
from bregma.synthesis.network_factory import load_network
from bregma.synthesis.networks.virtual_imri import VirtualImri
from bregma.synthesis.presets import Weights
from bregma.synthesis.registered_pair import RegisteredPair
from bregma.synthesis.resvit_pipeline import Z_SCORE_RANGE, predict_volume, prepare_sweep
from bregma.synthesis.virtual_imri_pipeline import run_virtual_imri
from bregma.ultrasound.normalisation import NormalisedUltrasound
from bregma.ultrasound.sweep import subtract_background


def predict_with_resvit(
    weights: Weights, echoes: NormalisedUltrasound, reference: Array
) -> Prediction:
    """Predict from the sweep alone; `reference` holds MRI values that undo the z-scoring."""
    config, network = weights.config, load_network(weights).eval()
    sweep = prepare_sweep(echoes, config.spacing)
    direct = predict_volume(network, config, sweep.data)
    mirrored = predict_volume(network, config, sweep.data[::-1])[::-1]
    passes = reference.mean() + Z_SCORE_RANGE * reference.std() * np.stack([direct, mirrored])
    return _resample_passes(sweep, passes, echoes)


def predict_with_virtual_imri(
    weights: Weights, pair: RegisteredPair, ultrasound: Volume, mri: Volume, transform: Transform
) -> Prediction:
    """Predict from the sweep and the MRI; `transform` maps the ultrasound's points to the MRI's."""
    network = load_network(weights).eval()
    assert isinstance(network, VirtualImri)
    result = run_virtual_imri(network, subtract_background(ultrasound), mri, transform)
    low, high = result.window
    passes = [
        pair.levels.normalise_intensities(
            low + (high - low) * fill_from_nearest(image, result.field_of_view)
        )
        for image in (result.image, result.mirrored_image)
    ]
    return _resample_passes(result.ultrasound, np.stack(passes), pair.echoes)


def _resample_passes(sweep: Volume, passes: Array, echoes: NormalisedUltrasound) -> Prediction:
    """Return the first pass, which is the published output, and the deviation of all passes."""
    # Edge padding covers the part of the sweep beyond the outermost thick slices.
    grid = sweep.grid.pad_by_margin(2 * float(sweep.grid.spacing.max()))
    padding = (np.subtract(grid.shape, sweep.grid.shape) // 2)[:, None]
    image, deviation = (
        resample(Volume(np.pad(values, padding, "edge"), grid), onto=echoes.image.grid)
        for values in (passes[0], passes.std(axis=0))
    )
    return Prediction(image, deviation)
