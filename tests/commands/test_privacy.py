"""Files that are made for sharing hold no path. Every input lies under a patient's name."""

import re
import shutil

import numpy as np
import pytest

from bregma import InputError, read_image, write_image
from bregma.geometry import IDENTITY, Grid
from bregma.io.redaction import format_redacted_error
from bregma.io.transforms import write_transform
from bregma.report.page import render_page
from browsing import build_summary
from dicom_support import create_classic_slices, save_datasets
from shapes import BRAIN_RADII, make_ellipsoid, make_simple_head
from support import run_bregma

GRID = Grid.from_centre((26, 28, 20), 8)
PATIENT_PATTERN = re.compile("Zebedee|Quixote", re.IGNORECASE)


def find_patient_names(*paths):
    texts = (re.sub('base64,[^"]+', "", path.read_text("utf-8")) for path in paths)
    return [name for text in texts for name in PATIENT_PATTERN.findall(text)]


@pytest.fixture
def patient_directory(tmp_path):
    directory = tmp_path / "Zebedee Quixote"
    write_image(make_simple_head(GRID), directory / "head.nii")
    write_image(make_ellipsoid(GRID, BRAIN_RADII), directory / "Zebedee brain.nii")
    return directory


@pytest.fixture
def damaged_series(tmp_path):
    head = make_simple_head(GRID)
    slices = create_classic_slices(head.with_data(head.data.astype(np.int16)))
    directory = tmp_path / "Quixote Zebedee 1961"
    save_datasets(slices, directory / "Zebedee study")
    (directory / "Zebedee study/Quixote 7.dcm").write_bytes(b"truncated")
    return directory


@pytest.mark.parametrize("suffix", ["", "@7", ".zip"])
def test_format_redacted_error_hides_files_inside_a_series(damaged_series, suffix):
    shutil.make_archive(damaged_series, "zip", damaged_series)
    with pytest.raises(InputError, match="Quixote") as raised:
        read_image(path := f"{damaged_series}{suffix}")
    text = format_redacted_error(raised.value, {"t1": path})
    assert text.startswith("t1: ") and "cut off" in text
    assert not PATIENT_PATTERN.search(text)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (InputError("/d/Al Roe/2: 2 mm/s, see /d/Al Roe/x.raw."), "t1: 2 mm/s, see (path)."),
        (InputError("can't write in '/scratch/Roe'\n  @3 Roe"), "can't write in '(path)'"),
        (OSError(28, "No space left on device", "Roe"), "OSError: No space left on device"),
        (KeyError("Roe"), "KeyError"),
    ],
)
def test_format_redacted_error_keeps_only_the_cause(error, expected):
    assert format_redacted_error(error, {"t1": "/d/Al Roe/2", "flair": None}) == expected


def test_evaluate_stores_no_dicom_path(patient_directory, damaged_series, tmp_path):
    head, mask = patient_directory / "head.nii", patient_directory / "Zebedee brain.nii"
    shutil.copy(damaged_series / "Zebedee study/Quixote 7.dcm", tmp_path / "Zebedee.dcm")
    rows = [f"s1,{head},{mask}", f"s2,{damaged_series},{mask}", f"s3,{head},Zebedee.dcm"]
    (tmp_path / "cohort.csv").write_text("\n".join(["subject,image,bet", *rows]))
    output_directory = tmp_path / "out"
    result, summary = run_bregma("evaluate", tmp_path / "cohort.csv", "-o", output_directory)
    assert str(damaged_series) in result.output
    reasons = {row["subject"]: row["reasons"] for row in summary["measures"]["subjects"]}
    assert reasons["s2"].startswith("image: ") and reasons["s3"].startswith("bet: ")
    assert not find_patient_names(*output_directory.glob("*.tsv"), output_directory / "report.html")
    assert summary["inputs"]["s1: bet"]["path"] == str(mask)
    del summary["inputs"]
    assert not PATIENT_PATTERN.search(str(summary))


def test_qc_report_names_masks_and_transforms_by_role(patient_directory, tmp_path):
    head = patient_directory / "head.nii"
    masks = [patient_directory / "Zebedee brain.nii", patient_directory / "Quixote.nii"]
    write_image(make_ellipsoid(GRID, BRAIN_RADII, (45, 0, 0)), masks[1])
    write_transform(IDENTITY, transform := patient_directory / "Quixote.mat")
    options = ("--moving", head, "--transform", transform, "-o", tmp_path / "out")
    _, summary = run_bregma("qc", head, *masks, *options)
    assert summary["measures"]["masks"][1]["name"] == "Quixote.nii"
    assert "of mask_2 lies where" in (tmp_path / "out/report.html").read_text("utf-8")
    assert not find_patient_names(tmp_path / "out/report.html")


def test_render_page_replaces_paths_with_roles_and_hashes():
    paths = {"weights": "/models/Quixote.safetensors", "also/Zebedee 2": "Zebedee 2.nii"}
    summary = build_summary(
        inputs={role: {"path": path, "sha256": "ab12" * 16} for role, path in paths.items()},
        settings={"synthesis": {"weights": paths["weights"]}},
        notes=["also/Zebedee 2: 3 voxels are NaN."],
    )
    html = render_page(summary, "Title", [])
    assert "also_1: 3 voxels are NaN." in html and "weights ab12ab12ab12" in html
    assert not PATIENT_PATTERN.search(html) and "/models" not in html
