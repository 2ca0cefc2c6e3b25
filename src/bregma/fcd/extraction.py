"""The measurement of a reconstruction's `SubjectFeatures`, also under perturbations of its scan."""

from dataclasses import dataclass, replace

import numpy as np

from bregma.compute import Array, parallel_map
from bregma.cortex.hemisphere import Hemisphere
from bregma.cortex.inflation import MAX_HEIGHT_MM
from bregma.cortex.reconstruction import Cortex
from bregma.cortex.thickening import (
    compute_flatness,
    compute_range_membership,
    compute_regional_thickness,
)
from bregma.fcd import map18
from bregma.fcd.augmentation import perturb_intensities
from bregma.fcd.classifier import STRIDE, predict_log_odds
from bregma.fcd.classifier_file import Classifier, load_bundled_classifier
from bregma.fcd.features import (
    FEATURE_LEVEL,
    FEATURE_NAMES,
    MIN_CORTEX_FRACTION,
    PROFILE_HEIGHTS,
    PROFILE_NAMES,
    SIGMAS_MM,
    SubjectFeatures,
    standardise_robustly,
)
from bregma.geometry import Volume, sample_volume
from bregma.geometry.filters import downsample_volume, gaussian_filter_mm
from bregma.geometry.grid import Box
from bregma.geometry.meshes.shape import (
    VertexAdjacency,
    compute_norms,
    compute_vertex_normals,
    normalise_vectors,
)
from bregma.geometry.meshes.sphere import get_icosphere
from bregma.geometry.morphology import compute_distance_map
from bregma.preprocessing.atlas import Region
from bregma.preprocessing.tissue_segmentation import GREY_WHITE_LEVEL, Tissue

# The constants in this module are heuristic. Levels are on the tissue scale.
PERTURBED_RADIUS_MM = 10.0

_SAMPLE_HEIGHTS_MM = (-2, 0, 2, 4, 6)
_MAX_EXTERIOR_LEVEL, _MAX_LEVEL_PER_RIBBON = 0.3, 1.5
_MARGIN_MM = 6.0
_PERTURBATION_AMPLITUDE = 0.5
_PERTURBED_HALF_WIDTH, _BASELINE_RADIUS_MM = 24, 18.0


@dataclass(frozen=True)
class _VertexGeometry:
    """The surfaces' properties at the common mesh's vertices, which index each field's axis 0."""

    folds: Array
    cortex: Array
    thickness: Array
    smoothed_thickness: Array
    shape: Array
    sample_points: Array


class FeatureExtractor:
    """Measures a reconstruction that has surfaces. `flair` is the FLAIR hyperintensity."""

    def __init__(
        self, cortex: Cortex, flair: Volume | None = None, classifier: Classifier | None = None
    ) -> None:
        self._cortex, self._classifiers = cortex, [bundled := load_bundled_classifier()]
        # Fine-tuning forgets the kinds of lesion that its cohort lacks, so both networks run.
        if classifier and any(
            (classifier.tensors[name] != array).any() for name, array in bundled.tensors.items()
        ):
            self._classifiers.append(classifier)
        self._scale = remove_exterior(cortex.tissue)
        self._regional_thickness = compute_regional_thickness(self._scale.grid, cortex.hemispheres)
        left, right = map(vars, parallel_map(_resample_geometry, cortex.hemispheres))
        self._geometry = _VertexGeometry(*(np.concatenate([left[key], right[key]]) for key in left))
        points = self._geometry.sample_points
        self._box = self._scale.grid.find_enclosing_box(points[:, -2], _MARGIN_MM)
        images, self._log_odds = self._measure_box(self._box, points)
        if flair:
            images = np.concatenate([images, _sample_smoothed([flair], points)], axis=-1)
        self._maxima = images.max(axis=1)
        self._points = points[np.arange(len(points)), images[:, :, -1, 0].argmax(axis=1)]
        self._box_references: dict[tuple[int, ...], tuple[Array, Array]] = {}

    def compute_features(self) -> SubjectFeatures:
        """Return the features, with empty `profiles` and `map18`."""
        return self._standardise(self._maxima, self._log_odds)

    def compute_perturbed_features(
        self, centres: Array, rng: np.random.Generator
    ) -> SubjectFeatures:
        """Return the features with the T1 perturbed within `PERTURBED_RADIUS_MM` of each centre.

        Only a small box is measured again, with other noise, sharpness, contrast and alignment to
        the network's stride. The surfaces stay as they are.
        """
        maxima, log_odds, grid = self._maxima.copy(), self._log_odds.copy(), self._scale.grid
        origin = np.array([axis.start for axis in self._box])
        for centre in centres:
            distances = compute_norms(self._points - centre)
            is_near = distances < _BASELINE_RADIUS_MM
            points = self._geometry.sample_points[is_near]
            # The reference box has the same alignment to the stride as the whole brain's.
            middle = origin + STRIDE * np.rint((grid.to_index(centre) - origin) / STRIDE).astype(
                int
            )
            if (key := tuple(centre)) not in self._box_references:
                self._box_references[key] = self._measure_box(_get_box(middle, origin), points)
            shifted = _get_box(middle + rng.integers(-2, 2, 3), origin)
            images, values = self._measure_box(shifted, points, rng)
            reference_images, reference_values = self._box_references[key]
            is_inner = distances[is_near] < PERTURBED_RADIUS_MM
            for target, change in (
                (
                    maxima[..., : images.shape[-1]],
                    images.max(axis=1) - reference_images.max(axis=1),
                ),
                (log_odds, values - reference_values),
            ):
                # Standardisation would remove a change that affects the whole brain alike.
                change = change - np.median(change, axis=0)
                target[distances < PERTURBED_RADIUS_MM] += change[is_inner]
        return self._standardise(np.maximum(maxima, np.minimum(self._maxima, 0)), log_odds)

    def _measure_box(
        self, box: Box, points: Array, rng: np.random.Generator | None = None
    ) -> tuple[Array, Array]:
        """Return the (vertices, heights, sigmas, 3) image features, and each network's log odds.

        Flatness is homogeneous tissue darker than white matter, as in thickened cortex or a blurred
        border; healthy cortex is always near an edge. Extension is grey matter that is further from
        white matter than the regional thickness. With `rng`, the tissue scale is perturbed first.
        """
        scale, tissue = self._scale.crop_to_box(box), self._cortex.tissue
        if rng:
            scale = scale.with_data(perturb_intensities(scale.data, rng, _PERTURBATION_AMPLITUDE))
        tissue = replace(tissue, scale=scale, regions=tissue.regions.crop_to_box(box))
        levels, is_cerebral = tissue.clipped.data, tissue.regions.data >= Region.WHITE
        white_distance = compute_distance_map(
            scale.with_data(levels > GREY_WHITE_LEVEL), MAX_HEIGHT_MM
        )
        images = [
            compute_flatness(tissue) * compute_range_membership(levels, 0.8, 1.85),
            np.maximum(1 - 2 * np.abs(levels - GREY_WHITE_LEVEL), 0),
            np.clip(white_distance - self._regional_thickness[box], 0, 2)
            * compute_range_membership(levels, 0.7, 1.45),
        ]
        predictions = (predict_log_odds(scale, classifier) for classifier in self._classifiers)
        log_odds = [
            sample_volume(item, points[:, 1:3], fill=item.data.min()) for item in predictions
        ]
        return (
            _sample_smoothed([scale.with_data(image * is_cerebral) for image in images], points),
            # The bundled log odds are a floor, or else the healthy spread would widen downward.
            np.maximum.accumulate(np.stack(log_odds, axis=-1).max(axis=1), axis=-1),
        )

    def _standardise(self, image_maxima: Array, log_odds: Array) -> SubjectFeatures:
        geometry, cortex = self._geometry, self._cortex
        maxima = np.concatenate([geometry.smoothed_thickness[..., None], image_maxima], axis=-1)
        signs = np.full((*maxima.shape[:2], len(FEATURE_NAMES)), np.nan, np.float32)
        for side in np.split(np.arange(len(maxima)), 2):
            values, inside = maxima[side], geometry.cortex[side] > MIN_CORTEX_FRACTION
            # The square root reduces the skew of the tissue amounts.
            values[..., 1:4] = np.sqrt(values[..., 1:4] + np.median(values[inside, :, 1:4], axis=0))
            signs[side, :, : values.shape[2]] = _regress_out_shape(
                values, geometry.shape[side], inside
            )
        surface_means = np.mean(
            [(quality.border_step, quality.median_thickness_mm) for quality in cortex.qualities],
            axis=0,
        )
        return SubjectFeatures(
            folds=geometry.folds,
            cortex=geometry.cortex,
            points=self._points,
            thickness=geometry.thickness,
            profiles=np.empty((len(maxima), 0), np.float32),
            signs=signs,
            pattern=log_odds.squeeze(),
            scanner=np.array([cortex.scan.contrast, *surface_means], np.float32),
            map18=np.empty(0, np.float32),
        )


def extract_features(cortex: Cortex, flair: Volume | None = None) -> SubjectFeatures:
    """Return all the features of a control, including the depth profiles and the baseline's."""
    images, sphere_points = (
        compute_voxel_maps(cortex, flair).values(),
        get_icosphere(FEATURE_LEVEL).vertices,
    )
    layers = PROFILE_HEIGHTS.astype(int) + MAX_HEIGHT_MM
    shells = np.concatenate(
        [
            hemisphere.locate_sphere_points(sphere_points).interpolate_values(inflation.shells)[
                :, layers
            ]
            for hemisphere, inflation in zip(cortex.hemispheres, cortex.inflations, strict=True)
        ]
    )
    profiles = np.full((*shells.shape[:2], len(PROFILE_NAMES)), np.nan, np.float32)
    profiles[..., : len(images)] = np.stack([sample_volume(image, shells) for image in images], -1)
    features = FeatureExtractor(cortex, flair).compute_features()
    return replace(features, profiles=profiles, map18=map18.extract_features(cortex))


def compute_voxel_maps(cortex: Cortex, flair: Volume | None) -> dict[str, Volume]:
    """Return the unsmoothed volumes of `PROFILE_NAMES`. `flair` is the FLAIR hyperintensity."""
    scale = cortex.tissue.clipped
    maps = {
        "intensity": scale,
        "grey": scale.with_data(1 - np.abs(scale.data - 1)),
        "junction": scale.with_data(np.maximum(1 - 2 * np.abs(scale.data - 1.5), 0)),
    }
    return maps | ({"flair": flair} if flair else {})


def remove_exterior(tissue: Tissue) -> Volume:
    """Return the tissue scale with dura, vessels and cerebellum lowered to about CSF's level."""
    limit = _MAX_EXTERIOR_LEVEL + _MAX_LEVEL_PER_RIBBON * tissue.ribbon.data
    return tissue.scale.with_data(np.minimum(tissue.scale.data, limit, dtype=np.float32))


def _get_box(middle: Array, origin: Array) -> Box:
    """Return the perturbed box about the voxel `middle`, clipped at the voxel `origin`."""
    low = np.maximum(middle - _PERTURBED_HALF_WIDTH, origin)
    return tuple(map(slice, low, middle + _PERTURBED_HALF_WIDTH))


def _resample_geometry(hemisphere: Hemisphere) -> _VertexGeometry:
    coordinates = hemisphere.locate_sphere_points(get_icosphere(FEATURE_LEVEL).vertices)
    neighbours = VertexAdjacency(hemisphere.white)

    def interpolate(values: Array) -> Array:
        return coordinates.interpolate_values(values).astype(np.float32)

    thickness = [
        neighbours.smooth_values(hemisphere.thickness, sigma, hemisphere.cortex)
        for sigma in SIGMAS_MM
    ]
    # A lesion can replace a gyrus's white matter, so sampling extends well beyond the surface.
    normals = normalise_vectors(interpolate(compute_vertex_normals(hemisphere.white)))
    offsets = np.array(_SAMPLE_HEIGHTS_MM, np.float32)[:, None] * normals[:, None]
    return _VertexGeometry(
        interpolate(hemisphere.channels),
        interpolate(hemisphere.cortex),
        interpolate(hemisphere.thickness),
        interpolate(np.column_stack(thickness)),
        interpolate(np.column_stack([hemisphere.curvature, hemisphere.depth])),
        interpolate(hemisphere.white.vertices)[:, None] + offsets,
    )


def _sample_smoothed(images: list[Volume], points: Array) -> Array:
    """Return (..., `SIGMAS_MM`, images) samples of the smoothed `images` at (..., 3) `points`."""

    def sample_image(image: Volume) -> Array:
        coarse = downsample_volume(image, 2.0)
        smoothed = (gaussian_filter_mm(coarse, sigma) for sigma in SIGMAS_MM)
        return np.stack([sample_volume(item, points) for item in smoothed], axis=-1)

    return np.stack(parallel_map(sample_image, images), axis=-1)


def _regress_out_shape(features: Array, shape: Array, inside: Array) -> Array:
    """Return the standardised residuals of a quadratic regression on curvature and depth.

    This removes normal variation: gyral crowns are thick, and sulcal fundi thin.
    """
    shape = standardise_robustly(shape, inside)
    design_matrix, flat = (
        np.column_stack([np.ones(len(shape)), shape, shape**2]),
        features.reshape(len(features), -1),
    )
    residuals = flat - design_matrix @ np.linalg.lstsq(design_matrix[inside], flat[inside])[0]
    return standardise_robustly(residuals, inside).reshape(features.shape)
