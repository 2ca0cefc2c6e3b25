import sys
from pathlib import Path
from typing import get_origin

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from typer.testing import CliRunner

import bregma
from bregma import Affine, Mesh, Points, read_image, read_mesh, read_points, read_transform
from bregma.cli.main import app
from bregma.workflows.apply import is_label_map
from support import (
    compute_mean_distance,
    make_oblique_grid,
    make_smooth_warp,
    make_texture,
    to_sitk,
    to_sitk_affine,
)

FIXED = make_texture(make_oblique_grid((20, 20, 20), (1, 1, 1), (0, 10, 0)))
MOVING = make_texture(make_oblique_grid((40, 40, 40), (-1, 1, 1.2)), seed=1)
LABELS = MOVING.with_data(np.float32([0, 10, 200])[np.digitize(MOVING.data, [85, 115])])
RIGID = Affine.rigid((5, 10, -8), (1, -2, 2), FIXED.grid.centre)
WARP = make_smooth_warp(FIXED.grid, base=RIGID)
POINTS = FIXED.grid.centre + np.eye(3) * 4


@pytest.fixture(autouse=True)
def _input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, volume in {"fixed": FIXED, "moving": MOVING, "labels": LABELS}.items():
        bregma.write_image(volume, f"{name}.nii")
    bregma.write_transform(RIGID, "rigid.mat")
    bregma.write_transform(WARP, "warp.nii")


def run_cli(command_line, status=0):
    result = CliRunner().invoke(app, command_line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_apply_matches_itk_resampling():
    run_cli("apply rigid.mat moving.nii --like fixed.nii -o out.nrrd")
    expected = sitk.Resample(to_sitk(MOVING), to_sitk(FIXED), to_sitk_affine(RIGID))
    np.testing.assert_allclose(
        read_image("out.nrrd").data, sitk.GetArrayFromImage(expected).T, 1e-4
    )


def test_apply_uses_field_grid_and_preserves_labels():
    assert "label map" in run_cli("apply warp.nii labels.nii -o out.nii")
    resampled = read_image("out.nii")
    assert resampled.grid.matches(FIXED.grid)
    assert (resampled.data.dtype, np.unique(resampled.data).tolist()) == (np.uint8, [0, 10, 200])
    run_cli("apply warp.nii labels.nii -o out.nii --interpolation linear")
    assert len(np.unique(read_image("out.nii").data)) > 100


def test_apply_changes_only_header_for_rigid_transform():
    run_cli("apply rigid.mat moving.nii -o out.nii")
    resampled = read_image("out.nii")
    np.testing.assert_array_equal(resampled.data, MOVING.data)
    np.testing.assert_allclose(RIGID(resampled.grid.corners), MOVING.grid.corners, atol=1e-4)


def test_apply_maps_points_and_meshes_to_fixed_space():
    bregma.write_points(Points(WARP(POINTS)), "moving.fcsv")
    bregma.write_mesh(Mesh(WARP(POINTS), np.array([[0, 1, 2]])), "moving.gii")
    run_cli("apply warp.nii moving.fcsv -o fixed.tag")
    run_cli("apply warp.nii moving.gii -o fixed.gii")
    run_cli("apply warp.nii fixed.tag -o back.csv --inverse")
    np.testing.assert_allclose(read_points("fixed.tag").coordinates, POINTS, atol=0.01)
    np.testing.assert_allclose(read_mesh("fixed.gii").vertices, POINTS, atol=0.01)
    np.testing.assert_allclose(read_points("back.csv").coordinates, WARP(POINTS), atol=0.01)


def test_convert_round_trips_every_transform_format():
    images = "--fixed fixed.nii --moving moving.nii"
    run_cli(f"convert rigid.mat -o flirt.mat --to fsl {images}")
    run_cli(f"convert flirt.mat -o a.lta --from fsl {images}")
    run_cli("convert a.lta -o aladin.txt --to niftyreg")
    run_cli("convert aladin.txt -o field.nii --from niftyreg --fixed fixed.nii")
    run_cli("convert field.nii -o field.nii.gz")
    assert compute_mean_distance(read_transform("field.nii.gz"), RIGID, POINTS) < 1e-3
    for arguments in ("moving.nii --like fixed.nii", "fixed.nii --like moving.nii --inverse"):
        run_cli(f"apply rigid.mat {arguments} -o itk.nii")
        run_cli(f"apply flirt.mat {arguments} -o fsl.nii --from fsl")
        assert np.abs(read_image("itk.nii").data - read_image("fsl.nii").data).mean() < 0.05


@pytest.mark.parametrize("values", [(0, 2.2, 3.9), (0, 0.988, 1.976), (0, 2**24 + 1, 2**24 + 2)])
@pytest.mark.parametrize("suffix", ["nii", "mgz", "nrrd", "mha", "mnc"])
def test_convert_keeps_regional_values(values, suffix):
    dtype = np.float64 if values[1] > 100 else np.float32
    data = np.array(values, dtype)[np.digitize(MOVING.data, [85, 115])]
    bregma.write_image(
        MOVING.with_data(data.astype(np.int32) if suffix == "mnc" else data), "a.nii"
    )
    run_cli(f"convert a.nii -o out.{suffix}")
    np.testing.assert_array_equal(read_image(f"out.{suffix}").data, read_image("a.nii").data)


def test_apply_keeps_regional_values():
    values = np.float32([2.2, 3.9, 5.1])
    bregma.write_image(MOVING.with_data(values[np.digitize(MOVING.data, [85, 115])]), "map.nii")
    run_cli("apply warp.nii map.nii -o out.nii")
    np.testing.assert_array_equal(np.unique(read_image("out.nii").data), values)


def test_apply_asks_if_voxel_kind_is_ambiguous():
    shells = np.linalg.norm(np.indices(MOVING.grid.shape), axis=0) // 3
    bregma.write_image(MOVING.with_data(shells), "shells.nii")
    assert "--interpolation label" in run_cli("apply warp.nii shells.nii -o out.nii", status=2)
    run_cli("apply warp.nii shells.nii -o out.nii --interpolation label")
    run_cli("apply rigid.mat shells.nii -o out.nii")  # Nothing is interpolated.
    assert "labels:shells.nii" in run_cli("register fixed.nii moving.nii --also shells.nii -o r", 2)


@pytest.mark.parametrize("direction", ["", "--inverse"])
def test_apply_notes_point_outside_field(direction):
    bregma.write_points(Points(POINTS), "near.tag")
    bregma.write_points(Points(np.vstack([POINTS, POINTS[0] + 200])), "far.tag")
    assert "outside" not in run_cli(f"apply warp.nii near.tag -o out.tag {direction}")
    assert "1 of 4 points" in run_cli(f"apply warp.nii far.tag -o out.tag {direction}")
    assert "outside" not in run_cli(f"apply rigid.mat far.tag -o out.tag {direction}")


def test_convert_refuses_windows_1252_point_name():
    Path("points.csv").write_bytes("label,r,a,s\nTête,1,2,3\n".encode("cp1252"))
    assert "not valid UTF-8" in run_cli("convert points.csv -o out.tag", status=2)


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("Failed to allocate memory")])
def test_convert_reports_out_of_memory(monkeypatch, error):
    def fail_allocation(path):
        raise error

    monkeypatch.setattr("bregma.io.nifti.read_volume", fail_allocation)
    assert "Error: out of memory" in run_cli("convert moving.nii -o out.nii", status=2)


@pytest.mark.parametrize("command", ["convert", "apply rigid.mat"])
@pytest.mark.parametrize(
    ("text", "expected_description"), [("SYNTHETIC: simri", "SYNTHETIC"), ("Jane Doe", "")]
)
def test_apply_and_convert_copy_only_synthetic_mark(command, text, expected_description):
    bregma.write_image(MOVING, "marked.nii", description=text)
    run_cli(f"{command} marked.nii -o out.nii")
    assert nibabel.load("out.nii").header["descrip"].item().decode() == expected_description


def test_apply_logs_notes_on_output_grid():
    image = nibabel.Nifti1Image(FIXED.data, FIXED.grid.affine)
    image.set_qform(np.eye(4), 1, update_affine=False)
    image.to_filename("odd.nii")
    output = run_cli("apply rigid.mat moving.nii --like odd.nii -o out.nii")
    assert "odd.nii: Its qform and sform disagree" in output
    run_cli("apply rigid.mat odd.nii -o out.nii")
    assert read_image("out.nii").provenance.status == "review"


@pytest.mark.parametrize(
    ("command_line", "cause"),
    [
        ("convert absent.nii -o out.nii", "absent.nii: no such file"),
        (f"convert {sys.executable} -o out.nii", "expected DICOM, or a name that ends in"),
        ("convert fixed.nii -o fixed.nii", "would replace an input"),
        ("convert fixed.nii -o fixed.nii/a.nii", "can't write in"),
        ("convert rigid.mat -o out.mat --to fsl", "both images"),
        ("apply warp.nii fixed.nii --inverse -o out.nii", "--like"),
        ("apply moving.nii warp.nii -o out.nii", "warp.nii: expected one 3D image"),
    ],
)
def test_cli_exits_2_and_writes_nothing_on_invalid_input(tmp_path, command_line, cause):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert cause in run_cli(command_line, status=2)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_is_label_map_distinguishes_labels_from_intensities():
    blocks = np.random.default_rng(0).permutation(125).reshape(5, 5, 5)
    atlas = np.kron(blocks, np.ones((8, 8, 8)))
    scan = np.where(LABELS.data > 10, np.rint(MOVING.data), -1024).astype(np.int16)
    probability = np.clip(MOVING.data - 100, 0, 1)
    verdicts = [is_label_map(MOVING.with_data(data)) for data in (atlas, scan, probability)]
    assert verdicts == [True, False, False]


def test_public_api_resolves_every_name():
    for name in bregma.__all__:
        value = getattr(bregma, name)
        is_type_alias = get_origin(value) is not None
        assert is_type_alias or value.__name__ == name
