import json

import numpy as np
import pytest

from bregma import InputError, Points, read_landmark_pairs, read_points, write_points
from bregma.io.tables import write_table

RAS = [[1.5, -2.25, 3], [-10, 20, 30.125]]
MARKUPS = {
    "coordinateSystem": "LPS",
    "controlPoints": [
        {"label": "AC", "position": [-1.5, 2.25, 3]},
        {"label": "unplaced", "position": "", "positionStatus": "undefined"},
        {"label": "PC", "position": [10, -20, 30.125]},
    ],
}
FILES = {
    "a.tag": 'MNI Tag Point File\nVolumes = 1;\n% a; b\nPoints =\n 1.5 -2.25 3 1 2 3 "AC"\n'
    ' -10 20 30.125 "PC";\n',
    "old.fcsv": "# CoordinateSystem = 0\nn1,1.5,-2.25,3,0,0,0,1,1,1,0,AC,,\n"
    "n2,-10,20,30.125,0,0,0,1,1,1,0,PC,,",
    "new.FCSV": "# CoordinateSystem = LPS\r\n1,-1.5,2.25,3,0,0,0,1,1,1,0,AC,,\r\n"
    "2,10,-20,30.125,0,0,0,1,1,1,0,PC,,\r\n",
    "a.mrk.json": json.dumps({"markups": [MARKUPS]}),
    "slicer.csv": "label,l,p,s,defined,selected\nAC,-1.5,2.25,3,1,1\nPC,10,-20,30.125,1,1\n",
    "excel.csv": "\ufeffName;R (mm);A (mm);S (mm)\r\nAC;1,5;-2,25;3\r\nPC;-10;20;30,125\r\n;;;\r\n",
    "titled.csv": 'Case 7 (RAS),,,\n,,,\nz,y,x,name\n3,-2.25,"1.5",AC\n\n30.125, 20, -1E1, PC',
    "summed.csv": "name,r,a,s\n,mm,mm,mm\nAC,1.5,-2.25,3\nPC,-10,20,30.125\nMean,-4.25,8.9,16.6",
    "a.tsv": "id\tx_lps\ty_lps\tz_lps\tname\n1\t-1.5\t2.25\t3\tAC\n2\t10\t-20\t30.125\tPC\n",
}


def write_text_file(directory, name, text):
    (directory / name).write_bytes(text.encode())
    return directory / name


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("axes", [None, "lps"])
def test_read_points_prefers_declared_axes(tmp_path, name, axes):
    points = read_points(write_text_file(tmp_path, name, FILES[name]), axes=axes)
    np.testing.assert_array_equal(points.coordinates, RAS)
    assert points.names == ("AC", "PC")


@pytest.mark.parametrize("heading", ["", "x,y,z\n"])
def test_read_points_requires_axes_if_undeclared(tmp_path, heading):
    path = write_text_file(tmp_path, "a.csv", heading + "-1.5,2.25,3\n10,-20,30.125\n")
    with pytest.raises(InputError, match=r"a\.csv: .*`axes='ras'`"):
        read_points(path)
    np.testing.assert_array_equal(read_points(path, axes="lps").coordinates, RAS)


@pytest.mark.parametrize("suffix", [".tag", ".fcsv", ".mrk.json", ".csv", ".tsv"])
def test_write_points_preserves_axes_and_names(tmp_path, suffix):
    points = Points(np.array(RAS), ("=1+1, 50% <b>", "Névé; #2"))
    write_points(points, tmp_path / f"a{suffix}")
    reloaded = read_points(tmp_path / f"a{suffix}")
    np.testing.assert_array_equal(reloaded.coordinates, RAS)
    assert reloaded.names == points.names


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.tag", 'MNI Tag Point File\nVolumes = 2;\nPoints =\n 1 2 3 4 5 6 "";'),
        ("a.csv", "1,2,3,4,5,6"),
        ("a.csv", "n,mri_x,us_x,mri_y,us_y,mri_z,us_z\n9,1,4,2,5,3,6"),
        ("a.csv", "X1;Y1;Z1;X2;Y2;Z2\n1,0;2,0;3,0;4,0;5,0;6,0"),
    ],
)
def test_read_landmark_pairs_round_trip(tmp_path, name, text):
    first, second = read_landmark_pairs(write_text_file(tmp_path, name, text), axes="ras")
    write_points(first, tmp_path / f"again-{name}", paired_with=second)
    for pair in ((first, second), read_landmark_pairs(tmp_path / f"again-{name}")):
        assert [points.coordinates.tolist() for points in pair] == [[[1, 2, 3]], [[4, 5, 6]]]
    with pytest.raises(InputError, match="received pairs"):
        read_points(tmp_path / name, axes="ras")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "", "three coordinates"),
        ("a.csv", "r,a,s\n1,2,3\n4,,6", "line 3: expected a coordinate"),
        ("a.csv", "r,a,s\n1,2,#REF!\n4,5,6", "line 2: .*#REF!"),
        ("a.csv", "1,2,nan\n4,5,6", "line 1"),
        ("a.csv", "1,2,3\n4,5,6,5", "line 2"),
        ("a.csv", "r,a,s\n1,2,3\n4,5,6,5", "line 3"),
        ("a.csv", "1,2,3,4", "4 numbers"),
        ("a.csv", "id,x,y\n1,2,3", "id, x, y are not known axes"),
        ("a.csv", "AP,ML,DV\n1,2,3", "AP, ML, DV are not known axes"),
        ("a.csv", "Case 7 (LAS)\nx,y,z\n1,2,3", "received LAS"),
        ("a.csv", "Case 7 (LPS)\nr,a,s\n1,2,3", "received LPS and RAS"),
        ("a.csv", "i,j,k\n1,2,3", "voxel"),
        ("a.csv", "x (voxel),y (voxel),z (voxel)\n1,2,3", "in mm"),
        ("a.tag", "MNI Tag Point File\nVolumes = 1;\nPoints =\n 1 2 3\n 4 5 6", "closing"),
        ("a.fcsv", "# CoordinateSystem = 2\n1,1,2,3", "RAS or LPS"),
        ("a.mrk.json", '{"markups": []}', "no points"),
    ],
)
def test_read_points_refuses_invalid_file(tmp_path, name, text, cause):
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        read_points(write_text_file(tmp_path, name, text), axes="ras")


def test_read_points_logs_skipped_summary_row(tmp_path, caplog):
    read_points(write_text_file(tmp_path, "a.csv", FILES["summed.csv"]))
    assert "Line 5, Mean, was skipped" in caplog.text


def test_write_table_escapes_formulas_but_not_numbers(tmp_path):
    rows = [{"name": "=SUM(A1)", "value": -1.5}, {"name": "a\tb", "value": np.nan, "n": -3}]
    write_table(rows, tmp_path / "a.tsv")
    expected = 'name\tvalue\tn\n\'=SUM(A1)\t-1.5\tn/a\n"a\tb"\tn/a\t-3\n'
    assert (tmp_path / "a.tsv").read_text() == expected


@pytest.mark.parametrize("headings", ["us_x,us_y,us_z,mri_x,mri_y,mri_z", "xUS,yUS,zUS,x,y,z"])
def test_read_landmark_pairs_orders_mri_first(tmp_path, headings):
    (path := tmp_path / "pairs.csv").write_text(f"{headings}\n4,5,6,1,2,3")
    pair = read_landmark_pairs(path, axes="ras")
    assert [points.coordinates.tolist() for points in pair] == [[[1, 2, 3]], [[4, 5, 6]]]
