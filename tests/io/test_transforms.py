import re
import shutil
import subprocess
from itertools import product

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from fsl.data.image import Image
from fsl.transform import flirt
from nitransforms.io import lta

from bregma import (
    Affine,
    Grid,
    InputError,
    read_image,
    read_transform,
    resample,
    write_image,
    write_transform,
)
from support import (
    compute_mean_distance,
    make_oblique_grid,
    make_smooth_warp,
    make_texture,
    to_sitk,
)

GRIDS = {
    "RAS": Grid.from_centre((20, 24, 18), (1, 1.5, 2), (3, -4, 5)),
    "LAS": Grid.from_centre((21, 22, 19), (-1.2, 1.5, 2), (-2, 4, 1)),
    "LPS": Grid.from_centre((22, 23, 17), (-1, -1.3, 2.2), (1, -2, 6)),
    "oblique": make_oblique_grid(),
}
PAIRS = pytest.mark.parametrize(("fixed", "moving"), list(product(GRIDS, repeat=2)))
AFFINE = Affine.rigid((5, -8, 11), (2, -1, 3)) @ Affine.from_linear(
    (0, 0, 0), np.diag([1.1, 0.9, 1])
)
POINTS = np.random.default_rng(0).uniform(-5, 5, (30, 3)) + GRIDS["oblique"].centre
FLIP = np.array([-1.0, -1.0, 1.0])
EULER = sitk.Euler3DTransform((10, -20, 5), 0.1, -0.2, 0.3, (1, 2, 3))
VERSOR = sitk.VersorRigid3DTransform((0, 0.6, 0.8), 0.4, (3, 2, 1), (-7, 8, 9))


def wrap_itk_transform(transform):
    return lambda points: np.array([transform.TransformPoint(p * FLIP) for p in points]) * FLIP


def write_scans(directory, fixed, moving):
    paths = directory / "fixed.nii", directory / "moving.nii"
    for path, name in zip(paths, (fixed, moving), strict=True):
        write_image(make_texture(GRIDS[name]), path)
    return *map(str, paths), {"fixed": GRIDS[fixed], "moving": GRIDS[moving]}


@pytest.mark.parametrize("suffix", [".mat", ".txt", ".tfm", ".h5"])
def test_write_transform_linear_is_read_by_itk(tmp_path, suffix):
    write_transform(AFFINE, tmp_path / f"a{suffix}")
    reference = wrap_itk_transform(sitk.ReadTransform(tmp_path / f"a{suffix}"))
    assert compute_mean_distance(reference, AFFINE, POINTS) < 1e-9


@pytest.mark.parametrize("suffix", [".mat", ".txt", ".h5"])
@pytest.mark.parametrize("reference", [EULER, VERSOR, sitk.TranslationTransform(3, (1, 2, 3))])
def test_read_transform_itk_linear_with_any_name(tmp_path, suffix, reference):
    sitk.WriteTransform(reference, tmp_path / f"a{suffix}")
    actual = read_transform((tmp_path / f"a{suffix}").rename(tmp_path / "é b.MAT"))
    assert isinstance(actual, Affine)
    assert compute_mean_distance(actual, wrap_itk_transform(reference), POINTS) < 1e-9


def test_read_transform_itk_text_with_bom_and_crlf(tmp_path):
    write_transform(AFFINE, tmp_path / "a.tfm")
    text = (tmp_path / "a.tfm").read_text()
    (tmp_path / "a.tfm").write_text(text, "utf-8-sig", newline="\r\n")
    np.testing.assert_allclose(read_transform(tmp_path / "a.tfm").matrix, AFFINE.matrix)


@pytest.mark.parametrize("suffix", [".h5", ".tfm"])
def test_read_transform_composite_of_splines_and_fields(tmp_path, suffix):
    domain = to_sitk(make_texture(GRIDS["oblique"].pad_by_margin(20)))
    spline = sitk.BSplineTransformInitializer(domain, (3, 3, 3))
    spline.SetParameters(np.random.default_rng(0).normal(0, 4, spline.GetNumberOfParameters()))
    write_transform(make_smooth_warp(GRIDS["LAS"].pad_by_margin(20)), tmp_path / "field.nii")
    field = sitk.ReadImage(tmp_path / "field.nii", sitk.sitkVectorFloat64)
    for first in (VERSOR, spline, sitk.DisplacementFieldTransform(field)):
        reference = sitk.CompositeTransform([EULER, first])
        sitk.WriteTransform(reference, path := tmp_path / f"a{suffix}")
        assert (
            compute_mean_distance(read_transform(path), wrap_itk_transform(reference), POINTS)
            < 0.01
        )


@pytest.mark.parametrize("name", GRIDS)
def test_write_transform_field_includes_affine_part(tmp_path, name):
    warp = make_smooth_warp(GRIDS[name].pad_by_margin(8), base=AFFINE)
    write_transform(warp, tmp_path / "bregma.nii.gz")
    header = nib.load(tmp_path / "bregma.nii.gz").header
    assert (header.get_data_shape()[3:], header["intent_code"]) == ((1, 3), 1007)
    field = sitk.ReadImage(tmp_path / "bregma.nii.gz", sitk.sitkVectorFloat64)
    sitk.WriteImage(field, tmp_path / "itk.nii.gz")
    assert (
        compute_mean_distance(
            wrap_itk_transform(sitk.DisplacementFieldTransform(field)), warp, POINTS
        )
        < 5e-4
    )
    assert compute_mean_distance(read_transform(tmp_path / "itk.nii.gz"), warp, POINTS) < 5e-4


def test_read_transform_intent_1006_matches_itk(tmp_path):
    warp = make_smooth_warp(GRIDS["oblique"])
    image = nib.Nifti1Image(warp.vectors[:, :, :, None], warp.grid.affine)
    image.header.set_intent(1006)
    image.to_filename(tmp_path / "a.nii")
    field = sitk.ReadImage(tmp_path / "a.nii", sitk.sitkVectorFloat64)
    reference = wrap_itk_transform(sitk.DisplacementFieldTransform(field))
    assert compute_mean_distance(read_transform(tmp_path / "a.nii"), reference, POINTS) < 1e-4


@PAIRS
def test_write_transform_fsl_matches_fslpy(tmp_path, fixed, moving):
    fixed, moving, grids = write_scans(tmp_path, fixed, moving)
    path = tmp_path / "flirt.mat"
    write_transform(AFFINE, path, format="fsl", **grids)
    images = Image(moving), Image(fixed), "world", "world"
    reference = flirt.fromFlirt(flirt.readFlirt(path), *images)
    np.testing.assert_allclose(reference, AFFINE.inverse().matrix, atol=1e-4)
    flirt.writeFlirt(flirt.toFlirt(AFFINE.inverse().matrix, *images), path)
    actual = read_transform(path, format="fsl", **grids)
    np.testing.assert_allclose(actual.matrix, AFFINE.matrix, atol=1e-4)


@PAIRS
def test_write_transform_lta_matches_nitransforms(tmp_path, fixed, moving):
    write_transform(AFFINE, tmp_path / "a.lta", fixed=GRIDS[fixed], moving=GRIDS[moving])
    reference = lta.FSLinearTransformArray.from_filename(tmp_path / "a.lta")
    np.testing.assert_allclose(reference.to_ras()[0], AFFINE.matrix, atol=1e-4)
    for role, name in (("src", moving), ("dst", fixed)):
        geometry = lta.VolumeGeometry(reference["xforms"][0][role])
        np.testing.assert_allclose(geometry.as_affine(), GRIDS[name].affine, atol=1e-4)

    lines = (tmp_path / "a.lta").read_text().splitlines()
    voxels = GRIDS[fixed].inverse_affine @ AFFINE.inverse().matrix @ GRIDS[moving].affine
    rows = [" ".join(map(str, row)) for row in voxels]
    (tmp_path / "b.lta").write_text("\n".join(["type      = 0", *lines[1:5], *rows, *lines[9:]]))
    for name in ("a.lta", "b.lta"):
        np.testing.assert_allclose(read_transform(tmp_path / name).matrix, AFFINE.matrix, atol=1e-8)


def test_write_transform_niftyreg_matrix_is_unchanged(tmp_path):
    write_transform(AFFINE, tmp_path / "a.txt", format="niftyreg")
    np.testing.assert_allclose(np.loadtxt(tmp_path / "a.txt"), AFFINE.matrix)
    actual = read_transform(tmp_path / "a.txt", format="niftyreg")
    np.testing.assert_allclose(actual.matrix, AFFINE.matrix)


@pytest.mark.skipif(not shutil.which("reg_resample"), reason="NiftyReg is not installed")
@PAIRS
def test_write_transform_niftyreg_resampling_matches(tmp_path, fixed, moving):
    fixed, moving, grids = write_scans(tmp_path, fixed, moving)
    write_transform(AFFINE, tmp_path / "a.txt", format="niftyreg")
    for command in (
        ["reg_resample", "-flo", moving, "-trans", "a.txt", "-res", "out.nii", "-inter", "1"],
        ["reg_transform", "-def", "a.txt", "positions.nii"],
        ["reg_transform", "-disp", "a.txt", "displacements.nii"],
    ):
        subprocess.run([*command, "-ref", fixed], cwd=tmp_path, check=True, capture_output=True)
    actual = resample(read_image(moving), AFFINE, onto=grids["fixed"], antialias=False).data
    assert np.median(np.abs(read_image(tmp_path / "out.nii").data - actual)[actual > 0]) < 0.01
    for name in ("positions.nii", "displacements.nii"):
        assert compute_mean_distance(read_transform(tmp_path / name), AFFINE, POINTS) < 1e-3


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("1 0 0 0\n0 1 0 0\n0 0 1 0\n0 0 0 1", {}, "FSL's or NiftyReg's"),
        ("1 0 0 0\n0 1 0 0\n0 0 1 0\n0 0 0 1", {"format": "fsl"}, "both images"),
        ("1 0 0 0\n0 1 0 0\n0 0 0 0\n0 0 0 1", {"format": "niftyreg"}, "singular"),
        ("1 0 0 0\n0 1 0 0\n0 0 1 nan\n0 0 0 1", {"format": "niftyreg"}, "finite"),
        ("1 0 0 0\n0 1 0 0", {"format": "niftyreg"}, "not an ITK"),
        ("", {}, "not an ITK"),
        ("type = 1\nnxforms = 1\n1 4 4\n1 0 0", {}, "one 4 x 4 matrix"),
        ("#Insight Transform File V1.0", {"format": "fsl"}, "received itk"),
    ],
)
def test_read_transform_refuses_invalid_or_ambiguous_file(tmp_path, text, options, cause):
    (tmp_path / "a.mat").write_text(text)
    with pytest.raises(InputError, match=f"a.mat: .*{cause}"):
        read_transform(tmp_path / "a.mat", **options)


@pytest.mark.parametrize("suffix", [".mat", ".tfm", ".h5"])
def test_read_transform_refuses_truncated_itk_file(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    write_transform(AFFINE, path)
    contents = path.read_bytes()
    for length in range(1, len(contents) - len("0.0\n"), len(contents) // 40):
        path.write_bytes(contents[:length])
        with pytest.raises(InputError, match=path.name):
            read_transform(path)


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda text: text.replace("\nFixed", " 7" * 5000 + "\nFixed"), "received 5012"),
        (lambda text: text.replace("FixedParameters: 0.0", "FixedParameters:"), "2 fixed"),
        (lambda text: text.replace("FixedParameters: 0.0", "FixedParameters: nan"), "not finite"),
        (lambda text: text + "Parameters: 1 2 3", "2 lines of Parameters"),
        (lambda text: text + text, "2 transforms, but isn't a composite"),
        (lambda text: text.replace("3_3", "2_2"), "expected a 3D transform"),
    ],
)
def test_read_transform_refuses_parameters_that_itk_misreads(tmp_path, corrupt, cause):
    write_transform(AFFINE, path := tmp_path / "a.tfm")
    path.write_text(corrupt(path.read_text()))
    with pytest.raises(InputError, match=f"a.tfm: .*{cause}"):
        read_transform(path)


def test_read_transform_lta_volumes_reordered_or_incomplete(tmp_path):
    write_transform(AFFINE, path := tmp_path / "a.lta", fixed=GRIDS["LAS"], moving=GRIDS["RAS"])
    head, src, dst = re.split("(?=src |dst )", path.read_text().replace("type = 1", "type = 0"))
    path.write_text(head + src + dst)
    expected = read_transform(path)
    path.write_text(head + dst + src)
    np.testing.assert_array_equal(read_transform(path).matrix, expected.matrix)
    path.write_text(head + src + re.sub("cras.*", "cras = 5", dst))
    with pytest.raises(InputError, match="three numbers as a volume's cras"):
        read_transform(path)


def test_read_transform_refuses_field_of_other_format(tmp_path):
    write_transform(make_smooth_warp(GRIDS["RAS"]), tmp_path / "a.nii")
    with pytest.raises(InputError, match="expected the niftyreg format, received itk"):
        read_transform(tmp_path / "a.nii", format="niftyreg")


def test_read_transform_and_write_transform_refuse_wrong_kind(tmp_path):
    write_image(make_texture(GRIDS["RAS"]), tmp_path / "a.nii")
    with pytest.raises(InputError, match="expected a displacement field"):
        read_transform(tmp_path / "a.nii")
    with pytest.raises(InputError, match="not linear"):
        write_transform(make_smooth_warp(GRIDS["RAS"]), tmp_path / "a.mat")


@pytest.mark.parametrize("is_inverse", [False, True])
def test_write_transform_in_slabs_matches_every_voxel(is_inverse, tmp_path, monkeypatch):
    monkeypatch.setattr("bregma.io.nifti._FIELD_SLAB_VOXEL_COUNT", 3 * 7 * 8)
    grid = make_oblique_grid((7, 8, 10))
    warp = make_smooth_warp(grid, amplitude=1, base=Affine.rigid((5, 9, -4), (1, 2, 3)))
    transform, points = warp.inverse() if is_inverse else warp, grid.compute_points()
    write_transform(transform, path := tmp_path / "field.nii.gz", fixed=grid)
    np.testing.assert_allclose(read_transform(path)(points), transform(points), atol=2e-3)
    assert list(tmp_path.iterdir()) == [path]
