"""Small generated inputs, and conversions to SimpleITK as an independent reference."""

import json
from itertools import permutations, product
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from jsonschema import Draft202012Validator
from scipy import ndimage
from typer.testing import CliRunner

from bregma.cli.main import app
from bregma.cli.shared import EXIT_BAD_INPUT
from bregma.geometry import IDENTITY, Affine, Grid, Volume, Warp
from bregma.io.images import write_image

LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
FLAIR_POSE = Affine.rigid((11, -6, 8), (4, -7, 5))
BRAIN_POINTS = np.random.default_rng(0).uniform((-50, -70, -10), (50, 40, 50), (500, 3))
LAYOUTS = list(product(permutations(range(3)), product((1, -1), repeat=3)))
SUMMARY_VALIDATOR = Draft202012Validator(
    json.loads((Path(__file__).parents[1] / "docs/summary.schema.json").read_bytes())
)


def make_oblique_grid(shape=(22, 26, 18), spacing=(1.0, 1.3, 2.1), degrees=(12, -20, 31)):
    return Grid.from_centre(shape, Affine.rigid(degrees).matrix[:3, :3] * spacing, (5, -8, 12))


def make_texture(grid, seed=0, sigma=1.5):
    noise = np.random.default_rng(seed).normal(size=grid.shape)
    smoothed = ndimage.gaussian_filter(noise, sigma)
    return Volume((100 + 30 * smoothed / smoothed.std()).astype(np.float32), grid)


def make_smooth_warp(grid, amplitude=2.0, seed=0, base=IDENTITY):
    noise = np.random.default_rng(seed).normal(size=(*grid.shape, 3))
    vectors = ndimage.gaussian_filter(noise, (4, 4, 4, 0))
    return Warp(vectors * amplitude / np.abs(vectors).max(), grid, base)


def apply_layout(volume, layout):
    """Return `volume` stored in one of the 48 LAYOUTS, at unchanged world positions."""
    order, signs = layout
    return volume.permute_axes(order).crop_to_box(tuple(slice(None, None, sign) for sign in signs))


def to_sitk(volume):
    data = volume.data.astype(np.uint8) if volume.data.dtype == bool else volume.data
    image = sitk.GetImageFromArray(data.T)
    affine = LPS @ volume.grid.affine
    image.SetSpacing(volume.grid.spacing.tolist())
    image.SetDirection((affine[:3, :3] / volume.grid.spacing).ravel().tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    return image


def to_sitk_affine(transform):
    matrix = LPS @ transform.matrix @ LPS
    return sitk.AffineTransform(matrix[:3, :3].ravel().tolist(), matrix[:3, 3].tolist())


def compute_mean_distance(first, second, points=BRAIN_POINTS):
    """Return the mean distance in mm between `first(points)` and `second(points)`."""
    return np.linalg.norm(first(points) - second(points), axis=-1).mean()


def transform_header(volume, pose):
    """Return the same voxel data with `pose` applied to its affine."""
    return Volume(volume.data, Grid(volume.grid.shape, pose.matrix @ volume.grid.affine))


def mirror_volume(volume):
    """Swap left and right in a volume whose first axis is the left-right axis."""
    return volume.with_data(volume.data[::-1])


def run_bregma(*arguments):
    """Run the CLI, and return its result and any summary in the last argument's directory.

    A new summary must match the manual's schema.
    """
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    path = Path(arguments[-1]) / "summary.json"
    summary = json.loads(path.read_text()) if path.exists() else None
    if summary and "-o" in arguments[-2:] and result.exit_code != EXIT_BAD_INPUT:
        SUMMARY_VALIDATOR.validate(summary)
    return result, summary


def save_volumes(directory, **volumes):
    """Write `volumes` as NIfTI files in `directory`, and return their paths."""
    for name, volume in volumes.items():
        write_image(volume, directory / f"{name}.nii.gz")
    return [directory / f"{name}.nii.gz" for name in volumes]


def resample_with_sitk(moving_path, reference_path, transform_path):
    """Resample an image file through a transform file, using only SimpleITK."""
    if transform_path.suffix == ".mat":
        transform = sitk.ReadTransform(transform_path)
    else:
        transform = sitk.DisplacementFieldTransform(
            sitk.ReadImage(transform_path, sitk.sitkVectorFloat64)
        )
    images = sitk.ReadImage(moving_path, sitk.sitkFloat32), sitk.ReadImage(reference_path)
    return sitk.GetArrayFromImage(sitk.Resample(*images, transform, sitk.sitkLinear)).T
