import gzip
import os
import re
import tracemalloc
import zlib

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from bregma import Affine, Grid, InputError, Volume, read_image, read_labels, write_image
from bregma.io.images import compute_input_sha256
from support import LAYOUTS, apply_layout, make_oblique_grid, make_texture, to_sitk

SUFFIXES = [".nii", ".nii.gz", ".mgz", ".mgh", ".nrrd", ".mha", ".mnc"]
SCAN = make_texture(make_oblique_grid((7, 8, 9)))
AFFINE = SCAN.grid.affine
SHEAR = Affine.from_linear((0, 0, 0), np.tri(3))
SHEARED = Volume(SCAN.data, Grid(SCAN.grid.shape, SHEAR.matrix @ AFFINE))


def assert_volumes_equal(first, second):
    first, second = first.to_ras_layout(), second.to_ras_layout()
    assert first.grid.matches(second.grid)
    np.testing.assert_allclose(first.data, second.data, rtol=1e-6)


def write_nifti(path, data=SCAN.data, *, sform=AFFINE, qform=AFFINE, **fields):
    """Write a NIfTI file with exactly these header fields, which nibabel would normalise."""
    header = nib.Nifti1Header()
    header.set_data_shape(data.shape)
    header.set_data_dtype(data.dtype)
    header.set_sform(sform, int(sform is not None))
    header.set_qform(qform, int(qform is not None))
    for name, value in ({"vox_offset": 352} | fields).items():
        header[name] = value
    path.write_bytes(header.binaryblock + bytes(4) + data.tobytes("F"))
    return path


def write_nrrd(path, *fields):
    lines = ["NRRD0004", "type: float", "dimension: 3", "sizes: 7 8 9", "endian: little"]
    header = "\n".join([*lines, "encoding: raw", *fields, "", ""])
    path.write_bytes(header.encode() + SCAN.data.tobytes("F"))
    return path


def read_with_reference_library(path):
    if path.suffix in (".nrrd", ".mha"):
        image = sitk.ReadImage(path)
        corners = [image.TransformIndexToPhysicalPoint(i) for i in np.eye(4, 3, dtype=int).tolist()]
        *axis_points, origin = np.array(corners) * (-1, -1, 1)
        affine = Affine.from_linear((0, 0, 0), (axis_points - origin).T, origin).matrix
        return Volume(sitk.GetArrayFromImage(image).T, Grid(image.GetSize(), affine))
    image = nib.load(path)
    return Volume(image.get_fdata(), Grid(image.shape, image.affine))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_write_image_preserves_layouts_and_shear(tmp_path, suffix):
    for index, volume in enumerate([SHEARED, *(apply_layout(SCAN, layout) for layout in LAYOUTS)]):
        path = tmp_path / f"{index}{suffix}"
        write_image(volume, path)
        assert_volumes_equal(read_with_reference_library(path), volume)
        assert_volumes_equal(read_image(path), volume)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "uint16", "int64", "float64"])
def test_write_image_preserves_values_of_any_dtype(tmp_path, suffix, dtype):
    data = (np.arange(SCAN.grid.size) * 127).reshape(SCAN.grid.shape).astype(dtype)
    write_image(SCAN.with_data(data), tmp_path / f"a{suffix}")
    np.testing.assert_array_equal(read_image(tmp_path / f"a{suffix}").data, data)


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd"])
def test_read_image_written_by_itk(tmp_path, suffix):
    sitk.WriteImage(to_sitk(SCAN), tmp_path / f"a{suffix}")
    assert_volumes_equal(read_image(tmp_path / f"a{suffix}"), SCAN)


@pytest.mark.parametrize("name", ["a.nii.gz", "a.mnc"])
def test_write_image_values_are_read_by_itk(tmp_path, name):
    write_image(SCAN, tmp_path / name)
    values = sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / name))
    np.testing.assert_array_equal(np.sort(values, None), np.sort(SCAN.data, None))


def test_read_image_nifti_2_and_big_endian(tmp_path):
    nib.Nifti2Image(SCAN.data, AFFINE).to_filename(tmp_path / "2.nii.gz")
    swapped = nib.Nifti1Image(SCAN.data, AFFINE, nib.Nifti1Header(endianness=">"))
    swapped.to_filename(tmp_path / "big.nii")
    assert_volumes_equal(read_image(tmp_path / "2.nii.gz"), SCAN)
    assert_volumes_equal(read_image(tmp_path / "big.nii"), SCAN)


@pytest.mark.parametrize("name", ["FLAIR.nrrd", "RAS.mnc", "sag.mnc"])
def test_read_image_real_files_match_nifti_copies(real_data, name):
    path = real_data / "formats" / name
    assert_volumes_equal(read_image(path), read_with_reference_library(path.with_suffix(".nii.gz")))


@pytest.mark.parametrize("absent", ["sform", "qform"])
def test_read_image_with_only_sform_or_qform(tmp_path, absent):
    volume = read_image(write_nifti(tmp_path / "a.nii", **{absent: None}))
    assert_volumes_equal(volume, SCAN)
    assert volume.notes == ()


def test_write_image_sets_qform_unless_sheared(tmp_path):
    write_image(SCAN, tmp_path / "a.nii")
    write_image(SHEARED, tmp_path / "sheared.nii")
    header = nib.load(tmp_path / "a.nii").header
    np.testing.assert_allclose(header.get_qform(True)[0], header.get_sform(True)[0], atol=1e-5)
    assert nib.load(tmp_path / "sheared.nii").header["qform_code"] == 0


def test_read_image_prefers_sform_and_reports_conflict(tmp_path):
    qform = Affine.rigid(shift=(3, 0, 4)).matrix @ AFFINE
    volume = read_image(write_nifti(tmp_path / "a.nii", qform=qform))
    assert_volumes_equal(volume, SCAN)
    assert "5.0 mm" in volume.notes[0]
    mirrored = read_image(write_nifti(tmp_path / "a.nii", qform=np.diag([-1, 1, 1, 1]) @ AFFINE))
    assert "left and right" in mirrored.notes[0]


@pytest.mark.parametrize(("code", "per_mm"), [(1, 0.001), (3, 1000), (3 + 8, 1000)])
def test_read_image_converts_units_to_mm(tmp_path, code, per_mm):
    affine = np.diag([per_mm] * 3 + [1]) @ AFFINE
    volume = read_image(
        write_nifti(tmp_path / "a.nii", sform=affine, qform=affine, xyzt_units=code)
    )
    assert_volumes_equal(volume, SCAN)
    assert "converted" in volume.notes[0]


def test_read_image_nrrd_in_ras_and_metres(tmp_path):
    path = write_nrrd(
        tmp_path / "a.nrrd",
        "space: right-anterior-superior",
        "space directions: (0.001,0,0) (0,0.002,0) (0,0,0.003)",
        'space units: "m" "m" "m"',
        "space origin: (0.01,0,0)",
    )
    expected = Affine.from_linear((0, 0, 0), np.diag([1, 2, 3]), (10, 0, 0)).matrix
    np.testing.assert_allclose(read_image(path).grid.affine, expected, atol=1e-9)


def test_read_image_refuses_unknown_orientation(tmp_path):
    write_image(SCAN, tmp_path / "a.mgh")
    stored = bytearray((tmp_path / "a.mgh").read_bytes())
    stored[28:30] = bytes(2)
    (tmp_path / "a.mgh").write_bytes(stored)
    meta = b"NDims = 3\nDimSize = 7 8 9\nElementType = MET_FLOAT\nElementDataFile = LOCAL\n"
    (tmp_path / "a.mha").write_bytes(meta + SCAN.data.tobytes())
    write_nifti(tmp_path / "a.nii", sform=None, qform=None)
    write_nrrd(tmp_path / "a.nrrd", "spacings: 1 1 1")
    write_nrrd(tmp_path / "b.nrrd", "space: RAS")
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match=f"{path.name}.*left and right are unknown"):
            read_image(path)


def test_read_image_single_time_point_is_3d(tmp_path):
    assert_volumes_equal(read_image(write_nifti(tmp_path / "a.nii", SCAN.data[..., None])), SCAN)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (np.stack([SCAN.data] * 2, -1), "4D series"),
        (SCAN.data[..., 0], "2D"),
        (SCAN.data[:, :1], "2D"),
        (np.full((4, 4, 4), 7, np.int16), "constant"),
        (np.zeros((4, 4, 4), np.float32), "empty"),
        (np.full((4, 4, 4), np.nan), "empty"),
        (SCAN.data.astype(np.complex64), "complex"),
    ],
)
def test_read_image_refuses_invalid_shape_or_values(tmp_path, data, cause):
    with pytest.raises(InputError, match=f"scan.nii: .*{cause}"):
        read_image(write_nifti(tmp_path / "scan.nii", data))


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("kept_fraction", [0, 0.02, 0.6, 0.97])
def test_read_image_refuses_truncated_file(tmp_path, suffix, kept_fraction):
    path = tmp_path / f"scan{suffix}"
    write_image(make_texture(make_oblique_grid()), path)
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=f"scan{suffix}: "):
        read_image(path)


@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
def test_read_image_refuses_truncated_uncompressed_file(tmp_path, suffix):
    sitk.WriteImage(to_sitk(SCAN), path := tmp_path / f"scan{suffix}")
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(InputError, match=path.name):
        read_image(path)


def test_read_image_refuses_gzip_checksum_error(tmp_path):
    stored = bytearray(gzip.compress(write_nifti(tmp_path / "a.nii").read_bytes(), 0))
    stored[1000] ^= 1
    (tmp_path / "a.nii.gz").write_bytes(stored)
    with pytest.raises(InputError, match="CRC"):
        read_image(tmp_path / "a.nii.gz")


@pytest.mark.parametrize("suffix", [".nrrd", ".mha", ".nhdr", ".mhd"])
def test_read_image_refuses_checksum_error_that_itk_ignores(tmp_path, suffix):
    sitk.WriteImage(to_sitk(SCAN), path := tmp_path / f"a{suffix}", useCompression=True)
    assert_volumes_equal(read_image(path), SCAN)
    compressed = max(tmp_path.iterdir(), key=lambda file: file.stat().st_size)
    stored = bytearray(compressed.read_bytes())
    stored[-500] ^= 1
    compressed.write_bytes(stored)
    with pytest.raises(InputError, match=path.name):
        read_image(path)


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        (b"DimSize", b"7 8 10", "cut off"),
        (b"CompressedDataSize", b"500", "cut off"),
        (b"TransformMatrix", b"-0.8 -0.5 -0.3 0.5 -0.9 0.3 -0.4 1e308 0.9", "finite|singular"),
    ],
)
def test_read_image_refuses_inconsistent_metaimage_header(tmp_path, field, value, cause):
    write_image(SCAN, path := tmp_path / "a.mha")
    path.write_bytes(re.sub(field + b" = .*", field + b" = " + value, path.read_bytes()))
    with np.errstate(all="ignore"), pytest.raises(InputError, match=cause):
        read_image(path)


def test_read_image_refuses_headers_that_crash_libraries(tmp_path):
    write_nrrd(tmp_path / "a.nrrd", "space: " + "x" * 5000)
    (tmp_path / "a.mha").write_text("NDims = 65536\nDimSize = 7 8 9\nElementDataFile = LOCAL\n")
    write_nifti(tmp_path / "a.nii", datatype=700)
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match=f"{path.name}: the header (is damaged|declares)"):
            read_image(path)


def test_read_image_checks_voxel_limit_before_allocation(tmp_path):
    write_nifti(tmp_path / "a.nii", dim=[3, 2000, 2000, 2000, 1, 1, 1, 1])
    huge = write_nrrd(
        tmp_path / "a.nrrd", "space: RAS", "space directions: (1,0,0) (0,1,0) (0,0,1)"
    )
    huge.write_bytes(huge.read_bytes().replace(b"7 8 9", b"2000 2000 2000"))
    tracemalloc.start()
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="2000 x 2000 x 2000 voxels; the limit is"):
            read_image(path)
    with pytest.raises(InputError, match="cut off"):
        read_image(write_nifti(tmp_path / "a.nii", dim=[3, 700, 700, 700, 1, 1, 1, 1]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e7


def test_read_image_applies_slope_and_intercept(tmp_path):
    stored = SCAN.data.astype(np.int16)
    path = tmp_path / "a.nii"
    unscaled = read_image(write_nifti(path, stored, scl_slope=np.nan, scl_inter=5)).data
    assert unscaled.dtype == np.int16
    np.testing.assert_array_equal(unscaled, stored)
    scaled = read_image(write_nifti(path, stored, scl_slope=-0.5, scl_inter=3)).data
    np.testing.assert_array_equal(scaled, 3 - stored / 2)
    shifted = read_image(write_nifti(path, stored, scl_slope=1, scl_inter=2.0**34)).data
    np.testing.assert_array_equal(shifted - 2.0**34, stored)


def test_read_image_counts_missing_voxels(tmp_path):
    data = SCAN.data.copy()
    data[0, 0, :3] = np.nan, np.inf, -np.inf
    volume = read_image(write_nifti(tmp_path / "a.nii", data))
    assert np.isnan(volume.data).sum() == 3
    assert volume.notes[0].startswith("3 voxels")


def test_read_labels_rounds_scaled_values(tmp_path):
    expected = np.digitize(SCAN.data, [90, 110]).astype(np.uint8)
    labels = read_labels(write_nifti(tmp_path / "a.nii", expected * 76, scl_slope=0.013))
    write_image(labels, tmp_path / "b.nii")
    stored = nib.load(tmp_path / "b.nii").dataobj
    assert (stored.dtype, stored.slope, stored.inter) == (np.uint8, 1, 0)
    np.testing.assert_array_equal(stored, expected)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_write_image_unicode_and_upper_case_name(tmp_path, suffix):
    path = tmp_path / "Müller 患者" / f"Névé 1{suffix.upper()}"
    write_image(SCAN, path)
    assert_volumes_equal(read_image(path), SCAN)
    assert list(path.parent.iterdir()) == [path]


def test_write_image_gzip_is_independent_of_thread_count(tmp_path, monkeypatch):
    data = np.random.default_rng(0).integers(0, 9, (128, 128, 100)).astype(np.float32)
    volume = Volume(data, Grid(data.shape, AFFINE))
    write_image(volume, tmp_path / "a.nii.gz")
    monkeypatch.setattr("bregma.compute.get_thread_count", lambda: 1)
    write_image(volume, tmp_path / "b.nii.gz")
    write_image(volume, tmp_path / "a.nii")
    compressed = (tmp_path / "a.nii.gz").read_bytes()
    assert compressed == (tmp_path / "b.nii.gz").read_bytes()
    assert zlib.decompress(compressed, 31) == (tmp_path / "a.nii").read_bytes()


def test_write_image_unknown_suffix_creates_no_file(tmp_path):
    with pytest.raises(InputError, match=r"a\.png: expected a name that ends in"):
        write_image(SCAN, tmp_path / "new" / "a.png")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", [".nhdr", ".mhd"])
def test_compute_input_sha256_includes_detached_voxels(tmp_path, suffix):
    paths = [tmp_path / name / f"t1{suffix}" for name in "abc"]
    for path, seed in zip(paths, (0, 0, 1), strict=True):
        path.parent.mkdir()
        sitk.WriteImage(to_sitk(make_texture(make_oblique_grid(), seed)), path)
    assert len({path.read_bytes() for path in paths}) == 1
    first, same, other = map(compute_input_sha256, paths)
    assert first == same != other


def test_format_itk_path_refuses_invalid_unicode(tmp_path):
    latin1_path = tmp_path / os.fsdecode(b"Zo\xeb.nrrd")
    write_image(SCAN, tmp_path / "plain.nrrd")
    (tmp_path / "plain.nrrd").rename(latin1_path)
    for operation in (read_image, lambda path: write_image(SCAN, path)):
        with pytest.raises(InputError, match="a path in UTF-8"):
            operation(latin1_path)
