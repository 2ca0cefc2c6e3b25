import csv
import re

import numpy as np
import pytest

from bregma.geometry import IDENTITY, Affine, Grid
from bregma.io.images import write_image
from bregma.io.transforms import write_transform
from browsing import extract_pictures, open_report
from shapes import BRAIN_RADII, make_ellipsoid, make_simple_head
from support import run_bregma

GRID = Grid.from_centre((52, 56, 40), 4)
FORMULA = "=1+1 <b>é"


@pytest.fixture(scope="module")
def cohort_directory(tmp_path_factory):
    """The method `shrunken` is always small, subtly shifted in s3, and far off in FORMULA."""
    cohort_directory = tmp_path_factory.mktemp("cohort")
    write_image(make_simple_head(GRID), cohort_directory / "head.nii")
    write_image(make_ellipsoid(GRID, BRAIN_RADII), cohort_directory / "true.nii")
    lines = ["Subject;age;image;faithful;shrunken"]
    for n, name in enumerate(["s0", "s1", "s2", "s3", "s4", FORMULA]):
        radii = [radius - 1 - n / 10 for radius in BRAIN_RADII]
        shift = {"s3": 4, FORMULA: 50}.get(name, 0)
        write_image(make_ellipsoid(GRID, radii, (shift, 0, 0)), cohort_directory / f"{n}.nii")
        lines.append(f"{name};{60 + n};head.nii;true.nii;{n}.nii")
    (cohort_directory / "cohort.csv").write_text("\r\n".join([*lines, ";;;;"]), "utf-8-sig")
    return cohort_directory


def invoke_evaluate(table, output_directory, *options):
    return run_bregma("evaluate", table, *options, "-o", output_directory)


@pytest.fixture(scope="module")
def summary(cohort_directory):
    result, summary = invoke_evaluate(cohort_directory / "cohort.csv", cohort_directory / "out")
    assert result.exit_code == 0, result.output
    return summary


def test_evaluate_masks_lists_flagged_subjects_first(cohort_directory, summary):
    subjects = summary["measures"]["subjects"]
    assert [(subject["subject"], subject["verdict"]) for subject in subjects[:2]] == [
        (FORMULA, "fail"),
        ("s3", "review"),
    ]
    assert [subject["doubtful"] for subject in subjects] == [True, True, False, False, False, False]
    assert "stands out in this cohort" in subjects[1]["reasons"]
    assert "age" in summary["notes"][0]
    with open_report(cohort_directory / "out/report.html") as page:
        assert page.locator("td").first.inner_text() == FORMULA
        assert page.locator("figcaption").first.inner_text().startswith(FORMULA)


def test_evaluate_masks_is_independent_of_worker_count(cohort_directory, summary, tmp_path):
    _, parallel_summary = invoke_evaluate(
        cohort_directory / "cohort.csv", tmp_path, "--workers", 2, "--no-report"
    )
    assert parallel_summary["measures"] == summary["measures"]


def test_evaluate_masks_compares_methods(cohort_directory, summary):
    volume = summary["measures"]["paired_tests"][0]
    assert (volume["measure"], volume["pairs"]) == ("volume_ml", 6)
    assert volume["median_difference"] > 40
    assert volume["sign_p"] == volume["wilcoxon_p"] == pytest.approx(2 / 64)
    (failures,) = summary["measures"]["failures"]
    assert (failures["only_first_failed"], failures["only_second_failed"]) == (0, 1)
    with (cohort_directory / "out/masks.tsv").open(encoding="utf-8") as stream:
        rows = list(csv.DictReader(stream, delimiter="\t"))
    assert (len(rows), rows[-1]["subject"], rows[-1]["failed"]) == (12, f"'{FORMULA}", "True")


def test_evaluate_masks_unblinds_reader_ranks(cohort_directory, summary, tmp_path):
    html = (cohort_directory / "out/ranking.html").read_text("utf-8")
    assert not re.search(r"faithful|shrunken|\.nii|1\+1", re.sub('base64,[^"]+', "", html))
    # The simulated reader uses only the pictures. All cases share the faithful mask.
    outlines = np.array([rgb[..., 0] - rgb[..., 2] > 90 for _, rgb in extract_pictures(html)[1::6]])
    shared = (outlines * outlines.sum(axis=0)).sum(axis=(1, 2)) / outlines.sum(axis=(1, 2))
    is_best_by_panel = (shared > shared.reshape(-1, 2)[:, ::-1].ravel()).tolist()
    assert set(is_best_by_panel[::2]) == {True, False}
    with open_report(cohort_directory / "out/ranking.html") as page:
        for choice, is_best in zip(
            page.locator(".choice").all()[:11], is_best_by_panel, strict=False
        ):
            choice.locator("input").nth(0 if is_best else 1).check()
        assert page.locator("output").inner_text() == "5 of 6 cases ranked"
        with page.expect_download() as download:
            page.get_by_text("Save ranks").click()
        download.value.save_as(tmp_path / "ranks.json")

    options = ("--ranks", tmp_path / "ranks.json", "--no-report")
    _, ranked_summary = invoke_evaluate(cohort_directory / "cohort.csv", tmp_path / "out", *options)
    assert ranked_summary["measures"]["preferences"] == [
        {"method": "faithful", "subjects": 5, "ranked_first": 5, "mean_rank": 1},
        {"method": "shrunken", "subjects": 5, "ranked_first": 0, "mean_rank": 2},
    ]
    (cohort_directory / "other.csv").write_text("subject,image,faithful\ns0,head.nii,0.nii")
    result, _ = invoke_evaluate(cohort_directory / "other.csv", tmp_path / "other", *options)
    assert result.exit_code == 2
    assert "has changed" in result.output


def test_evaluate_masks_with_corrupt_files_failure_flags_and_transforms(cohort_directory, tmp_path):
    (cohort_directory / "broken.nii").write_bytes(b"cut off")
    (cohort_directory / "broken.dcm").write_bytes(b"cut off")
    write_transform(IDENTITY, cohort_directory / "true.mat")
    write_transform(Affine.rigid(shift=(8, 0, 0)), cohort_directory / "off.mat")
    (cohort_directory / "full.tsv").write_text(
        "subject,image,a,b,b_failed,moving,a_transform,b_transform\n"
        "marked,head.nii,true.nii,0.nii,yes,head.nii,true.mat,off.mat\n"
        "no image,broken.nii,true.nii,0.nii\n"
        "no series,broken.dcm,true.nii,0.nii\n"
        "bad mask,head.nii,true.nii,broken.nii\n"
        "no masks,head.nii,,n/a\n".replace(",", "\t")
    )
    _, summary = invoke_evaluate(cohort_directory / "full.tsv", tmp_path, "--no-report")
    measures = summary["measures"]
    assert {subject["verdict"] for subject in measures["subjects"]} == {"fail"}
    (failures,) = measures["failures"]
    assert (failures["pairs"], failures["only_second_failed"], failures["both_failed"]) == (3, 2, 1)
    assert measures["paired_tests"][-1]["measure"] == "controlled_nmi"
    assert measures["paired_tests"][-1]["median_difference"] > 0.5


def test_evaluate_masks_copies_image_notes_to_summary(cohort_directory, tmp_path):
    head = make_simple_head(GRID)
    data = head.data.astype(np.float32)
    data[0, 0, :3] = np.nan
    write_image(head.with_data(data), cohort_directory / "holed.nii")
    (cohort_directory / "holed.csv").write_text("subject,image,a\ns,holed.nii,true.nii")
    _, summary = invoke_evaluate(cohort_directory / "holed.csv", tmp_path, "--no-report")
    assert summary["notes"][0].startswith("s: image: 3 voxels are NaN")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "expected the columns"),
        ("subject,image\ns,head.nii", "a column of mask files"),
        ("subject,image,a\ns,head.nii,absent.nii", "absent.nii. Leave the cell blank"),
        ("subject,image,a\ns,head.nii,0.nii\ns,head.nii,0.nii", "s appears 2 times"),
        ("subject,image,a\n,head.nii,0.nii", "lacks its subject"),
        ("subject,image,a,a_failed\ns,head.nii,0.nii,maybe", "expected yes or no"),
    ],
)
def test_evaluate_masks_rejects_invalid_table(cohort_directory, tmp_path, text, cause):
    (cohort_directory / "bad.csv").write_text(text)
    result, _ = invoke_evaluate(cohort_directory / "bad.csv", tmp_path / "out")
    assert result.exit_code == 2
    assert "bad.csv" in result.output
    assert cause in result.output
    assert not (tmp_path / "out").exists()
