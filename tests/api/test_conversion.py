import inspect
from pkgutil import resolve_name

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

import bregma
from bregma import Affine, Grid, InputError, Provenance, Transform, Volume
from support import LAYOUTS, apply_layout, make_oblique_grid, make_smooth_warp, make_texture

GRID = make_oblique_grid((6, 7, 8))
SCAN = make_texture(GRID)
INDEX = (1, 2, 4)
TO_LPS = np.array([-1, -1, 1])
MIRRORED = np.diag([-1, 1, 1, 1]) @ GRID.affine
LOADERS = {"nibabel": nibabel.load, "SimpleITK": lambda path: sitk.ReadImage(str(path))}


def assert_same_volume(actual, expected):
    np.testing.assert_array_equal(actual.data, expected.data, strict=True)
    assert actual.grid.matches(expected.grid, 1e-4)
    assert (actual.notes, actual.provenance) == (expected.notes, expected.provenance)
    assert actual.grid.forms.sform_code == expected.grid.forms.sform_code
    assert actual.grid.forms.conflict_mm == pytest.approx(expected.grid.forms.conflict_mm, abs=0.01)


def make_nifti(*, sform=(GRID.affine, 2), qform=(GRID.affine, 1), unit="mm", scaling=None):
    image = nibabel.Nifti1Image(np.arange(GRID.size, dtype=np.int16).reshape(GRID.shape), None)
    image.set_sform(*sform)
    image.set_qform(*qform)
    image.header.set_xyzt_units(unit)
    if scaling:
        image.header.set_slope_inter(*scaling)
    return image


def test_conversions_match_index_to_point_in_all_layouts():
    assert len(LAYOUTS) == 48
    for layout in LAYOUTS:
        volume = apply_layout(SCAN, layout)
        value, point = volume.data[INDEX], volume.grid.to_world(INDEX)
        assert SCAN.data[tuple(np.rint(GRID.to_index(point)).astype(int))] == value

        image = volume.to_nibabel()
        assert image.dataobj[INDEX] == value
        for affine in (image.affine, image.get_qform(), image.get_sform()):
            np.testing.assert_allclose(
                nibabel.affines.apply_affine(affine, INDEX), point, atol=0.01
            )
        itk_image = volume.to_simpleitk()
        assert itk_image[INDEX] == value
        itk_point = itk_image.TransformIndexToPhysicalPoint(INDEX)
        np.testing.assert_allclose(itk_point * TO_LPS, point, atol=1e-9)

        fresh = nibabel.Nifti1Image(volume.data, volume.grid.affine)
        for converted in (Volume.from_nibabel(fresh), Volume.from_simpleitk(itk_image)):
            assert converted.data[INDEX] == value
            np.testing.assert_allclose(converted.grid.to_world(INDEX), point, atol=1e-4)


NIFTI_VARIANTS = {
    "plain": {},
    "qform only": {"sform": (None, 0)},
    "MNI sform only": {"sform": (GRID.affine, 4), "qform": (None, 0)},
    "mirrored qform": {"qform": (np.diag([1, 1, -1, 1]) @ MIRRORED, 1)},
    "microns": {"unit": "micron"},
    "scaled": {"scaling": (0.5, -3)},
}


@pytest.mark.parametrize("variant", NIFTI_VARIANTS)
def test_read_image_converts_objects_as_their_file(variant, tmp_path):
    image = make_nifti(**NIFTI_VARIANTS[variant])
    (path := tmp_path / "scan.nii").write_bytes(image.to_bytes())
    expected = bregma.read_image(path)
    edited = nibabel.load(path)
    edited.header["aux_file"] = b"edited"
    for source in (image, edited, *(load(path) for load in LOADERS.values())):
        assert_same_volume(bregma.read_image(source), expected)


def test_from_simpleitk_negative_pixdim_is_not_mirrored(tmp_path):
    content = make_nifti().to_bytes()
    header = nibabel.Nifti1Header(content[:348])
    header["pixdim"][1] *= -1
    (path := tmp_path / "scan.nii").write_bytes(header.binaryblock + content[348:])
    image = sitk.ReadImage(str(path))
    assert Volume.from_simpleitk(image).grid.matches(GRID)
    image.SetOrigin((1, 2, 3))
    with pytest.raises(InputError, match="left and right"):
        Volume.from_simpleitk(image)


@pytest.mark.parametrize("suffix", [".mgz", ".mnc", ".nii.gz"])
def test_from_nibabel_keeps_provenance_of_file(suffix, tmp_path):
    volume = SCAN.inherit_provenance(Provenance("review", synthetic=True))
    bregma.write_image(volume, path := tmp_path / f"scan{suffix}")
    assert_same_volume(Volume.from_nibabel(nibabel.load(path)), bregma.read_image(path))


def test_round_trips_keep_provenance_and_share_no_memory(tmp_path):
    volume = SCAN.inherit_provenance(Provenance("fail", True, source_hashes=frozenset(["ab"])))
    image = volume.to_nibabel()
    image.to_filename(path := tmp_path / "scan.nii")
    for source in (image, volume.to_simpleitk(), path):
        assert bregma.read_image(source).provenance == volume.provenance
    assert not np.shares_memory(image.dataobj, volume.data)
    assert not np.shares_memory(image.dataobj, Volume.from_nibabel(image).data)
    reread = Volume.from_simpleitk(sitk.ReadImage(str(path))).provenance
    assert (reread.status, reread.synthetic) == ("fail", True)


def test_read_image_follows_edits_after_loading(tmp_path):
    make_nifti().to_filename(path := tmp_path / "scan.nii")
    image = nibabel.load(path)
    image.affine[:] = MIRRORED
    assert bregma.read_image(image).grid.matches(Grid(GRID.shape, MIRRORED))
    itk_image = sitk.ReadImage(str(path))
    itk_image.SetOrigin((1, 2, 3))
    np.testing.assert_allclose(bregma.read_image(itk_image).grid.affine[:3, 3], (-1, -2, 3))


REFUSED_IMAGES = {
    "left and right are unknown": nibabel.Nifti1Image(SCAN.data, None),
    "4D series": nibabel.Nifti1Image(np.stack([SCAN.data] * 2, 3), GRID.affine),
    "2D": nibabel.Nifti1Image(SCAN.data[..., :1], GRID.affine),
    "complex": nibabel.Nifti1Image(SCAN.data.astype(np.complex64), GRID.affine),
    "empty": nibabel.Nifti1Image(SCAN.data * 0, GRID.affine),
}


@pytest.mark.parametrize("message", REFUSED_IMAGES)
def test_read_image_refuses_objects_as_their_file(message, tmp_path):
    image = REFUSED_IMAGES[message]
    image.to_filename(path := tmp_path / "scan.nii")
    for source in (path, image, *(load(path) for load in LOADERS.values())):
        with pytest.raises(InputError, match=f"{message}|4D"):
            bregma.read_image(source)


def test_read_image_refuses_minc_from_simpleitk(real_data):
    with pytest.raises(InputError, match="MINC"):
        bregma.read_image(sitk.ReadImage(str(real_data / "formats/sag.mnc")))


def test_read_image_refuses_analyze():
    with pytest.raises(InputError, match="AnalyzeImage"):
        bregma.read_image(nibabel.AnalyzeImage(SCAN.data, GRID.affine))


def test_resample_takes_every_kind_of_argument(tmp_path):
    turn, target = Affine.rigid((5, 10, 20), (1, 0, 0)), apply_layout(SCAN, LAYOUTS[13])
    expected = bregma.resample(SCAN, turn, onto=target.grid)
    bregma.write_image(SCAN.to_simpleitk(), scan_path := tmp_path / "scan.nrrd")
    bregma.write_image(target, target_path := tmp_path / "target.nii")
    bregma.write_transform(turn.to_simpleitk(), turn_path := tmp_path / "turn.mat")
    series = nibabel.concat_images([target.to_nibabel()] * 2)
    for image, transform, onto in [
        (scan_path, str(turn_path), target_path),
        (SCAN.to_nibabel(), turn.to_simpleitk(), target.to_simpleitk()),
        (SCAN.to_simpleitk(), turn, series),
        (SCAN, turn, target),
    ]:
        for actual in (
            bregma.resample(image, transform, onto=onto),
            bregma.apply_transform(transform, image, onto=onto),
        ):
            np.testing.assert_allclose(actual, expected, atol=1e-3 * np.ptp(SCAN.data))


def test_apply_transform_reads_points_from_path(tmp_path):
    bregma.write_points(bregma.Points(np.ones((1, 3)), ("a",)), path := tmp_path / "points.fcsv")
    moved = bregma.apply_transform(Affine.rigid(shift=(1, 0, 0)), path)
    np.testing.assert_allclose(moved.coordinates, [[0, 1, 1]])


PUBLIC_FUNCTIONS = [name for name in bregma.__all__ if name.islower()]


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
@pytest.mark.parametrize("value", [SCAN.data, 3], ids=["array", "number"])
def test_public_functions_refuse_other_types(name, value):
    function = getattr(bregma, name)
    _, *others = inspect.signature(function).parameters.values()
    required = [parameter for parameter in others if parameter.default is parameter.empty]
    with pytest.raises(InputError):
        function(value, **{parameter.name: value for parameter in required})


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_public_analyses_take_every_parameter_of_their_workflow(name):
    function = getattr(bregma, name)
    try:
        workflow = resolve_name(f"{function.__module__.replace('.api.', '.workflows.')}:{name}")
    except (ImportError, AttributeError):
        return
    public = inspect.signature(function).parameters
    for parameter in inspect.signature(workflow).parameters.values():
        assert parameter.default in (parameter.empty, public[parameter.name].default)


def test_volume_takes_tensors_and_gives_arrays():
    import torch

    tensor = torch.tensor(SCAN.data, requires_grad=True)
    np.testing.assert_array_equal(np.asarray(Volume(tensor, GRID)), SCAN.data, strict=True)
    assert SCAN.with_data(tensor.bfloat16()).data.dtype == np.float32
    assert np.asarray(SCAN, np.float64).dtype == np.float64
    assert not np.shares_memory(np.array(SCAN), SCAN.data)
    for data, grid in [(SCAN.to_simpleitk(), GRID), (SCAN.data * 1j, GRID), (SCAN.data, MIRRORED)]:
        with pytest.raises(InputError):
            Volume(data, grid)


def test_to_simpleitk_matches_transform_point():
    grid = apply_layout(make_texture(make_oblique_grid()), LAYOUTS[29]).grid
    shear = Affine.from_linear((1, 2, 3), [[1.1, 0.2, 0], [0, 0.9, 0.1], [-0.1, 0, 1]], (1, -2, 1))
    warp = make_smooth_warp(grid, base=shear)
    points = grid.to_world([(9, 10, 8), (11, 9, 10), (8, 8, 9)])
    for transform, sampling_grid in [
        (shear, None),
        (warp, None),
        (shear @ warp, None),
        (warp.inverse(), grid),
    ]:
        converted = transform.to_simpleitk(sampling_grid)
        mapped = [converted.TransformPoint((point * TO_LPS).tolist()) for point in points]
        np.testing.assert_allclose(mapped * TO_LPS, transform(points), atol=1e-3)
        restored = Transform.from_simpleitk(converted)
        np.testing.assert_allclose(restored(points), transform(points), atol=1e-3)
    with pytest.raises(InputError, match="grid"):
        warp.inverse().to_simpleitk()


def test_from_simpleitk_matches_centred_euler_transform():
    euler = sitk.Euler3DTransform((5, -3, 2), 0.1, -0.2, 0.3, (1, 2, 3))
    converted = Transform.from_simpleitk(euler)
    assert isinstance(converted, Affine)
    np.testing.assert_allclose(converted(INDEX * TO_LPS) * TO_LPS, euler.TransformPoint(INDEX))
    for refused in (sitk.Euler2DTransform(), np.eye(4)):
        with pytest.raises(InputError):
            Transform.from_simpleitk(refused)
