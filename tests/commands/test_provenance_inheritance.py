import shutil
from dataclasses import replace

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

import bregma
from bregma import Affine, Grid, InputError, Provenance, Verdict, Volume, read_image
from bregma.execution.run_context import open_run
from bregma.geometry.filters import downsample_volume
from support import make_oblique_grid, make_texture, run_bregma, save_volumes

SCAN = make_texture(make_oblique_grid((12, 13, 14)))


@pytest.fixture(scope="module")
def coarse_t1(t1):
    return downsample_volume(t1, 4.0)


def test_commit_stores_final_verdict_in_every_file(tmp_path):
    with open_run("test", tmp_path, inputs={}, settings={}) as run:
        run.save("a.nii.gz", SCAN)
        run.save("a.mat", Affine.rigid())
        for status in ("pass", "review"):
            run.commit(Verdict.from_reason(status, "Checked."), {})
            for name in ("a.nii.gz", "a.mat"):
                shutil.copy(tmp_path / name, tmp_path / f"copy_{name}")
            assert read_image(tmp_path / "copy_a.nii.gz").provenance.status == status
            assert bregma.read_transform(tmp_path / "copy_a.mat").provenance.status == status


def test_apply_with_failed_transform_exits_3_and_marks_output(tmp_path):
    failed = Affine.rigid().inherit_provenance(Provenance("fail"))
    bregma.write_transform(failed, transform := tmp_path / "copy.mat")
    (scan,) = save_volumes(tmp_path, scan=SCAN.inherit_provenance(Provenance(synthetic=True)))
    result, _ = run_bregma("apply", transform, scan, "-o", tmp_path / "a.nrrd")
    assert (result.exit_code, "verdict `fail`" in result.output) == (3, True)
    run_bregma("convert", tmp_path / "a.nrrd", "-o", tmp_path / "b.mgz")
    assert read_image(tmp_path / "b.mgz").provenance == Provenance("fail", synthetic=True)


def test_register_scans_inherits_from_failed_input(coarse_t1):
    failed = Provenance("fail", synthetic=True, modality="CT")
    result = bregma.register_scans(coarse_t1, replace(coarse_t1, provenance=failed))
    assert result.verdict.status == "fail"
    assert "input moving" in result.verdict.reasons[0]
    assert result.registered.provenance == failed
    assert result.transform.provenance == replace(failed, modality=None)


def test_register_with_failed_also_image_marks_only_its_copy(tmp_path, coarse_t1):
    failed = coarse_t1.inherit_provenance(Provenance("fail", synthetic=True))
    scan, other = save_volumes(tmp_path, scan=coarse_t1, other=failed)
    options = ("--also", f"labels:{other}", "--no-report", "-o", tmp_path / "out")
    _, summary = run_bregma("register", scan, scan, *options)
    assert summary["verdict"] != "fail"
    registered, copy = (tmp_path / f"out/{name}.nii.gz" for name in ("registered", "also/other"))
    assert read_image(registered).provenance == Provenance(summary["verdict"])
    assert read_image(copy).provenance == failed.provenance
    assert np.isin(read_image(copy).data, [0, *failed.data.ravel()]).all()


@pytest.mark.parametrize(("sform_code", "offset_mm"), [(2, 20), (1, 20), (4, 0)])
def test_register_output_repeats_forms_of_fixed_scan(tmp_path, coarse_t1, sform_code, offset_mm):
    image = nibabel.Nifti1Image(coarse_t1.data, None)
    image.set_qform(Affine.rigid(shift=(offset_mm, 0, 0)).matrix @ coarse_t1.grid.affine, 1)
    image.set_sform(coarse_t1.grid.affine, sform_code)
    image.to_filename(fixed := tmp_path / "fixed.nii")
    (moving,) = save_volumes(tmp_path, moving=coarse_t1)
    _, summary = run_bregma("register", fixed, moving, "--no-report", "-o", tmp_path / "out")
    output = tmp_path / "out/registered.nii.gz"
    assert nibabel.load(output).header["sform_code"] == sform_code
    np.testing.assert_allclose(nibabel.load(output).affine, nibabel.load(fixed).affine)
    assert sitk.ReadImage(output).GetOrigin() == sitk.ReadImage(fixed).GetOrigin()
    assert any("qform" in reason for reason in summary["reasons"]) == bool(offset_mm)
    assert summary["verdict"] == "review" or not offset_mm


def test_register_scans_refuses_mislabelled_unit(coarse_t1):
    in_microns = np.diag([0.001, 0.001, 0.001, 1]) @ coarse_t1.grid.affine
    with pytest.raises(InputError, match="sizes can't be those of one subject"):
        bregma.register_scans(
            coarse_t1, Volume(coarse_t1.data, Grid(coarse_t1.grid.shape, in_microns))
        )
