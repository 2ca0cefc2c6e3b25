import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from bregma import read_image, read_transform
from bregma.errors import InputError
from bregma.geometry import Affine, Grid, Volume, resample, resample_labels
from bregma.registration.linear import register_linear
from bregma.registration.pyramid import Pyramid, normalise_intensities, sample_mask_points
from shapes import make_ellipsoid
from support import FLAIR_POSE, LAYOUTS, apply_layout, compute_mean_distance, transform_header

DISTANT_POSE = Affine.rigid((100, -60, 120), (300, -250, 180))


@pytest.fixture(scope="module")
def baseline_transform(t1, flair):
    return register_linear(flair, t1).transform


@pytest.mark.parametrize("seed", range(4))
def test_register_linear_random_pose(t1, flair, seed):
    pose = Affine.from_linear((0, 0, 0), Rotation.random(rng=seed).as_matrix(), (90, -40, 20))
    moving = transform_header(t1, pose)
    if seed % 2:
        moving = resample(moving, onto=Grid.from_points(moving.grid.corners, 2.0))
    assert compute_mean_distance(register_linear(flair, moving).transform, pose @ FLAIR_POSE) < 0.25


@pytest.mark.parametrize("layout", LAYOUTS[5::11])
def test_register_linear_any_voxel_layout(t1, flair, baseline_transform, layout):
    actual = register_linear(apply_layout(flair, layout), apply_layout(t1, layout)).transform
    assert compute_mean_distance(actual, baseline_transform) < 0.03


def replace_random_voxels(data, value, fraction):
    return np.where(np.random.default_rng(0).random(data.shape) < fraction, value, data)


@pytest.mark.parametrize(
    "corrupt",
    [
        pytest.param(lambda data: data * 1e-7, id="tiny"),
        pytest.param(lambda data: data - 2000.0, id="negative"),
        pytest.param(lambda data: -1.0 * data, id="inverted"),
        pytest.param(lambda data: data + 1e10, id="huge intercept"),
        pytest.param(lambda data: replace_random_voxels(data, 1e12, 1e-4), id="extreme voxels"),
        pytest.param(lambda data: replace_random_voxels(data, np.nan, 0.02), id="NaN"),
        pytest.param(lambda data: replace_random_voxels(data, -np.inf, 0.002), id="infinite"),
    ],
)
def test_register_linear_corrupted_intensities(t1, flair, baseline_transform, corrupt):
    moving = t1.with_data(corrupt(t1.data.astype(float)))
    assert compute_mean_distance(register_linear(flair, moving).transform, baseline_transform) < 0.1


def add_bright_neck(scan, _):
    grid = Grid(
        scan.grid.shape + np.array([0, 0, 80]),
        scan.grid.affine @ Affine.rigid(shift=(0, 0, -80)).matrix,
    )
    x, y, z = np.moveaxis(grid.compute_points(), -1, 0)
    neck = (np.hypot(x, y + 28) < 55) & (z < -85)
    return Volume(np.pad(scan.data, ((0, 0), (0, 0), (80, 0))) + 1500 * neck, grid)


def add_background_noise(scan, head):
    air = sum(head.tissues.values()) < 0.5
    return scan.with_data(
        np.where(air, np.random.default_rng(0).uniform(0, 350, air.shape), scan.data)
    )


@pytest.mark.parametrize(
    "corrupt",
    [
        add_bright_neck,
        add_background_noise,
        pytest.param(lambda scan, _: scan.crop_to_box(np.s_[:, :, 88:106]), id="slab"),
        pytest.param(lambda scan, head: scan.with_data(scan.data * head.brain.data), id="stripped"),
    ],
)
def test_register_linear_degraded_scan_at_distant_pose(head, t1, flair, corrupt):
    actual = register_linear(flair, transform_header(corrupt(t1, head), DISTANT_POSE)).transform
    assert compute_mean_distance(actual, DISTANT_POSE @ FLAIR_POSE) < 0.4


def test_register_linear_affine_scale_and_shear(t1, flair):
    stretch = Affine.from_linear((0, 0, 0), [[1.1, 0.06, 0], [0, 0.92, 0.04], [0.03, 0, 1.05]])
    actual = register_linear(
        flair, transform_header(t1, DISTANT_POSE @ stretch), model="affine"
    ).transform
    assert compute_mean_distance(actual, DISTANT_POSE @ stretch @ FLAIR_POSE) < 0.3


@pytest.mark.parametrize("side", ["fixed_mask", "moving_mask"])
def test_register_linear_ignores_voxels_outside_mask(head, t1, flair, side):
    # Most of this T1 has moved by 8 mm; the masked part has not.
    static_region = head.brain.with_data(head.brain.data & (t1.grid.compute_points()[..., 1] > 0))
    moved = resample(t1, Affine.rigid(shift=(8, 0, 0)), onto=t1.grid).data
    moving = t1.with_data(np.where(t1.grid.compute_points()[..., 1] > -5, t1.data, moved))
    mask = (
        static_region
        if side == "moving_mask"
        else resample_labels(static_region, FLAIR_POSE, onto=flair.grid)
    )
    assert (
        compute_mean_distance(register_linear(flair, moving, **{side: mask}).transform, FLAIR_POSE)
        < 0.5
    )


def test_register_linear_mask_outside_image_raises(head, t1, flair):
    with pytest.raises(InputError, match="outside its image"):
        register_linear(flair, t1, moving_mask=transform_header(head.brain, DISTANT_POSE))


def test_register_linear_tiny_mask_or_wrong_units_raises(t1, flair):
    with pytest.raises(InputError, match="too small"):
        register_linear(flair, t1, moving_mask=make_ellipsoid(t1.grid, 7, (20, 0, 20)))
    with pytest.raises(InputError, match="Check the units"):
        register_linear(transform_header(flair, Affine(np.diag([1000, 1000, 1000, 1]))), t1)


def test_register_linear_real_pairs_match_reference(real_data):
    for reference in sorted(real_data.glob("t1_flair/*/*_to_FLAIR.txt")):
        study, contrast = reference.name.split("_")[:2]
        fixed, moving = (
            read_image(reference.parent / f"{study}_{kind}.nii.gz") for kind in ("FLAIR", contrast)
        )
        actual = register_linear(fixed, transform_header(moving, DISTANT_POSE)).transform
        points = sample_mask_points(Pyramid(fixed, finest_spacing=1.5).head, 1000)
        assert (
            compute_mean_distance(actual, DISTANT_POSE @ read_transform(reference), points) < 0.8
        ), reference


def test_normalise_intensities_samples_every_slice():
    for size in (101, 128, 213):
        data = np.zeros((230, 230, size), np.uint8)
        data[..., 1:] = np.arange(1, size)
        assert normalise_intensities(
            Volume(data, Grid(data.shape, np.eye(4)))
        ).data.mean() == pytest.approx(0.5, abs=0.01)
