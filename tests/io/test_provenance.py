import json
import shutil
from dataclasses import replace

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from nitransforms.io.itk import ITKLinearTransform, ITKLinearTransformArray
from scipy.io import loadmat

import bregma
from bregma import Affine, InputError, Mesh, Points, Provenance, read_image, write_image
from bregma.io.files import compute_sha256
from support import make_oblique_grid, make_smooth_warp, make_texture, to_sitk_affine

FAILED = Provenance(
    "fail", True, True, None, frozenset(["a1" * 32, "b2" * 32]), frozenset(["00ff", "1234"])
)
SCAN = make_texture(make_oblique_grid((12, 13, 14)))
POSE = Affine.rigid((5, 10, -8), (1, -2, 2))
POINTS = Points(np.eye(3), ("AC", "PC", ""))
MESH = Mesh(np.eye(3), np.array([[0, 1, 2]]))
IMAGE_SUFFIXES = ["nii", "nii.gz", "mgz", "mgh", "nrrd", "mha", "mnc"]


@pytest.mark.parametrize("suffix", IMAGE_SUFFIXES)
def test_write_image_stores_provenance(tmp_path, suffix):
    hashes = frozenset(f"{index:064x}" for index in range(12))
    expected = replace(FAILED, modality="CT", source_hashes=hashes)
    write_image(replace(SCAN, provenance=expected), path := tmp_path / f"a.{suffix}")
    assert read_image(path).provenance == expected
    if suffix in ("nii", "nii.gz", "nrrd", "mha"):
        np.testing.assert_array_equal(sitk.GetArrayFromImage(sitk.ReadImage(path)).T, SCAN.data)
    if suffix not in ("nrrd", "mha"):
        np.testing.assert_array_equal(nibabel.load(path).get_fdata(), SCAN.data)


@pytest.mark.parametrize(
    ("name", "format"),
    [(f"a.{suffix}", None) for suffix in ("mat", "tfm", "txt", "h5", "lta", "nii.gz")]
    + [("a.mat", "fsl"), ("a.txt", "niftyreg")],
)
def test_write_transform_stores_provenance(tmp_path, name, format):
    options = {"format": format, "fixed": SCAN.grid, "moving": SCAN.grid}
    bregma.write_transform(POSE.inherit_provenance(FAILED), tmp_path / name, **options)
    transform = bregma.read_transform(tmp_path / name, **options)
    np.testing.assert_allclose(transform(SCAN.grid.corners), POSE(SCAN.grid.corners), atol=2e-3)
    stored = transform.inverse().provenance
    assert replace(stored, source_hashes=FAILED.source_hashes) == FAILED
    assert [stored.has_source(digits * 32) for digits in ("a1", "b2", "c3")] == [True, True, False]


@pytest.mark.parametrize("suffix", ["mat", "tfm", "h5"])
def test_write_transform_with_provenance_is_read_by_itk(tmp_path, suffix):
    bregma.write_transform(POSE.inherit_provenance(FAILED), path := tmp_path / f"a.{suffix}")
    expected = to_sitk_affine(POSE)
    assert sitk.ReadTransform(path).TransformPoint((9, 8, 7)) == expected.TransformPoint((9, 8, 7))
    if suffix == "mat":
        assert set(loadmat(path)) == {"AffineTransform_double_3_3", "fixed"}
    if suffix != "h5":
        reader = ITKLinearTransform if suffix == "mat" else ITKLinearTransformArray
        matrix = np.squeeze(reader.from_filename(path).to_ras())
        np.testing.assert_allclose(matrix, POSE.matrix, atol=1e-5)


@pytest.mark.parametrize("suffix", ["tag", "fcsv", "mrk.json", "csv", "tsv"])
def test_write_points_stores_provenance(tmp_path, suffix):
    bregma.write_points(POINTS.inherit_provenance(FAILED), tmp_path / f"a.{suffix}")
    points = bregma.read_points(tmp_path / f"a.{suffix}")
    assert (points.provenance, points.names) == (FAILED, POINTS.names)
    np.testing.assert_array_equal(points.coordinates, POINTS.coordinates)


@pytest.mark.parametrize("name", ["a.gii", "lh.white"])
def test_write_mesh_stores_provenance(tmp_path, name):
    bregma.write_mesh(MESH.inherit_provenance(FAILED), tmp_path / name)
    assert bregma.read_mesh(tmp_path / name).provenance == FAILED


@pytest.mark.parametrize("item", [SCAN, POINTS, MESH])
def test_apply_transform_inherits_provenance(item):
    transform = POSE @ make_smooth_warp(SCAN.grid).inherit_provenance(FAILED).inverse()
    reviewed = item.inherit_provenance(Provenance("review"))
    assert bregma.apply_transform(transform, reviewed, onto=SCAN.grid).provenance == FAILED


def test_read_image_refuses_damaged_record(tmp_path):
    write_image(SCAN.inherit_provenance(FAILED), path := tmp_path / "a.nii")
    path.write_bytes(path.read_bytes().replace(b"verdict=fail", b"verdict=fXil"))
    with pytest.raises(InputError, match=r"a\.nii: the provenance record is damaged"):
        read_image(path)


@pytest.mark.parametrize(("command", "status"), [("register", "fail"), ("demo", None)])
def test_read_image_recognises_result_of_first_release(tmp_path, command, status):
    image = nibabel.Nifti1Image(SCAN.data, SCAN.grid.affine)
    image.header["descrip"] = "SYNTHETIC in the whole sweep. Not a scan"
    image.to_filename(tmp_path / "a.nii")
    bregma.write_transform(POSE, tmp_path / "a.mat")
    files = {name: compute_sha256(tmp_path / name) for name in ("a.nii", "a.mat")}
    summary = {"command": command, "verdict": "fail", "inputs": {}, "files": files}
    summary |= {"format": "bregma-summary", "format_version": 1}
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    assert read_image(tmp_path / "a.nii").provenance == Provenance(status, synthetic=True)
    assert bregma.read_transform(tmp_path / "a.mat").provenance.status == status
    unlisted = shutil.copy(tmp_path / "a.nii", tmp_path / "b.nii")
    assert read_image(unlisted).provenance == Provenance(synthetic=True)
