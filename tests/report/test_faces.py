import numpy as np
import pytest
from scipy import ndimage

from bregma.geometry import IDENTITY, Affine, Grid, Volume, resample, sample_volume
from bregma.io.images import read_image
from bregma.report.intraop import render_intraop_page
from bregma.report.layers import Outline, Scan
from bregma.report.masks import render_mask_page
from bregma.report.registration import render_registration_page
from browsing import build_summary, extract_volumes
from shapes import BRAIN_RADII, make_ellipsoid, make_head_with_face, make_simple_head
from support import make_oblique_grid

GRID = Grid.from_centre((100, 124, 104), 2, (0, 10, -20))
NOSE_LIPS_EARS = [(0, 108, -38), (0, 98, -38), (0, 88, -76), (82, 0, -20), (-82, 0, -20)]


@pytest.fixture(scope="module")
def head():
    return make_head_with_face(GRID)


@pytest.fixture(scope="module")
def depth(head):
    """The true distance in mm below the skin."""
    return head[1].with_data(ndimage.distance_transform_edt(head[1].data, 2))


def compute_visibility(volume, pose=IDENTITY):
    """Return which voxels of GRID survive defacing of a scan whose head was moved by `pose`."""
    return Scan.of(volume, "scan").with_transform(pose).render_on_grid(GRID)[1] > 0


def add_uniform_background(scan, skin):
    return scan.with_data(
        np.where(skin.data, scan.data, np.random.default_rng(0).uniform(0, 500, GRID.shape))
    )


CONTRASTS = {
    "plain": lambda scan, skin: scan,
    "inverted": lambda scan, skin: scan.with_data(1000 - scan.data),
    "offset": lambda scan, skin: scan.with_data(scan.data - 30_000),
    "zero air": lambda scan, skin: scan.with_data(scan.data * skin.data),
    "missing air": lambda scan, skin: scan.with_data(np.where(skin.data, scan.data, np.nan)),
    "noisy air": lambda scan, skin: scan.with_data(
        np.hypot(scan.data, np.random.default_rng(0).rayleigh(70, GRID.shape))
    ),
    "grey air": add_uniform_background,
}


@pytest.mark.parametrize("is_rotated", [False, True])
@pytest.mark.parametrize("contrast", CONTRASTS)
def test_scan_hides_skin_for_any_contrast_and_pose(head, depth, contrast, is_rotated):
    scan, pose = CONTRASTS[contrast](*head), IDENTITY
    if is_rotated:
        pose = Affine.rigid((100, -40, 70), (30, 0, 10))
        padded = make_oblique_grid((150, 130, 90), (2.2, 2.5, 3.6))
        scan = resample(scan, pose.inverse(), onto=padded, fill=float(np.nanmin(scan.data)))
    visible = compute_visibility(scan, pose)
    assert depth.data[visible].min(initial=99) >= 4
    assert not sample_volume(Volume(visible, GRID), NOSE_LIPS_EARS).any()
    # If air can't be separated from tissue, the whole scan is hidden.
    if contrast != "grey air" and (contrast, is_rotated) != ("inverted", True):
        assert visible[make_ellipsoid(GRID, BRAIN_RADII).data].mean() > 0.97


@pytest.mark.parametrize("box", [np.s_[44:56, :, :], np.s_[:, :, 30:55], np.s_[15:85, 70:, :70]])
def test_scan_hides_skin_of_slabs_and_crops(head, depth, box):
    visible = compute_visibility(CONTRASTS["zero air"](*head).crop_to_box(box))
    assert depth.data[visible].min(initial=99) >= 2
    assert not sample_volume(Volume(visible, GRID), NOSE_LIPS_EARS).any()


def test_scan_shows_whole_skull_stripped_brain():
    brain = make_ellipsoid(GRID, BRAIN_RADII)
    assert compute_visibility(brain.with_data(make_simple_head(GRID).data * brain.data))[
        brain.data
    ].all()


def test_scan_hides_skin_of_infant_head_without_neck():
    radii = np.array([60, 74, 58])
    scalp, skull, brain = (make_ellipsoid(GRID, radii - depth).data for depth in (0, 4, 8))
    scan = Volume(np.select([brain, skull, scalp], [100.0, 50.0, 130.0]), GRID)
    shown = compute_visibility(scan)
    assert not shown[scalp & ~skull].any()
    assert shown[make_ellipsoid(GRID, radii - 14).data].all()


def test_outline_hides_facial_profile_of_head_mask(head, depth):
    scan = Scan.of(head[0], "scan")
    assert not Outline.of(head[1], "head", scan).render_on_grid(GRID)[1][depth.data < 4].any()
    misplaced = make_ellipsoid(GRID, BRAIN_RADII, (0, 30, 0))
    assert Outline.of(misplaced, "misplaced", scan).render_on_grid(GRID)[1][depth.data == 0].any()


@pytest.mark.parametrize("shift", [(0, 12, -8), (0, 25, -30), (0, 60, -50)])
def test_include_brain_masks_wrong_mask_reveals_no_face(head, shift):
    masks = make_ellipsoid(GRID, BRAIN_RADII, shift), head[1]
    assert (
        not Scan.of(head[0], "scan")
        .include_brain_masks(*masks)
        .is_visible(np.array(NOSE_LIPS_EARS))
        .any()
    )


def test_include_brain_masks_previously_defaced_scan():
    scan, brain = make_simple_head(GRID), make_ellipsoid(GRID, BRAIN_RADII)
    retained = make_ellipsoid(GRID, np.add(BRAIN_RADII, 4))
    scan = scan.with_data(np.maximum(scan.data, 90 * retained.data))
    defaced = scan.with_data(scan.data * (retained.data | (GRID.compute_points()[..., 1] < 50)))
    points, layer = GRID.compute_points()[brain.data], Scan.of(defaced, "scan")
    hidden_count = (~layer.is_visible(points)).sum()
    assert (~layer.include_brain_masks(brain).is_visible(points)).sum() < hidden_count / 3


def test_render_pages_failed_registration_embeds_no_face(head, depth):
    """The transform and the mask both put the brain where the face is."""
    scan, skin = head
    wrong = Affine.rigid((20, 0, 0), (0, 70, -50))
    misplaced, summary = make_ellipsoid(GRID, BRAIN_RADII, (0, 70, -50)), build_summary()
    pages = [
        render_registration_page(summary, scan, scan, wrong),
        render_mask_page(summary, scan, misplaced, scan, wrong.inverse()),
        render_intraop_page(summary, scan, skin, scan, wrong),
    ]
    for html, transform in zip(pages, (wrong, wrong.inverse(), wrong), strict=True):
        volumes = extract_volumes(html)
        assert len(volumes) >= 4
        for (name, state), volume in volumes.items():
            if name != "Brain mask":
                visible_points = volume.grid.to_world(np.argwhere(volume.data > 1))
                assert (
                    sample_volume(
                        depth, transform(visible_points) if state == "after" else visible_points
                    ).min()
                    > 2
                ), name


def test_scan_shows_brain_of_real_head(real_data):
    t1 = read_image(real_data / "freesurfer/mri/T1.mgz")
    brain = read_image(real_data / "freesurfer/mri/aparc+aseg.mgz").data > 0
    assert Scan.of(t1, "T1").is_visible(t1.grid.to_world(np.argwhere(brain))).mean() > 0.995


@pytest.mark.parametrize("name", ["dicom-enhanced.zip", "dicom-classic-sagittal.zip"])
def test_scan_hides_face_of_real_head(real_data, name):
    t1 = read_image(real_data / "formats" / name).to_ras_layout()
    # The face is the first bright voxel that a ray from the front meets.
    rays = t1.data[:, ::-1] > 0.2 * np.percentile(t1.data, 99)
    x, z = np.nonzero(rays.any(axis=1))
    skin = t1.grid.to_world(np.stack([x, t1.grid.shape[1] - 1 - rays.argmax(axis=1)[x, z], z], 1))
    face = skin[skin[:, 1] > skin[:, 1].max() - 60]
    assert len(face) > 1000
    assert Scan.of(t1, "T1").is_visible(face).mean() < 0.03
