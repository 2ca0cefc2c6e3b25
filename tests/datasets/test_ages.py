import json

import numpy as np
import pytest

from bregma import Grid, Volume
from bregma.datasets.ages import read_age
from dicom_support import create_classic_slices, save_datasets

SCAN = "sub-01/ses-b/anat/sub-01_ses-b_T1w.nii.gz"
SESSIONS = "sub-01/sub-01_sessions.tsv"


def write_files(directory, files):
    for name, text in {SCAN: "", **files}.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text, "utf-8")
    return directory / SCAN


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"PatientAge": "034Y"}, 34),
        ({"PatientAge": "030M"}, 2.5),
        ({"PatientAge": "026W"}, 0.5),
        ({"PatientAge": "000Y", "PatientBirthDate": "20150102"}, 9),
        ({"PatientAge": "000Y"}, None),
        ({"PatientBirthDate": "00000000"}, None),
        ({"PatientBirthDate": "20300101"}, None),
        ({}, None),
    ],
)
@pytest.mark.filterwarnings("ignore:Invalid value")
def test_read_age_from_dicom(tmp_path, fields, expected):
    volume = Volume(np.zeros((2, 2, 2), np.int16), Grid.from_centre(2, 1.0))
    assert read_age(save_datasets(create_classic_slices(volume, **fields), tmp_path)) == expected


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("participant_id\tage\nsub-010\t50\nsub-01\t9.5\n", 9.5),
        ("\ufeffParticipant_ID\tsex\tAge\r\n01\tF\t9,5\r\n", 9.5),
        ("participant_id\tage\nsub-01\t89+\n", 89),
        ("participant_id\tsession_id\tage\nsub-01\tses-a\t30\nsub-01\tses-b\t31\n", 31),
        ("participant_id\tage\nsub-01\tn/a\nsub-02\t30\n", None),
        ("participant_id\tage\nsub-01\t10-30\n", None),
        ("participant_id\tage\nsub-01\t9\nsub-01\t30\n", None),
        ("participant_id\tage\nsub-01\t30\textra\n", None),
        ("name\tage\nsub-02\t30\n", None),
        ("participant_id\nsub-01\n", None),
    ],
)
def test_read_age_from_participants_table(tmp_path, table, expected):
    assert read_age(write_files(tmp_path, {"participants.tsv": table})) == expected


@pytest.mark.parametrize(("cell", "expected"), [("23", 23), ("n/a", 17)])
def test_read_age_prefers_sessions_table(tmp_path, cell, expected):
    files = {
        "participants.tsv": "participant_id\tage\nsub-01\t17\n",
        SESSIONS: f"session_id\tage\nses-a\t17\nses-b\t{cell}\n",
    }
    assert read_age(write_files(tmp_path, files)) == expected


@pytest.mark.parametrize(("unit", "expected"), [("months", 2.5), ("Year", 30), ("decile", None)])
def test_read_age_converts_stated_unit(tmp_path, unit, expected):
    files = {
        "participants.tsv": "participant_id\tage\nsub-01\t30\n",
        "participants.json": json.dumps({"age": {"Units": unit}}),
    }
    assert read_age(write_files(tmp_path, files)) == expected


def test_read_age_ignores_scan_of_another_subject(tmp_path):
    scan = write_files(tmp_path, {"participants.tsv": "participant_id\tage\nsub-01\t30\n"})
    assert read_age(scan.with_name("sub-02_T1w.nii.gz")) is None
