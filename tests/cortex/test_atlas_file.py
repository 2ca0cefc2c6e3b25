import struct
from dataclasses import replace

import nibabel
import numpy as np
import pytest
from nibabel import freesurfer

import bregma
from bregma.cortex.fsaverage import build_fsaverage_sphere
from bregma.cortex.label_files import read_surface_labels, write_surface_labels
from bregma.cortex.parcellation import CorticalRegion, Parcellation, load_desikan_killiany


def write_atlas(path, side, vertex_count=10242):
    atlas = load_desikan_killiany(side)
    write_surface_labels(replace(atlas, labels=atlas.labels[:vertex_count]), side, path)
    return path


@pytest.mark.parametrize(
    ("left_name", "right_name", "vertex_count"),
    [
        ("lh.aparc.annot", "rh.aparc.annot", 10242),
        ("tpl-fsaverage_hemi-L_dseg.label.gii", "tpl-fsaverage_hemi-R_dseg.label.gii", 2562),
        ("cleft_left.annot", "cleft_right.annot", 642),
    ],
)
def test_read_atlas_finds_the_other_hemisphere(tmp_path, left_name, right_name, vertex_count):
    write_atlas(tmp_path / left_name, "lh", vertex_count)
    atlas = bregma.read_atlas(write_atlas(tmp_path / right_name, "rh", vertex_count))
    for side in ("lh", "rh"):
        expected = load_desikan_killiany(side)
        np.testing.assert_array_equal(atlas[side].labels, expected.labels[:vertex_count])
        assert atlas[side].regions[24] == expected.regions[24]


def test_read_atlas_identifies_unnamed_files_by_the_medial_wall(tmp_path):
    paths = write_atlas(tmp_path / "a.annot", "rh"), write_atlas(tmp_path / "b.annot", "lh")
    expected = load_desikan_killiany("lh").labels
    np.testing.assert_array_equal(bregma.read_atlas(*paths)["lh"].labels, expected)
    with pytest.raises(bregma.InputError, match=r"a\.annot.*Give both files"):
        bregma.read_atlas(paths[0])
    with pytest.raises(bregma.InputError, match="both the right"):
        bregma.read_atlas(paths[0], paths[0])


@pytest.mark.parametrize("suffix", ["annot", "label.gii"])
def test_read_atlas_refuses_swapped_hemispheres(tmp_path, suffix):
    write_atlas(tmp_path / f"rh.a.{suffix}", "lh")
    with pytest.raises(bregma.InputError, match=r"left by name.*right by medial wall"):
        bregma.read_atlas(write_atlas(tmp_path / f"lh.a.{suffix}", "rh"))


def test_read_atlas_refuses_other_meshes(tmp_path):
    with pytest.raises(bregma.InputError, match=r"lh\.a\.annot.*received 9000"):
        bregma.read_atlas(write_atlas(tmp_path / "lh.a.annot", "lh", 9000))
    atlas = load_desikan_killiany("lh")
    labels = np.random.default_rng(0).choice(atlas.labels, len(build_fsaverage_sphere(7).vertices))
    write_surface_labels(replace(atlas, labels=labels), "lh", tmp_path / "lh.b.annot")
    with pytest.raises(bregma.InputError, match="vertex order"):
        bregma.read_atlas(tmp_path / "lh.b.annot")


def test_read_surface_labels_keeps_a_region_at_index_zero(tmp_path):
    colours = np.array([[10, 0, 0, 0], [20, 0, 0, 0], [30, 0, 0, 0], [40, 0, 0, 0]])
    names = ["V1", "Medial_Wall ", "unused", "V2"]
    freesurfer.write_annot(tmp_path / "a.annot", np.array([0, 1, 3, -1]), colours, names)
    parcellation = read_surface_labels(tmp_path / "a.annot")[0]
    assert sorted(region.name for region in parcellation.regions.values()) == ["V1", "V2"]
    assert parcellation.select_vertices("V1").tolist() == [True, False, False, False]
    assert parcellation.labels[1:].tolist() == [0, 3, 0]


def test_read_surface_labels_reads_a_version_1_colour_table(tmp_path):
    table = b"".join(
        struct.pack(">i3s4i", 3, name, red, 0, 0, 0) for name, red in ((b"?", 5), (b"V1", 6))
    )
    (tmp_path / "a.annot").write_bytes(struct.pack(">8i", 2, 1, 6, 0, 5, 1, 2, 0) + table)
    parcellation = read_surface_labels(tmp_path / "a.annot")[0]
    assert parcellation.labels.tolist() == [0, 1]
    assert parcellation.regions == {1: CorticalRegion("V1", (6, 0, 0))}


def test_write_surface_labels_is_read_by_nibabel(tmp_path):
    regions = {1: CorticalRegion("a<b", (0, 0, 0)), 2: CorticalRegion("c", (0, 0, 0))}
    for name in ("a.annot", "a.label.gii"):
        write_surface_labels(Parcellation(np.array([2, 0, 1]), regions), "rh", tmp_path / name)
    labels, _, names = freesurfer.read_annot(tmp_path / "a.annot")
    assert [names[label] for label in labels] == [b"c", b"unknown", b"a<b"]
    image = nibabel.load(tmp_path / "a.label.gii")
    names = image.labeltable.get_labels_as_dict()
    assert [names[label] for label in image.agg_data()] == ["c", "unknown", "a<b"]
    assert image.meta["AnatomicalStructurePrimary"] == "CortexRight"
