from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial import cKDTree

from bregma.cortex.derived_surfaces import resample_to_fsaverage5
from bregma.cortex.fsaverage import build_fsaverage_sphere, subdivide_sphere
from bregma.cortex.parcellation import (
    CorticalRegion,
    Parcellation,
    label_components,
    load_desikan_killiany,
    merge_fragments,
    transfer_atlas,
)
from bregma.cortex.regional_stats import compute_region_stats, estimate_intracranial_volume
from bregma.cortex.sulci import compute_sulcus_distances, extract_named_sulci
from bregma.geometry import IDENTITY, Affine, Grid, sample_volume
from bregma.geometry.meshes.shape import compute_vertex_areas, get_half_edges
from bregma.geometry.meshes.sphere import get_icosphere
from cortex_support import build_sphere_mesh
from fsaverage_support import GRID, OFFSET_MM, build_fsaverage_cortex


def build_spherical_hemisphere(level=6):
    """Return a hemisphere of concentric spheres of radius 50 and 53 mm."""
    sphere = get_icosphere(level).mesh
    height = sphere.vertices[:, 2]
    return SimpleNamespace(
        side="lh",
        white=build_sphere_mesh(50, level),
        pial=build_sphere_mesh(53, level),
        sphere=sphere,
        cortex=np.ones(len(height), bool),
        thickness=np.full(len(height), 3.0),
        curvature=height,
        depth=-height,
    )


def count_border_edges(mesh, labels):
    start, end = get_half_edges(mesh)
    return np.count_nonzero(labels[start] != labels[end])


def test_subdivide_sphere_reproduces_fsaverage5_from_fsaverage3():
    actual = subdivide_sphere(subdivide_sphere(build_fsaverage_sphere(3)))
    expected = build_fsaverage_sphere(5)
    np.testing.assert_array_equal(actual.faces, expected.faces)
    np.testing.assert_allclose(actual.vertices, expected.vertices, atol=0.02)


def test_load_desikan_killiany_uses_freesurfer_numbers():
    regions = load_desikan_killiany("rh").regions
    expected = {3: "caudalmiddlefrontal", 5: "cuneus", 24: "precentral", 35: "insula"}
    assert {key: regions[key].name for key in expected} == expected
    assert len(regions) == 34


@pytest.mark.parametrize("side", ["lh", "rh"])
def test_transfer_atlas_gives_smooth_connected_regions(side):
    hemisphere, atlas = build_spherical_hemisphere(), load_desikan_killiany(side)
    labels, mesh = transfer_atlas(atlas, hemisphere).labels, hemisphere.sphere
    closest = atlas.labels[cKDTree(build_fsaverage_sphere(5).vertices).query(mesh.vertices)[1]]
    assert np.mean(labels == closest) > 0.95
    assert len(np.unique(label_components(mesh, labels)[labels > 0])) == 34
    assert count_border_edges(mesh, labels) < 0.97 * count_border_edges(mesh, closest)


def test_transfer_atlas_keeps_both_components_of_a_network():
    height = build_fsaverage_sphere(4).vertices[:, 2]
    regions = {7: CorticalRegion("poles", (1, 2, 3)), 900: CorticalRegion("belt", (4, 5, 6))}
    atlas = Parcellation(np.where((height > 20) | (height < -90), 7, 900), regions)
    hemisphere = build_spherical_hemisphere(5)
    labels = transfer_atlas(atlas, hemisphere).labels
    assert set(labels[hemisphere.curvature < -95]) == {7}
    assert set(labels[abs(hemisphere.curvature + 30) < 40]) == {900}


def test_merge_fragments_relabels_an_island():
    sphere = get_icosphere(4).mesh
    height = sphere.vertices[:, 2]
    expected = np.where(height > 0, 1, 2)
    np.testing.assert_array_equal(
        merge_fragments(sphere, np.where(height > 95, 2, expected)), expected
    )


def test_compute_region_stats_matches_a_spherical_shell_without_excluded_vertices():
    hemisphere = build_spherical_hemisphere()
    hemisphere.cortex = hemisphere.curvature > -50
    hemisphere.thickness[~hemisphere.cortex] = 9
    regions = {1: CorticalRegion("upper", (1, 2, 3)), 2: CorticalRegion("excluded", (4, 5, 6))}
    atlas = Parcellation(np.where(build_fsaverage_sphere(5).vertices[:, 2] > -80, 1, 2), regions)
    upper, excluded = compute_region_stats(hemisphere, transfer_atlas(atlas, hemisphere))
    assert upper.thickness_mm == pytest.approx(3)
    assert upper.area_mm2 == pytest.approx(0.75 * 4 * np.pi * 50**2, rel=0.003)
    assert upper.volume_ml == pytest.approx(np.pi * (53**3 - 50**3) / 1000, rel=0.003)
    assert (excluded.thickness_mm, excluded.area_mm2, excluded.volume_ml) == (None, 0, 0)


def test_resample_to_fsaverage5_keeps_position_and_ignores_the_medial_wall():
    hemisphere = build_spherical_hemisphere()
    hemisphere.cortex = hemisphere.curvature > 0
    hemisphere.thickness = hemisphere.thickness * hemisphere.cortex
    actual, height = resample_to_fsaverage5(hemisphere), build_fsaverage_sphere(5).vertices[:, 2]
    np.testing.assert_allclose(actual["depth"], -height, atol=0.5)
    np.testing.assert_allclose(actual["thickness"], 3 * actual["cortex"], atol=1e-4)
    assert np.mean(actual["cortex"] == (height > 0)) > 0.99


def test_inflate_surface_keeps_area_and_side():
    cortex = build_fsaverage_cortex()[0]
    white, inflated = cortex.hemispheres[0].white, cortex.inflated_surfaces[0]
    assert compute_vertex_areas(inflated).sum() == pytest.approx(
        compute_vertex_areas(white).sum(), rel=1e-3
    )
    assert np.ptp(inflated.vertices[:, 1]) > 1.15 * np.ptp(white.vertices[:, 1])
    assert inflated.vertices[:, 0].mean() < OFFSET_MM[0] - 20


def test_build_aparc_aseg_labels_each_side_on_a_mirrored_grid():
    cortex, segmentation = build_fsaverage_cortex()
    grid = Grid.from_centre((124, 96, 100), [[0, 0, -1.5], [1.5, 0, 0], [0, 1.5, 0]], GRID.centre)
    is_putamen = np.linalg.norm(GRID.compute_points() - OFFSET_MM - (-25, 0, 0), axis=-1) < 6
    is_excluded = np.linalg.norm(GRID.compute_points() - OFFSET_MM - (40, -20, 45), axis=-1) < 15
    labels = np.where(is_putamen, 12, segmentation.data) * ~is_excluded
    left, right = cortex.hemispheres
    distance = np.linalg.norm(right.midthickness_vertices - OFFSET_MM - (40, -20, 45), axis=1)
    right = replace(right, cortex=right.cortex & (distance > 15))
    cortex = replace(cortex, hemispheres=[left, right])

    actual = cortex.build_aparc_aseg(grid, segmentation.with_data(labels))

    assert actual.grid.matches(grid)
    for hemisphere, offset in ((left, 1000), (right, 2000)):
        expected = offset + load_desikan_killiany(hemisphere.side).labels
        sampled = sample_volume(actual, hemisphere.midthickness_vertices, "nearest")
        assert np.mean((sampled == expected)[hemisphere.cortex]) > 0.85
    points = OFFSET_MM + np.array([(-25, 0, 0), (-25, -10, 32), (25, -10, 32)])
    assert sample_volume(actual, points, "nearest").tolist() == [12, 2, 41]
    assert not sample_volume(actual, right.midthickness_vertices[distance < 11], "nearest").any()
    assert not np.isin(actual.data, (3, 42)).any()


def test_compute_structure_stats_reports_volume_and_asymmetry():
    cortex, segmentation = build_fsaverage_cortex()
    labels = segmentation.data.copy()
    labels[0, :30, :10], labels[1, :10, :10], labels[2, :20, :10] = 17, 53, 16
    stats = cortex.compute_structure_stats(segmentation.with_data(labels))
    rows = {row.structure: row for row in stats}
    assert rows["Hippocampus"].left_ml == pytest.approx(0.3 * 1.5**3)
    assert rows["Hippocampus"].asymmetry_percent == pytest.approx(100)
    assert rows["Brain-Stem"].volume_ml == pytest.approx(0.2 * 1.5**3)
    assert rows["Amygdala"].asymmetry_percent is None
    is_left_cortex = cortex.build_aparc_aseg(GRID).data // 1000 == 1
    ribbon_ml = is_left_cortex.sum() * 1.5**3 / 1000
    assert rows["Cerebral-Cortex"].left_ml == pytest.approx(ribbon_ml, rel=0.03)


def test_estimate_intracranial_volume_scales_with_the_head():
    brain = build_fsaverage_cortex()[0].brain
    smaller = replace(brain, to_template=Affine(np.diag([1.1, 1.1, 1.1, 1])))
    expected = estimate_intracranial_volume(brain) / 1.1**3
    assert estimate_intracranial_volume(smaller) == pytest.approx(expected)


def test_extract_named_sulci_follows_sulcal_depth():
    cortex = build_fsaverage_cortex()[0]
    for hemisphere, parcellation in zip(cortex.hemispheres, cortex.parcellations, strict=True):
        tree = cKDTree(hemisphere.white.vertices)
        for name, points in extract_named_sulci(hemisphere, parcellation).items():
            assert np.median(hemisphere.curvature[tree.query(points)[1]]) > 0, name


def test_compute_sulcus_distances_measures_a_known_shift():
    cortex = build_fsaverage_cortex()[0]
    left, right = cortex.hemispheres
    shift = Affine.rigid(shift=(0, 4, 0))
    cortex_mask = ~load_desikan_killiany("rh").select_vertices("cuneus", "precuneus")
    hemispheres = [
        replace(left, white=left.white.apply_transform(shift)),
        replace(right, cortex=cortex_mask),
    ]
    moving = replace(cortex, hemispheres=hemispheres)
    before, after = (
        {row.sulcus: row for row in compute_sulcus_distances(cortex, moving, transform)}
        for transform in (IDENTITY, shift)
    )
    assert 2 < before["central"].left_mm <= 4
    assert before["central"].right_mm == pytest.approx(0, abs=1e-3)
    assert after["central"].left_mm == pytest.approx(0, abs=1e-3)
    assert after["parieto_occipital"].right_mm is None
