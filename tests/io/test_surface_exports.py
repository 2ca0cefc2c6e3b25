import nibabel
import numpy as np
import pytest
from nibabel import freesurfer
from nibabel.affines import apply_affine

import bregma
from bregma.commands.convert import run_convert
from cortex_support import build_sphere_mesh
from fsaverage_support import build_fsaverage_cortex


def test_convert_writes_stl_and_vtk_in_lps(tmp_path):
    mesh = build_sphere_mesh(10, level=1, centre=(-30, 20, 5)).inherit_provenance(
        bregma.Provenance("fail")
    )
    bregma.write_mesh(mesh, tmp_path / "lh.gii")
    for name in ("lh.stl", "lh.vtk"):
        run_convert(tmp_path / "lh.gii", tmp_path / name)
    stl, vtk = ((tmp_path / name).read_bytes() for name in ("lh.stl", "lh.vtk"))
    for header in (stl[:80], vtk.split(b"\n")[1]):
        assert header.strip() == b"FAILED CHECK Bregma output. SPACE=LPS"
    records = np.frombuffer(stl, [("vectors", "<f4", (4, 3)), ("", "<u2")], offset=84)["vectors"]
    assert records[:, 1:].mean(axis=(0, 1)) == pytest.approx((30, -20, 5), abs=1e-3)
    assert ((records[:, 0] * (records[:, 1] - (30, -20, 5))).sum(axis=1) > 0).all()
    points = np.frombuffer(vtk.partition(b"POINTS 42 float\n")[2], ">f4", 126).reshape(-1, 3)
    faces = np.frombuffer(vtk.partition(b"POLYGONS 80 320\n")[2], ">i4", 320).reshape(-1, 4)
    np.testing.assert_array_equal(points[faces[:, 1:]], records[:, 1:])
    with pytest.raises(bregma.InputError, match="output formats"):
        run_convert(tmp_path / "lh.stl", tmp_path / "back.gii")


def test_write_freesurfer_subject_aligns_surfaces_with_volumes(tmp_path):
    cortex = build_fsaverage_cortex()[0]
    bregma.write_freesurfer_subject(cortex, cortex.brain.image, tmp_path)
    t1, aparc = (nibabel.load(tmp_path / f"mri/{name}.mgz") for name in ("T1", "aparc+aseg"))
    to_index = np.linalg.inv(t1.header.get_vox2ras_tkr())
    for hemisphere, offset in zip(cortex.hemispheres, (1000, 2000), strict=True):
        side = hemisphere.side
        vertices = freesurfer.read_geometry(tmp_path / f"surf/{side}.midthickness")[0]
        indices = apply_affine(to_index, vertices)
        np.testing.assert_allclose(
            apply_affine(t1.affine, indices), hemisphere.midthickness_vertices, atol=1e-3
        )
        labels, _, names = freesurfer.read_annot(tmp_path / f"label/{side}.aparc.annot")
        voxel_labels = np.asarray(aparc.dataobj)[tuple(np.rint(indices).astype(int).T)]
        assert np.mean(voxel_labels[labels == names.index(b"precentral")] == offset + 24) > 0.9
        cortex_indices = freesurfer.read_label(tmp_path / f"label/{side}.cortex.label")
        np.testing.assert_array_equal(cortex_indices, np.flatnonzero(hemisphere.cortex))
        thickness = freesurfer.read_morph_data(tmp_path / f"surf/{side}.thickness")
        np.testing.assert_array_equal(thickness, hemisphere.thickness)
    white = bregma.read_mesh(tmp_path / "surf/rh.white")
    np.testing.assert_allclose(white.vertices, cortex.hemispheres[1].white.vertices, atol=1e-3)
    assert white.provenance.status == "review"
    assert np.median(np.asarray(t1.dataobj)[np.asarray(aparc.dataobj) == 2]) == 110
    with pytest.raises(bregma.InputError, match="empty directory"):
        bregma.write_freesurfer_subject(cortex, cortex.brain.image, tmp_path)
