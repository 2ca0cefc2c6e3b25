"""Run the cortex pipeline once on a simulated head with known tissue maps."""

from dataclasses import replace

import numpy as np
import pytest
from nibabel import gifti
from scipy import ndimage

import bregma
from bregma.commands import cortex as command
from bregma.cortex.defects import find_defects, find_exposed_white
from bregma.cortex.hemisphere import build_hemisphere
from bregma.cortex.image_quality import measure_image_quality
from bregma.cortex.scan_quality import assess_scan_quality, measure_scan_quality
from bregma.cortex.spherical_mapping import load_fsaverage5
from bregma.cortex.surface_files import find_surfaces, read_surfaces
from bregma.cortex.surface_quality import assess_surface_quality
from bregma.cortex.surfaces import NoSurfaceError
from bregma.geometry import Affine, Mesh, sample_volume
from bregma.geometry.meshes.closest import ClosestPointLocator
from bregma.geometry.meshes.shape import compute_euler_characteristic
from bregma.geometry.meshes.unflip import find_flipped_faces
from bregma.geometry.morphology import compute_depth_map, compute_distance_map, dilate_mask
from bregma.measure.agreement import compute_dice
from bregma.preprocessing.atlas import Region
from bregma.preprocessing.brain_preparation import prepare_brain
from bregma.preprocessing.ribbon import segment_ribbon
from bregma.simulation.artefacts import add_motion, select_ball, select_cap
from bregma.verdict import Verdict
from cortex_support import (
    build_simulated_cortex,
    build_simulated_head,
    build_sphere_mesh,
    simulate_stripped_scan,
)


@pytest.fixture(scope="module")
def cortex_output(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cortex")
    scan, cortex = build_simulated_cortex()
    bregma.write_image(scan, directory / "t1.nii")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(command, "reconstruct_cortex", lambda *_, **__: cortex)
        summary = command.run_cortex(directory / "t1.nii", directory / "out")
    return directory / "out", summary


def test_run_cortex_tissue_maps_match_truth(cortex_output):
    head = build_simulated_head()
    for name in ("grey", "white"):
        actual = bregma.read_image(cortex_output[0] / f"{name}.nii.gz")
        assert actual.grid.matches(build_simulated_cortex()[0].grid)
        fractions = bregma.resample(actual, onto=head.brain.grid).data
        assert compute_dice(fractions > 0.5, head.tissues[name] > 0.5) > 0.9


@pytest.mark.parametrize(("side", "sign"), [("lh", -1), ("rh", 1)])
def test_run_cortex_surfaces_have_true_topology_position_and_side(cortex_output, side, sign):
    white, pial, sphere = (
        bregma.read_mesh(cortex_output[0] / f"{side}.{n}.surf.gii")
        for n in ("white", "pial", "sphere")
    )
    values = gifti.GiftiImage.from_filename(cortex_output[0] / f"{side}.cortex.shape.gii")
    cortex, head = values.darrays[0].data > 0, build_simulated_head()
    assert len(white.vertices) > 42_000
    assert compute_euler_characteristic(white) == 2
    assert not find_flipped_faces(sphere).any()
    assert sign * white.vertices[:, 0].mean() > 20
    inside = head.tissues["white"] > 0.5
    signed_distance = ndimage.distance_transform_edt(~inside) - ndimage.distance_transform_edt(
        inside
    )
    heights = [
        sample_volume(head.brain.with_data(signed_distance), mesh.vertices[cortex])
        for mesh in (white, pial)
    ]
    assert np.median(np.abs(heights[0])) < 0.5
    assert np.median(heights[1]) > 2

    # The mapped fsaverage vertices lie near their positions on fsaverage's white surface.
    mapped_vertices = ClosestPointLocator(sphere)(
        load_fsaverage5("sphere", side)[0]
    ).interpolate_values(white.vertices)
    assert (
        np.median(np.linalg.norm(mapped_vertices - load_fsaverage5("white", side)[0], axis=1)) < 8
    )


def test_run_cortex_writes_summary_and_report(cortex_output):
    output_directory, summary = cortex_output
    assert summary["verdict"] == "pass"
    assert summary["measures"]["left"]["intersecting_pial_percent"] < 0.1
    assert "Pial surface" in (output_directory / "report.html").read_text()
    assert (
        gifti.GiftiImage.from_filename(output_directory / "rh.thickness.shape.gii")
        .darrays[0]
        .data.max()
        < 8
    )


def test_run_cortex_fails_on_t2_without_surfaces(tmp_path):
    bregma.write_image(simulate_stripped_scan("t2"), tmp_path / "t2.nii")
    summary = command.run_cortex(tmp_path / "t2.nii", tmp_path / "out", report=False)
    assert summary["verdict"] == "fail"
    assert "T1" in summary["reasons"][0]
    assert not list((tmp_path / "out").glob("*.gii"))


def test_assess_scan_quality_thick_slices_or_truncated_brain():
    scan, cortex = build_simulated_cortex()
    ras_scan = scan.to_ras_layout()
    for box, expected_phrase in ((np.s_[:, :, ::3], "coarse"), (np.s_[:, :, :155], "cut off")):
        verdict = Verdict.from_findings(
            assess_scan_quality(
                measure_scan_quality(ras_scan.crop_to_box(box), cortex.brain, cortex.tissue)
            )
        )
        assert expected_phrase in verdict.reasons[0]


def test_assess_scan_quality_reports_exposed_white_matter():
    scan_quality = replace(build_simulated_cortex()[1].scan, missing_ml=0.0, bare_white_ml=4.0)
    (reason,) = Verdict.from_findings(assess_scan_quality(scan_quality)).reasons
    assert "4.0 mL of white matter" in reason
    assert "missing" not in reason


def assess_altered_brain(data):
    """Assess the simulated scan with `data` in place of its preprocessed image."""
    cortex = build_simulated_cortex()[1]
    brain = replace(cortex.brain, image=cortex.brain.image.with_data(data))
    defects = find_defects(brain, cortex.tissue.regions, 1 - cortex.tissue.contrast)
    return Verdict.from_findings(assess_scan_quality(replace(cortex.scan, defects=defects)))


@pytest.mark.parametrize(
    ("centre", "level", "expected"),
    [
        ((-45, 20, 30), 0.2, "of the left frontal lobe shows no tissue"),
        ((30, -50, 38), 0.7, "in the right parietal lobe is as dark as grey"),
    ],
)
def test_assess_scan_quality_cavity_or_mass(centre, level, expected):
    brain = build_simulated_cortex()[1].brain
    defect = select_ball(brain.mask, centre, 31)
    verdict = assess_altered_brain(np.where(defect, level, brain.image.data))
    assert verdict.status == "review"
    assert expected in verdict.reasons[0]


def test_assess_scan_quality_defaced_frontal_poles():
    brain = build_simulated_cortex()[1].brain
    tissue = brain.image.with_data(brain.image.data > 0.45)
    verdict = assess_altered_brain(brain.image.data * ~select_cap(tissue, (0, 1, -0.2), 9))
    assert verdict.status == "review"
    assert "plane" in verdict.reasons[0]
    assert "left and right frontal lobe" in verdict.reasons[0]


def test_assess_scan_quality_motion():
    scan, cortex = build_simulated_cortex()
    moved = add_motion(scan.to_ras_layout(), 2.0, pose_count=4)
    image = measure_image_quality(moved, cortex.brain, cortex.tissue.regions)
    verdict = Verdict.from_findings(assess_scan_quality(replace(cortex.scan, image=image)))
    assert verdict.status != "pass"
    assert any("motion, ghosts" in reason for reason in verdict.reasons)


def test_find_exposed_white_enhancing_dura():
    cortex = build_simulated_cortex()[1]
    brain, tissue = cortex.brain, cortex.tissue
    dura = brain.mask.data & (compute_depth_map(brain.mask) <= 2)
    brain = replace(brain, image=brain.image.with_data(np.where(dura, 1.6, brain.image.data)))
    tissue = replace(tissue, scale=tissue.scale.with_data(np.where(dura, 3.5, tissue.scale.data)))
    assert find_exposed_white(brain, tissue).compute_mask_ml() < 0.5


def test_assess_surface_quality_fails_off_tissue_boundary():
    cortex = build_simulated_cortex()[1]
    qualities = [replace(quality, border_step=0.05) for quality in cortex.qualities]
    assert (
        Verdict.from_findings(assess_surface_quality(cortex.hemispheres, qualities)).status
        == "fail"
    )


def test_build_hemisphere_validates_supplied_surfaces(cortex_output):
    cortex, surfaces = build_simulated_cortex()[1], read_surfaces(find_surfaces(cortex_output[0]))
    arguments = ("lh", cortex.tissue, cortex.brain.to_template)
    hemisphere = build_hemisphere(*arguments, surfaces["lh"])
    assert hemisphere.thickness == pytest.approx(cortex.hemispheres[0].thickness, abs=0.05)
    with pytest.raises(NoSurfaceError, match="other hemisphere"):
        build_hemisphere(*arguments, surfaces["rh"])
    with pytest.raises(NoSurfaceError, match="outside"):
        build_hemisphere(
            *arguments,
            [mesh.apply_transform(Affine.rigid(shift=(0, 0, 30))) for mesh in surfaces["lh"]],
        )


def test_read_surfaces_rejects_missing_or_open_meshes(tmp_path):
    with pytest.raises(bregma.InputError, match=r"lh\.white"):
        find_surfaces(tmp_path)
    closed = build_sphere_mesh(50, level=5)
    for name in ("L_white", "L_pial", "R_white", "R_pial"):
        bregma.write_mesh(
            Mesh(closed.vertices, closed.faces[1:]), tmp_path / f"s_hemi-{name}.surf.gii"
        )
    with pytest.raises(bregma.InputError, match="closed"):
        read_surfaces(find_surfaces(tmp_path))


def test_run_cortex_writes_regions_of_correct_side(cortex_output):
    for side, sign in (("lh", -1), ("rh", 1)):
        labels = gifti.GiftiImage.from_filename(
            cortex_output[0] / f"{side}.aparc.label.gii"
        ).agg_data()
        vertices = bregma.read_mesh(cortex_output[0] / f"{side}.midthickness.surf.gii").vertices
        precentral, occipital = (vertices[labels == key].mean(axis=0) for key in (24, 11))
        assert sign * precentral[0] > 25
        assert precentral[1] > occipital[1] + 50
    assert len((cortex_output[0] / "cortex_stats.tsv").read_text().splitlines()) == 1 + 2 * 34
    assert 'id="surface-viewer"' in (cortex_output[0] / "report.html").read_text("utf-8")


def test_run_cortex_labels_deep_structures_by_side_and_counts_them_as_grey(cortex_output):
    labels = bregma.read_labels(cortex_output[0] / "aparc+aseg.nii.gz")
    grey = bregma.read_image(cortex_output[0] / "grey.nii.gz")
    # The left thalamus, caudate, putamen and hippocampus in MNI152, of which the head is a warp.
    expected = {
        (10, 49): (-11, -19, 7),
        (11, 50): (-13, 10, 10),
        (12, 51): (-25, 1, 0),
        (17, 53): (-26, -22, -14),
    }
    for pair, centre in expected.items():
        for label, sign in zip(pair, (1, -1), strict=True):
            inside = labels.data == label
            centroid = labels.grid.to_world(np.argwhere(inside).mean(axis=0))
            assert np.linalg.norm(centroid - np.multiply(centre, (sign, 1, 1))) < 9
            assert grey.data[inside].mean() > 0.8
    assert "Hippocampus" in (cortex_output[0] / "volume_stats.tsv").read_text()


def test_prepare_brain_excluded_lesion_does_not_distort_registration():
    scan, cortex = build_simulated_cortex()
    lesion = select_ball(scan.as_mask(), (-40, 15, 25), 30)
    altered = scan.with_data(np.where(lesion, 3 * scan.data.max(), scan.data))
    brain = prepare_brain(altered, brain_mask=cortex.brain.mask, exclude=scan.with_data(lesion))
    points = scan.grid.to_world(
        np.argwhere(ndimage.binary_dilation(lesion, iterations=6) & ~lesion & (scan.data > 0))
    )
    errors = np.linalg.norm(brain.to_template(points) - cortex.brain.to_template(points), axis=1)
    assert errors.mean() < 1.5
    assert brain.image.data[brain.excluded.data].max() < 1.3


def test_cortex_tables_omit_excluded_lesion():
    cortex = build_simulated_cortex()[1]
    lesion = cortex.brain.mask.with_data(select_ball(cortex.brain.mask, (-45, 15, 25), 30))
    hemispheres = [hemisphere.exclude_lesion(lesion) for hemisphere in cortex.hemispheres]
    excluded = replace(
        cortex, brain=replace(cortex.brain, excluded=lesion), hemispheres=hemispheres
    )
    before, after = (
        {row.structure: row for row in item.compute_structure_stats()}
        for item in (cortex, excluded)
    )
    ribbon_ml = (cortex.compute_ribbon_mask().data & lesion.data).sum() / 1000
    lost_ml = before["Cerebral-Cortex"].left_ml - after["Cerebral-Cortex"].left_ml
    assert lost_ml == pytest.approx(ribbon_ml, rel=0.3)
    assert after["Cerebral-Cortex"].right_ml == pytest.approx(before["Cerebral-Cortex"].right_ml)
    labels = excluded.build_aparc_aseg(lesion.grid).data
    assert not labels[compute_depth_map(lesion) > 2].any()


@pytest.mark.parametrize(("shift_mm", "message"), [(0, "covers 100%"), (500, "lies within")])
def test_prepare_brain_rejects_implausible_exclude(shift_mm, message):
    scan = build_simulated_cortex()[0]
    grid = bregma.Grid(
        scan.grid.shape, Affine.rigid(shift=(shift_mm, 0, 0)).matrix @ scan.grid.affine
    )
    with pytest.raises(bregma.InputError, match=f"`exclude`.*{message}"):
        prepare_brain(scan, exclude=bregma.Volume(np.ones(grid.shape, bool), grid))


def test_segment_structures_leaves_bright_dura_unlabelled():
    cortex = build_simulated_cortex()[1]
    tissue = cortex.tissue
    dura = tissue.mask.data & (compute_distance_map(cortex.segmentation) > 2)
    dura &= compute_depth_map(tissue.mask) <= 4  # Deeper voxels are cisterns.
    assert dura.sum() > 1000
    scale = tissue.scale.with_data(np.where(dura, 2.5, tissue.scale.data))
    altered = replace(cortex, tissue=replace(tissue, scale=scale))
    assert altered.segmentation.data[dura].astype(bool).mean() < 0.01
    assert altered.tissue_fractions["white"].data[dura].mean() < 0.02


@pytest.mark.parametrize("dura_intensity", [0.65, 1.5])
def test_segment_ribbon_excludes_dura_and_cerebellum(dura_intensity):
    cortex, head = build_simulated_cortex()[1], build_simulated_head()
    box = np.s_[: cortex.brain.image.grid.shape[0] // 2 - 10, :90, :]
    image, regions = (v.crop_to_box(box) for v in (cortex.brain.image, cortex.tissue.regions))
    grey, white = (
        bregma.resample(head.brain.with_data(head.tissues[name]), onto=image.grid).data
        for name in ("grey", "white")
    )
    distance = compute_distance_map(dilate_mask(image.with_data(grey + white > 0.5), 5))
    height = 5 - compute_depth_map(image.with_data(distance == 0)) + distance
    dura = (height > 1) & (height < 3)
    dura[-6:], dura[:, -6:] = False, False
    image = image.with_data(np.where(dura, dura_intensity, image.data).astype(np.float32))
    brain = replace(cortex.brain, image=image, mask=image.as_mask())
    ribbon, in_cerebrum = segment_ribbon(brain, regions).data, regions.data >= Region.WHITE
    assert dura.sum() > 10_000
    assert np.mean(ribbon[dura] > 0.5) < 0.1
    assert np.mean(ribbon[(regions.data == Region.CEREBELLUM) & (white > 0.5)] > 0.5) < 0.02
    assert compute_dice((ribbon > 1.5) & in_cerebrum, (white > 0.5) & in_cerebrum) > 0.85
