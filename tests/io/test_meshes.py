import nibabel as nib
import numpy as np
import pytest

from bregma import InputError, Mesh, read_image, read_mesh, write_mesh
from bregma.geometry import sample_volume
from bregma.io.meshes import is_mesh, write_vertex_values
from support import make_oblique_grid

MESH = Mesh(np.eye(4, 3) * 9 + 1, np.array([[0, 1, 2], [0, 3, 1], [1, 3, 2], [2, 3, 0]]))


@pytest.mark.parametrize("name", ["lh.white.surf.gii", "lh.white"])
def test_write_mesh_stores_scanner_ras(tmp_path, name):
    path = tmp_path / name
    write_mesh(MESH, path)
    nibabel_arrays = (
        nib.load(path).agg_data() if "gii" in name else nib.freesurfer.read_geometry(path)
    )
    mesh = read_mesh(path)
    for vertices, faces in (nibabel_arrays, (mesh.vertices, mesh.faces)):
        np.testing.assert_array_equal(vertices, MESH.vertices)
        np.testing.assert_array_equal(faces, MESH.faces)


def test_read_mesh_converts_surface_ras(tmp_path):
    grid = make_oblique_grid()
    header = nib.MGHImage(np.zeros(grid.shape, np.uint8), grid.affine).header
    to_scanner = header.get_vox2ras() @ np.linalg.inv(header.get_vox2ras_tkr())
    expected = nib.affines.apply_affine(to_scanner, MESH.vertices)
    axes = dict(zip(("xras", "yras", "zras"), header["Mdc"], strict=True))
    axes["cras"] = header["Pxyz_c"]
    info = {"head": [2, 0, 20], "valid": "1", "filename": "", "volume": grid.shape}
    info |= axes | {"voxelsize": grid.spacing}
    nib.freesurfer.write_geometry(tmp_path / "tumour", MESH.vertices, MESH.faces, "test", info)
    assert is_mesh(tmp_path / "tumour")
    np.testing.assert_allclose(read_mesh(tmp_path / "tumour").vertices, expected, atol=1e-4)

    meta = {
        f"VolGeom{name[0].upper()}_{letter}": str(value)
        for name, values in axes.items()
        for letter, value in zip("RAS", values, strict=True)
    }
    points = nib.gifti.GiftiDataArray(MESH.vertices.astype("f4"), "pointset", meta=meta)
    faces = nib.gifti.GiftiDataArray(MESH.faces, "triangle")
    nib.GiftiImage(darrays=[points, faces]).to_filename(tmp_path / "a.gii")
    np.testing.assert_allclose(
        read_mesh(tmp_path / "a.gii", coordinates="surface").vertices, expected, atol=1e-4
    )


def test_read_mesh_refuses_missing_volume_geometry(tmp_path):
    nib.freesurfer.write_geometry(tmp_path / "lh.pial", MESH.vertices, MESH.faces, "test")
    with pytest.raises(InputError, match=r"lh\.pial: .*position is unknown"):
        read_mesh(tmp_path / "lh.pial")


def test_read_mesh_refuses_vertex_values(tmp_path):
    write_vertex_values(np.arange(4.0), tmp_path / "rh.thickness.shape.gii")
    assert nib.load(tmp_path / "rh.thickness.shape.gii").agg_data().tolist() == [0, 1, 2, 3]
    with pytest.raises(InputError, match="expected a surface"):
        read_mesh(tmp_path / "rh.thickness.shape.gii")


def test_read_mesh_refuses_corrupt_dimensionality(tmp_path):
    write_mesh(MESH, path := tmp_path / "a.gii")
    path.write_text(path.read_text().replace('Dimensionality="2', 'Dimensionality="200'))
    with pytest.raises(InputError, match="number of dimensions is damaged"):
        read_mesh(path)


def test_read_mesh_real_white_surface_matches_labels(real_data):
    white = read_mesh(real_data / "freesurfer/surf/lh.white")
    atlas = read_image(real_data / "freesurfer/mri/aparc+aseg.mgz")
    labels = sample_volume(atlas, white.vertices, "nearest")
    in_white, in_cortex = (labels == 2).mean(), (labels // 1000 == 1).mean()
    assert in_white + in_cortex > 0.93
    assert min(in_white, in_cortex) > 0.3
