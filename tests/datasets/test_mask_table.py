import pytest

from bregma import InputError
from bregma.datasets.mask_table import read_cohort_table

PLAIN_TABLE = "subject,image,bet,bet_failed\ns1,a.nii,b.nii,yes\ns2,a.nii,,no\n"


@pytest.fixture
def read_table_text(tmp_path):
    def read_table_text(text):
        (tmp_path / "cohort.csv").write_bytes(text.encode())
        return read_cohort_table(tmp_path / "cohort.csv")

    for name in ("a.nii", "b.nii"):
        (tmp_path / name).touch()
    return read_table_text


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + PLAIN_TABLE.replace(",", ";").replace("\n", ";\r\n") + ";;;;\r\n",
        "Masks, as of May; draft\n\n" + PLAIN_TABLE.replace(",", "\t"),
        "sep=,\n" + PLAIN_TABLE.replace(",", " , "),
        PLAIN_TABLE.replace("subject,image", "Subject,IMAGE").replace("bet_failed", "BET Failed"),
        PLAIN_TABLE.replace("s2", PLAIN_TABLE.partition("\n")[0] + "\ns2").replace(",,", ",N/A,"),
    ],
)
def test_read_cohort_table_ignores_dialect(read_table_text, text):
    actual = read_table_text(text)
    assert actual == read_table_text(PLAIN_TABLE)
    assert [subject.judged_failed for subject in actual.subjects] == [{"bet": True}, {"bet": False}]


def test_read_cohort_table_rejects_row_with_extra_cells(read_table_text):
    with pytest.raises(InputError, match=r"cohort\.csv: line 4 has more cells"):
        read_table_text(PLAIN_TABLE + "Doe, Jane,a.nii,b.nii,no")
