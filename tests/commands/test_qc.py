import pytest

from bregma.commands.qc import shorten_paths
from bregma.geometry import IDENTITY, Affine
from bregma.io.images import write_image
from bregma.io.transforms import write_transform
from browsing import extract_volumes
from shapes import BRAIN_RADII, make_ellipsoid, make_simple_head
from support import make_oblique_grid, run_bregma

GRID = make_oblique_grid((84, 76, 56), (2.6, 3.0, 3.6))


@pytest.fixture(scope="module")
def get_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("qc")
    volumes = {
        "head": make_simple_head(GRID),
        "right": make_ellipsoid(GRID, BRAIN_RADII),
        "finer & close": make_ellipsoid(GRID.with_spacing(2), BRAIN_RADII, (1, 0, 0)),
        "turned": make_ellipsoid(GRID, BRAIN_RADII, degrees=(0, 0, 25)),
        "astray": make_ellipsoid(GRID, BRAIN_RADII, (45, 0, 0)),
        "elsewhere": make_ellipsoid(GRID.from_centre(20, 2, (900, 0, 0)), 10, (900, 0, 0)),
        "empty": make_ellipsoid(GRID, 1, (900, 0, 0)),
    }
    for name, volume in volumes.items():
        write_image(volume, directory / f"{name}.nii")
    return lambda *names: [str(directory / f"{name}.nii") for name in names]


def invoke_qc(output_directory, *arguments):
    return run_bregma("qc", *arguments, "-o", output_directory)


def test_qc_agreeing_masks_require_review(get_paths, tmp_path):
    result, summary = invoke_qc(tmp_path, *get_paths("head", "right", "finer & close"))
    assert (result.exit_code, summary["verdict"]) == (0, "review")
    assert summary["reasons"][0].startswith("No gross fault")
    (pair,) = summary["measures"]["pairs"]
    assert (pair["first"], pair["second"]) == ("right.nii", "finer & close.nii")
    assert pair["centroid_shift_mm"] == pytest.approx(1, abs=0.2)
    html = (tmp_path / "report.html").read_text("utf-8")
    assert ("mask_2", "") in extract_volumes(html)


@pytest.mark.parametrize(
    ("masks", "verdict", "reason"),
    [
        (["right", "turned"], "review", "differ by 25°"),
        (["right", "astray"], "fail", "one or both are wrong"),
        (["astray"], "fail", "shows no head"),
        (["elsewhere", "elsewhere"], "fail", "no voxel within"),
    ],
)
def test_qc_reports_mask_faults(get_paths, tmp_path, masks, verdict, reason):
    result, summary = invoke_qc(tmp_path, *get_paths("head", *masks), "--no-report")
    assert (result.exit_code, summary["verdict"]) == (3 * (verdict == "fail"), verdict)
    assert reason in " ".join(summary["reasons"])


def test_qc_controlled_nmi_prefers_true_transform(get_paths, tmp_path):
    options = ["--moving", *get_paths("head")]
    for name, transform in (("true", IDENTITY), ("off", Affine.rigid(shift=(6, 0, 0)))):
        write_transform(transform, tmp_path / f"{name}.mat")
        options += ["--transform", tmp_path / f"{name}.mat"]
    _, summary = invoke_qc(tmp_path / "out", *get_paths("head", "right"), *options, "--no-report")
    true_result, shifted_result = summary["measures"]["controlled_nmi"]
    assert true_result["nmi"] == pytest.approx(2, abs=0.01)
    assert shifted_result["nmi"] < 1.4


def test_qc_invalid_input_writes_no_output(get_paths, tmp_path):
    for arguments, cause in (
        (get_paths("head", "empty"), "empty.nii"),
        (get_paths("head", "absent"), "absent.nii: no such file"),
        ([*get_paths("head", "right"), "--moving", *get_paths("head")], "--transform"),
    ):
        result, _ = invoke_qc(tmp_path / "out", *arguments)
        assert result.exit_code == 2
        assert cause in result.output
        assert not (tmp_path / "out").exists()


def test_shorten_paths_distinguishes_equal_filenames():
    assert shorten_paths(["a/bet/m.nii", "a/fsl/m.nii"]) == ["bet/m.nii", "fsl/m.nii"]
