"""Files as other programs write them."""

import gzip
import json
import struct

import h5py
import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from fsl.data.image import Image
from fsl.transform import flirt, fnirt

import bregma
from bregma import Affine, Grid, InputError, Mesh, Provenance, Volume
from bregma.commands.apply import run_apply
from bregma.commands.convert import run_convert
from bregma.io.images import compute_input_sha256
from bregma.io.meshes import write_freesurfer_surface
from support import LPS

GRID = Grid.from_centre(
    (7, 8, 9), Affine.rigid((10, 20, 30)).matrix[:3, :3] * (2, 3, 4), (3, -4, 5)
)
IMAGE = Volume(np.arange(GRID.size, dtype=np.int16).reshape(GRID.shape), GRID)
POSE = Affine.rigid((5, -7, 9), (1.5, -2, 3))
POINTS = GRID.compute_points()


def save_nifti(path, data, affine=GRID.affine, **fields):
    image = nibabel.Nifti1Image(data, affine)
    for key, value in fields.items():
        image.header[key] = value
    image.to_filename(path)
    return path


@pytest.mark.parametrize(
    "fields", [{"intent_code": 1007, "intent_name": "Mapping"}, {"descrip": "Deformation"}]
)
def test_read_transform_spm_deformation(fields, tmp_path):
    expected = 1.1 * POINTS + (1, 2, 3)
    stored = expected.astype(np.float32)[:, :, :, None]
    stored[0] = np.nan
    transform = bregma.read_transform(save_nifti(tmp_path / "y_a.nii", stored, **fields))
    assert np.allclose(transform(POINTS), expected, atol=1e-3)


@pytest.mark.parametrize("convention", ["relative", "absolute"])
@pytest.mark.parametrize("flip", [1, -1])
def test_read_transform_fnirt_field(convention, flip, tmp_path):
    fixed_grid = GRID.crop_to_box(np.s_[::flip, :, :])
    fixed = save_nifti(tmp_path / "fixed.nii", IMAGE.data, fixed_grid.affine)
    moving = save_nifti(tmp_path / "moving.nii", IMAGE.data, POSE.matrix @ GRID.affine)
    vectors = np.random.default_rng(0).normal(2, 0.2, POINTS.shape)
    if convention == "absolute":
        vectors += Affine(Image(str(fixed)).getAffine("world", "fsl"))(fixed_grid.compute_points())
    path = save_nifti(tmp_path / "warp.nii", vectors, fixed_grid.affine, intent_code=2006)
    field = fnirt.readFnirt(str(path), Image(str(moving)), Image(str(fixed)), convention)
    points = fixed_grid.compute_points().reshape(-1, 3)
    transform = bregma.read_transform(path, moving=bregma.read_image(moving).grid)
    assert np.allclose(transform(points), field.transform(points, "world", "world"), atol=1e-3)
    with pytest.raises(InputError, match="moving image"):
        bregma.read_transform(path)


def test_read_transform_fsl_pixdim(tmp_path):
    image = nibabel.Nifti1Image(IMAGE.data, GRID.affine)
    image.header["pixdim"][1:4] = (1.8, 3.3, 4)
    image.to_filename(path := tmp_path / "scaled.nii")
    np.savetxt(tmp_path / "a.mat", POSE.matrix)
    grid, reference = bregma.read_image(path).grid, Image(str(path))
    transform = bregma.read_transform(tmp_path / "a.mat", format="fsl", fixed=grid, moving=grid)
    expected = flirt.fromFlirt(POSE.matrix, reference, reference, "world", "world")
    assert np.allclose(transform.inverse().matrix, expected, atol=1e-4)


@pytest.mark.parametrize("name", ["field.nrrd", "field.mha"])
def test_convert_slicer_field(name, tmp_path):
    vectors = np.random.default_rng(0).normal(2, 0.3, (9, 8, 7, 3))
    field = sitk.GetImageFromArray(vectors, isVector=True)
    field.CopyInformation(sitk.ReadImage(save_nifti(tmp_path / "a.nii", IMAGE.data)))
    sitk.WriteImage(field, tmp_path / name, useCompression=True)
    run_convert(tmp_path / name, tmp_path / "field.nii")
    point, signs = GRID.to_world((2.5, 3.2, 4)), LPS.diagonal()[:3]
    expected = sitk.DisplacementFieldTransform(field).TransformPoint(point * signs) * signs
    assert np.allclose(bregma.read_transform(tmp_path / "field.nii")(point), expected, atol=2e-3)


def test_read_transform_concatenated_xfm(tmp_path):
    (path := tmp_path / "a.xfm").write_text(
        "MNI Transform File\n% A comment.\nTransform_Type = Linear;\nLinear_Transform =\n"
        "2 0 0 1\n0 1 0 0\n0 0 1 0;\nTransform_Type = Linear;\nInvert_Flag = True;\n"
        "Linear_Transform =\n1 0 0 10\n0 1 0 20\n0 0 1 30;\n"
    )
    bregma.write_points(bregma.Points(np.array([[1.0, 2, 3]]), ("a",)), tmp_path / "a.tag")
    run_apply(path, tmp_path / "a.tag", tmp_path / "b.tag")
    assert np.allclose(bregma.read_points(tmp_path / "b.tag").coordinates, (-7, -18, -27))
    path.write_text("MNI Transform File\nTransform_Type = Grid_Transform;\n")
    with pytest.raises(InputError, match="Grid_Transform"):
        bregma.read_transform(path)


def test_read_image_rounded_quaternion(tmp_path):
    fields = {"quatern_b": 0.707107, "quatern_c": 0.707107, "quatern_d": 0, "qform_code": 1}
    path = save_nifti(tmp_path / "a.nii", IMAGE.data, None, **fields)
    expected = [[0, 1, 0], [1, 0, 0], [0, 0, -1]]
    assert np.allclose(bregma.read_image(path).grid.affine[:3, :3], expected, atol=1e-5)


@pytest.mark.parametrize("name", ["a.hdr", "a.img", "a.img.gz", "a.mnc.gz", "a.mgz"])
def test_read_image_container_variants(name, tmp_path):
    path = tmp_path / name
    if name == "a.mnc.gz":
        bregma.write_image(IMAGE, plain := tmp_path / "a.mnc")
        path.write_bytes(gzip.compress(plain.read_bytes()))
    elif name == "a.mgz":
        bregma.write_image(IMAGE, plain := tmp_path / "a.mgh")
        path.write_bytes(gzip.compress(struct.pack(">i", 257) + plain.read_bytes()[4:]))
    else:
        nibabel.Nifti1Pair(IMAGE.data, GRID.affine).to_filename(path)
    volume = bregma.read_image(path)
    assert np.array_equal(volume.data, IMAGE.data)
    assert volume.grid.matches(GRID)
    assert compute_input_sha256(path)


def test_read_image_oversized_gzipped_minc(tmp_path):
    """The stream ends early, so only a check before its expansion can report the size."""
    with h5py.File(plain := tmp_path / "a.mnc", "w") as file:
        image = file.create_dataset(
            "minc-2.0/image/0/image", (900,) * 3, "u1", chunks=(9, 900, 900)
        )
        image[:9] = 1
    (path := tmp_path / "a.mnc.gz").write_bytes(gzip.compress(plain.read_bytes(), 1)[:-100])
    with pytest.raises(InputError, match="declares 900 x 900 x 900 voxels"):
        bregma.read_image(path)


def test_read_image_analyze_pair(tmp_path):
    nibabel.AnalyzeImage(IMAGE.data, GRID.affine).to_filename(tmp_path / "a.img")
    with pytest.raises(InputError, match="left and right are unknown"):
        bregma.read_image(tmp_path / "a.img")


@pytest.mark.parametrize(("values", "expected"), [((1, 1), (1, 2)), ((7, 3), (7, 3))])
def test_read_labels_layered_segmentation(values, expected, tmp_path):
    layers = np.zeros((5, 5, 5, 2), np.uint8)
    layers[2, 2, 2, 0], layers[1:4, 1:4, 1:, 1] = values
    (path := tmp_path / "a.seg.nrrd").write_bytes(
        b"NRRD0004\ntype: uchar\ndimension: 4\nspace: left-posterior-superior\nsizes: 2 5 5 5\n"
        b"space directions: none (1,0,0) (0,1,0) (0,0,1)\nkinds: list domain domain domain\n"
        b"encoding: raw\nspace origin: (0,0,0)\nSegment0_LabelValue:=%d\nSegment0_Layer:=0\n"
        b"Segment1_LabelValue:=%d\nSegment1_Layer:=1\n\n" % values + layers.tobytes()
    )
    labels = np.zeros((5, 5, 5))
    labels[1:, 1:4, 1:4], labels[2, 2, 2] = expected[::-1]
    assert np.array_equal(bregma.read_labels(path).data, labels)


UNDEFINED_POINT_FILES = {
    "a.fcsv": "# CoordinateSystem = LPS\n1,1,2,3,0,0,0,1,1,1,0,AC,,,2,0\n"
    "2,0,0,0,0,0,0,1,1,1,0,PC,,,0,0\n",
    "a.csv": "label,l,p,s,defined,selected\nAC,1,2,3,1,0\nPC,0,0,0,0,1\n",
    "padded.fcsv": "# CoordinateSystem = LPS\n1, 1, 2, 3, 0, 0, 0, 1, 1, 1, 0, AC , , , 2, 0,\n"
    "2, 0, 0, 0, 0, 0, 0, 1, 1, 1, 0, PC, , , 0.0, 0.0,\n",
    "decimal.csv": "label,l,p,s,defined\nAC,1,2,3,1.0\nPC,0,0,0,0.0\n",
    "a.mrk.json": json.dumps(
        {
            "markups": [
                {
                    "controlPoints": [
                        {"label": "AC", "position": [1, 2, 3]},
                        {"label": "PC", "position": "", "positionStatus": "undefined"},
                    ]
                }
            ]
        }
    ),
}


@pytest.mark.parametrize("name", UNDEFINED_POINT_FILES)
def test_read_points_undefined_position(name, tmp_path, caplog):
    (tmp_path / name).write_text(UNDEFINED_POINT_FILES[name])
    points = bregma.read_points(tmp_path / name)
    assert (points.names, points.coordinates.tolist()) == (("AC",), [[-1, -2, 3]])
    assert "skipped: PC" in caplog.text


def test_read_points_defined_column_is_not_a_name(tmp_path):
    (tmp_path / "a.csv").write_text("l,p,s,defined\n1,2,3,1\n")
    assert bregma.read_points(tmp_path / "a.csv").names == ("",)


def test_read_points_unquoted_tag_labels(tmp_path):
    (tmp_path / "a.tag").write_text("Volumes = 1;\nPoints =\n1 2 3 AC\n4 5 6 1 2 3 P_2\n7 8 9 3;\n")
    assert bregma.read_points(tmp_path / "a.tag").names == ("AC", "P_2", "3")


OCTAHEDRON = Mesh(
    np.vstack([np.eye(3), -np.eye(3)]) * 9,
    np.array(
        [[0, 1, 2], [1, 3, 2], [3, 4, 2], [4, 0, 2], [1, 0, 5], [3, 1, 5], [4, 3, 5], [0, 4, 5]]
    ),
)


@pytest.mark.parametrize("coordinates", ["scanner", "surface"])
def test_read_mesh_ambiguous_gifti(coordinates, tmp_path):
    centre, grid = (5, -12, 3), Grid.from_centre(60, 1)
    rows = {"X": (-1, 0, 0), "Y": (0, 0, -1), "Z": (0, 1, 0), "C": centre}
    meta = {f"VolGeom{a}_{b}": str(rows[a][n]) for a in rows for n, b in enumerate("RAS")}
    expected = OCTAHEDRON.vertices + centre
    stored = expected if coordinates == "scanner" else OCTAHEDRON.vertices
    arrays = [
        nibabel.gifti.GiftiDataArray(stored.astype(np.float32), "pointset", meta=meta),
        nibabel.gifti.GiftiDataArray(OCTAHEDRON.faces, "triangle"),
    ]
    nibabel.GiftiImage(darrays=arrays).to_filename(path := tmp_path / "a.gii")
    image = Volume(np.abs(grid.compute_points() - centre).sum(axis=-1) < 9, grid)
    for options in ({"image": image}, {"coordinates": coordinates}):
        assert np.allclose(bregma.read_mesh(path, **options).vertices, expected)
    for options in ({}, {"image": image.with_data(np.zeros(grid.shape))}):
        with pytest.raises(InputError, match=r"13\.3 mm"):
            bregma.read_mesh(path, **options)


def test_read_mesh_binary_scanner_coordinates(tmp_path):
    write_freesurfer_surface(OCTAHEDRON, GRID, path := tmp_path / "lh.white")
    tags = [struct.pack(">3i", 2, flag, 20) for flag in (0, 1)]
    path.write_bytes(path.read_bytes().replace(*tags))
    assert np.allclose(bregma.read_mesh(path).vertices, OCTAHEDRON.vertices)


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.MGHImage])
def test_apply_series(kind, tmp_path):
    data = np.stack([IMAGE.data * 0, IMAGE.data, -IMAGE.data], axis=-1)
    image = kind(data, GRID.affine)
    image.header.set_zooms((*GRID.spacing, 2.5))
    image.to_filename(path := tmp_path / ("a.mgz" if kind is nibabel.MGHImage else "a.nii.gz"))
    bregma.write_transform(POSE.inherit_provenance(Provenance("review")), tmp_path / "a.tfm")
    output = tmp_path / "b.nii.gz"
    run_apply(tmp_path / "a.tfm", path, output, like=path, interpolation="linear")
    expected = bregma.resample(IMAGE, POSE, onto=GRID).data[..., None] * (0, 1, -1)
    moved = nibabel.load(output)
    assert np.allclose(moved.get_fdata(), expected, atol=0.01)
    assert moved.header.get_zooms()[3] == 2.5
    assert b"review" in moved.header.extensions[0].content


def test_save_extras_series(tmp_path):
    from bregma.execution.additional_images import (
        name_additional_inputs,
        read_additional_images,
        save_additional_images,
    )
    from bregma.execution.run_context import open_run
    from bregma.verdict import Verdict

    labels = np.stack([IMAGE.data // 100, IMAGE.data // 100 * 300], axis=-1)
    paths = [save_nifti(tmp_path / "a.nii", labels)]
    with open_run(
        "register", tmp_path / "out", inputs=name_additional_inputs(paths), settings={}
    ) as run:
        save_additional_images(run, read_additional_images(run, paths), Affine(np.eye(4)), GRID)
        run.commit(Verdict.from_reason("fail", "A reason."), {})
    moved = nibabel.load(tmp_path / "out/also/a.nii.gz")
    assert np.array_equal(moved.dataobj, labels)
    assert b"FAILED" in moved.header["descrip"].item()
