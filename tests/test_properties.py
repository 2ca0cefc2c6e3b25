"""Seeded property tests over arbitrary grids, transforms and file formats."""

import socket
from contextlib import suppress

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydicom import Dataset

import bregma
from bregma import Affine, Grid, InputError, Mesh, Points, Transform, Volume, resample
from bregma.geometry import sample_volume
from bregma.io import igtl
from bregma.io.dicom import writer
from bregma.measure.agreement import compute_dice
from bregma.measure.jacobian import compute_jacobian_determinants
from shapes import make_ellipsoid
from support import (
    FLAIR_POSE,
    LAYOUTS,
    apply_layout,
    compute_mean_distance,
    make_oblique_grid,
    make_smooth_warp,
    make_texture,
)

SEEDED = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=[HealthCheck.too_slow],
)


@pytest.fixture(scope="module", autouse=True)
def without_local_constants():
    """Hypothesis also draws literals from whichever modules earlier tests happened to import."""
    is_local = "hypothesis.internal.conjecture.providers.is_local_module_file"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(is_local, lambda _: False, raising=False)
        yield


def triples(low, high):
    return st.tuples(*[st.floats(low, high, allow_subnormal=False)] * 3)


RIGID_TRANSFORMS = st.builds(Affine.rigid, triples(-180, 180), triples(-200, 200))
TO_LPS = np.array([-1, -1, 1])
AXIS_LAYOUTS = st.sampled_from(LAYOUTS)


@st.composite
def affines(draw):
    """Generate transforms with rotation, scale, shear and an optional reflection."""
    linear = np.diag(draw(triples(0.5, 3))) * (draw(st.sampled_from((1, -1))), 1, 1)
    linear[np.triu_indices(3, 1)] = draw(triples(-0.2, 0.2))
    return draw(RIGID_TRANSFORMS) @ Affine.from_linear((0, 0, 0), linear)


@st.composite
def grids(draw, *, sheared=True):
    shape = draw(st.tuples(*[st.integers(4, 12)] * 3))
    if sheared:
        return Grid(shape, draw(affines()).matrix)
    steps = np.multiply(draw(triples(0.5, 3)), draw(AXIS_LAYOUTS)[1])
    return Grid(shape, draw(RIGID_TRANSFORMS).matrix @ np.diag([*steps, 1]))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("round trip é")


@SEEDED
@given(grids(), affines(), RIGID_TRANSFORMS, st.integers(0, 99))
def test_inverse_round_trip(grid, base, rigid, seed):
    warp, points = (
        make_smooth_warp(grid, 0.3, seed, base),
        grid.pad_by_margin(3).compute_points().astype(float),
    )
    for transform in (base, warp, rigid @ warp @ base, warp.inverse()):
        assert np.abs(transform.inverse()(transform(points)) - points).max() < 0.01


@SEEDED
@given(grids(), AXIS_LAYOUTS, AXIS_LAYOUTS, st.sampled_from(["linear", "cubic"]), triples(-20, 20))
def test_resample_is_layout_invariant(grid, source, target, interpolation, degrees):
    volume, transform = (
        make_texture(grid),
        Affine.rigid(degrees, (0.113, 0.271, -0.157), grid.centre),
    )
    reference = resample(
        volume, transform, onto=grid.with_spacing(1.7), interpolation=interpolation
    )
    expected = apply_layout(reference, target)
    actual = resample(
        apply_layout(volume, source), transform, onto=expected.grid, interpolation=interpolation
    )
    np.testing.assert_allclose(actual.data, expected.data, atol=0.01)


@pytest.mark.parametrize("suffix", [".nii", ".NII.GZ", ".mgz", ".nrrd", ".mha", ".mnc"])
@SEEDED
@given(grid=grids(), dtype=st.sampled_from(["u1", "u2", ">i2", "i4", "i8", "f4", ">f4"]))
def test_write_image_round_trip(directory, suffix, grid, dtype):
    volume = make_texture(grid)
    volume = volume.with_data(np.clip(volume.data, 0, 255).astype(dtype))
    bregma.write_image(volume, directory / f"image{suffix}")
    actual = bregma.read_image(directory / f"image{suffix}")
    assert actual.grid.matches(grid)
    np.testing.assert_array_equal(actual.data, volume.data)


@SEEDED
@given(grids(), st.sampled_from(["?", "i1", "u2", ">i2", "u4", "i8", "f2", ">f4", "f8"]))
def test_library_image_round_trip(grid, dtype):
    volume = make_texture(grid)
    volume = volume.with_data(np.clip(volume.data, 0, 127).astype(dtype))
    image, itk_image = volume.to_nibabel(), volume.to_simpleitk()
    corner = [size - 1 for size in grid.shape]
    itk_point = np.multiply(itk_image.TransformIndexToPhysicalPoint(corner), TO_LPS)
    for point in (nibabel.affines.apply_affine(image.affine, corner), itk_point):
        np.testing.assert_allclose(point, grid.to_world(corner), atol=1e-3)
    for actual in (Volume.from_nibabel(image), Volume.from_simpleitk(itk_image)):
        assert actual.grid.matches(grid)
        np.testing.assert_array_equal(actual.data, volume.data)


HEADER_EDITS = st.fixed_dictionaries(
    {},
    optional={
        "sform_code": st.integers(-1, 6),
        "qform_code": st.integers(-1, 6),
        "xyzt_units": st.sampled_from([0, 1, 2, 10]),
        "scl_slope": st.sampled_from([-2, 0.5]),
        "scl_inter": st.sampled_from([0, -1024]),
        "pixdim": st.lists(st.sampled_from([1, -1, 0, 2.5]), min_size=8, max_size=8),
        "srow_x": st.sampled_from([(0, 0, 0, 0), (np.nan, 0, 0, 0), (-1, 0, 0, 5)]),
    },
)


@settings(SEEDED, max_examples=60)
@given(grids(sheared=False), st.none() | grids(sheared=False), HEADER_EDITS)
def test_read_image_of_loaded_object_matches_file_or_raises(directory, grid, qform_grid, edits):
    data = np.arange(grid.size, dtype=np.int16).reshape(grid.shape)
    image = nibabel.Nifti1Image(data, grid.affine)
    image.set_qform((qform_grid or grid).affine, 1, update_affine=False)
    content = image.to_bytes()
    header = nibabel.Nifti1Header(content[:348])
    for key, value in edits.items():
        header[key] = value
    (path := directory / "edited.nii").write_bytes(header.binaryblock + content[348:])
    sources = []
    with suppress(nibabel.spatialimages.HeaderDataError, ValueError):
        sources.append(nibabel.load(path))
    with suppress(RuntimeError):
        sources.append(sitk.ReadImage(str(path)))
    for source in sources:
        try:
            actual, expected = bregma.read_image(source), bregma.read_image(path)
        except InputError:
            continue
        assert actual.grid.matches(expected.grid, 0.1 * expected.grid.spacing.max())
        np.testing.assert_array_equal(actual.data, expected.data)


@SEEDED
@given(grids(), affines(), RIGID_TRANSFORMS, st.integers(0, 99))
def test_simpleitk_transform_round_trip(grid, base, rigid, seed):
    warp, points = make_smooth_warp(grid, 0.3, seed, base), grid.corners
    for transform in (base, warp, rigid @ warp, base @ warp @ rigid @ rigid.inverse()):
        converted = transform.to_simpleitk()
        mapped = [converted.TransformPoint((point * TO_LPS).tolist()) for point in points]
        for actual in (mapped * TO_LPS, Transform.from_simpleitk(converted)(points)):
            np.testing.assert_allclose(actual, transform(points), atol=0.01)


@pytest.mark.parametrize("suffix", [".tag", ".fcsv", ".mrk.json", ".csv", ".tsv"])
@SEEDED
@given(
    rows=st.lists(
        st.tuples(triples(-500, 500), st.text("aé1,;#%=-", max_size=6)), min_size=1, max_size=5
    )
)
def test_write_points_round_trip(directory, suffix, rows):
    coordinates, names = zip(*rows, strict=True)
    bregma.write_points(Points(np.array(coordinates), names), directory / f"points{suffix}")
    actual = bregma.read_points(directory / f"points{suffix}")
    np.testing.assert_allclose(actual.coordinates, coordinates, atol=1e-4)
    assert actual.names == names


@pytest.mark.parametrize(
    ("suffix", "format"),
    [
        *((suffix, "itk") for suffix in (".mat", ".tfm", ".h5", ".nii.gz")),
        (".lta", "lta"),
        (".mat", "fsl"),
        (".txt", "niftyreg"),
    ],
)
@SEEDED
@given(transform=affines(), fixed=grids(), moving=grids(sheared=False))
def test_write_transform_affine_round_trip(directory, suffix, format, transform, fixed, moving):
    path, options = directory / f"transform{suffix}", {"fixed": fixed, "moving": moving}
    bregma.write_transform(transform, path, format=format, **options)
    actual = bregma.read_transform(path, format=format, **options)
    np.testing.assert_allclose(actual(fixed.corners), transform(fixed.corners), atol=0.002)


INTENSITY_SCALES = st.tuples(
    st.sampled_from([1e-6, 0.3, 1, 4e5]), st.sampled_from([0, -3e3, 1e10, -1e12])
)


def rescale_volume(volume, scale):
    """Apply the (slope, offset) `scale`, offset first, so that float64 preserves the contrast."""
    return volume.with_data((volume.data.astype(float) + scale[1]) * scale[0])


@SEEDED
@given(grids(), INTENSITY_SCALES, st.sampled_from(["linear", "cubic"]), st.sampled_from([0.9, 4.0]))
def test_resample_is_intensity_scale_invariant(grid, scale, interpolation, spacing):
    volume, transform = make_texture(grid), Affine.rigid((5, 9, -7), (0.1, 0.2, 0.3), grid.centre)
    options = {"onto": grid.with_spacing(spacing), "interpolation": interpolation, "fill": np.nan}
    actual = resample(rescale_volume(volume, scale), transform, **options).data.astype(float)
    expected = resample(volume, transform, **options).data
    np.testing.assert_allclose(actual / scale[0] - scale[1], expected, atol=0.01)


@SEEDED
@given(AXIS_LAYOUTS, AXIS_LAYOUTS, INTENSITY_SCALES)
def test_inspect_masks_is_layout_and_scale_invariant(image_layout, mask_layout, scale):
    grid = make_oblique_grid()
    head, *masks = (make_ellipsoid(grid, radius, grid.centre + radius / 8) for radius in (10, 7, 6))
    image = head.with_data(head.data * make_texture(grid).data)
    expected = bregma.inspect_masks(image, dict(zip("ab", masks, strict=True)))
    actual = bregma.inspect_masks(
        apply_layout(rescale_volume(image, scale), image_layout),
        {name: apply_layout(mask, mask_layout) for name, mask in zip("ab", masks, strict=True)},
    )
    for name in ("volume_ml", "intensity_ratio", "boundary_gradient_ratio", "peripheral_fraction"):
        assert getattr(actual.masks["a"], name) == pytest.approx(
            getattr(expected.masks["a"], name), 1e-3
        )
    assert actual.pairs["a", "b"].assd_mm == pytest.approx(expected.pairs["a", "b"].assd_mm)


@pytest.mark.parametrize(
    ("t1_layout", "flair_layout", "scale"),
    [(LAYOUTS[29], LAYOUTS[12], (1e-6, 1e10)), (LAYOUTS[7], LAYOUTS[42], (4e5, -3e3))],
)
def test_transfer_mask_is_layout_and_scale_invariant(
    head, t1, flair, t1_layout, flair_layout, scale
):
    actual = bregma.transfer_mask(
        apply_layout(rescale_volume(t1, scale), t1_layout),
        apply_layout(rescale_volume(flair, scale), flair_layout),
        head.brain,
    )
    truth = bregma.resample_labels(head.brain, FLAIR_POSE, onto=actual.mask.grid)
    assert actual.verdict.status == "pass"
    assert compute_mean_distance(actual.transform, FLAIR_POSE) < 0.25
    assert compute_dice(actual.mask.data, truth.data) > 0.99


@SEEDED
@given(grids(), AXIS_LAYOUTS, affines(), st.integers(0, 99))
def test_compute_jacobian_determinants_is_layout_invariant(grid, layout, base, seed):
    warp = make_smooth_warp(grid, 0.3, seed, base)
    expected = apply_layout(Volume(compute_jacobian_determinants(warp), grid), layout)
    np.testing.assert_allclose(
        compute_jacobian_determinants(warp.to_warp(expected.grid)), expected.data, rtol=0.01
    )


@SEEDED
@given(grids(sheared=False), st.sampled_from([1, -1, 0.37, 1e5]))
def test_encode_slices_round_trip(tmp_path_factory, grid, slope):
    square_pixel_grid = Grid(
        grid.shape, grid.affine @ np.diag([grid.spacing[1] / grid.spacing[0], 1, 1, 1])
    )
    volume, directory = make_texture(square_pixel_grid), tmp_path_factory.mktemp("series")
    volume = volume.with_data(np.rint(volume.data) * slope)
    for dataset in writer.encode_slices(
        volume, writer.create_derived_header(Dataset(), "test", None)
    ):
        (directory / f"{dataset.InstanceNumber}.dcm").write_bytes(writer.encode_dataset(dataset))
    actual = bregma.read_image(directory)
    assert actual.grid.size == square_pixel_grid.size
    np.testing.assert_allclose(
        sample_volume(actual, square_pixel_grid.compute_points(), "nearest"),
        volume.data,
        atol=0.01 * abs(slope),
    )


@SEEDED
@given(grids(), st.sampled_from(["u1", "i2", "f4"]))
def test_encode_image_message_round_trip(grid, dtype):
    volume = make_texture(grid)
    volume = volume.with_data(np.clip(volume.data, 0, 255).astype(dtype))
    sender, receiver = socket.socketpair()
    with sender, receiver:
        igtl.send_message(sender, igtl.encode_image_message(volume, "scan"))
        actual = igtl.decode_image_message(*igtl.receive_message(receiver))
    assert actual.grid.matches(grid)
    np.testing.assert_array_equal(actual.data, volume.data)


@SEEDED
@given(grids(), affines(), st.integers(0, 99))
def test_write_transform_field_and_inverse_round_trip(directory, grid, base, seed):
    warp, points = make_smooth_warp(grid, 0.3, seed, base), grid.compute_points().astype(float)
    bregma.write_transform(warp, directory / "field.nii.gz")
    actual = bregma.read_transform(directory / "field.nii.gz")
    np.testing.assert_allclose(actual(points), warp(points), atol=0.003)
    np.testing.assert_allclose(actual.inverse()(warp(points)), points, atol=0.02)


@pytest.mark.parametrize("suffix", [".surf.gii", ".pial"])
@SEEDED
@given(transform=affines())
def test_write_mesh_transformed_round_trip(directory, suffix, transform):
    mesh = Mesh(np.eye(4, 3) * 30, np.array([(0, 1, 2), (0, 3, 1), (1, 3, 2), (0, 2, 3)]))
    bregma.write_mesh(bregma.apply_transform(transform, mesh), directory / f"lh{suffix}")
    actual = bregma.apply_transform(
        transform.inverse(), bregma.read_mesh(directory / f"lh{suffix}")
    )
    np.testing.assert_allclose(actual.vertices, mesh.vertices, atol=1e-3)
    np.testing.assert_array_equal(actual.faces, mesh.faces)
