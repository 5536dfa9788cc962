from pathlib import Path

import numpy as np
import pytest

from fastmcl.errors import UserError
from helpers.data_files import classes_of

MLP = {"model.kind": "mlp"}
POINTS = [[1.5, -2.0], [0.25, 1000.0], [3.0, 4.0]]
CLEAN = "1.5,-2\n0.25,1e3\n3,4\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "x,y\n" + CLEAN,
        "0,1\n" + CLEAN,
        "# x, y\n" + CLEAN,
        ",0,1\n0,1.5,-2\n1,0.25,1000\n2,3,4",
        "id,x,y,label\n7,1.5,-2,a\n8,0.25,1000,b\n9,3,4,a",
        '\ufeffsep=;\r\n"x, cm";y;\r\n1,5;-2;\r\n;;\r\n0,25;1000;\r\n3;4;\r\n',
        CLEAN.replace(",", "\t"),
    ],
    ids=["bare", "header", "pandas", "numpy", "pandas with its index", "labelled", "Excel in Europe", "tabs"],
)
def test_csv_points_as_people_save_them(load, text):
    Path("a.csv").write_bytes(text.encode())
    samples = load("a.csv", MLP)
    assert samples.array.tolist() == POINTS and samples.array.dtype == np.float32


def test_columns_can_be_chosen(load):
    Path("iris.csv").write_text("length,width,species,note\n1,2,b,x\n3,4,a,y\n")
    samples = load("iris.csv", MLP | {"train.assign_by_label": True}, key="Width, length", label_key="species")
    assert samples.array.tolist() == [[2, 1], [4, 3]] and classes_of(samples).tolist() == ["b", "a"]
    Path("bare.csv").write_text("1,2,b\n3,4,a\n")
    assert load("bare.csv", MLP, label_key="3").array.tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y\n", "holds no points"),
        ("x,y\n1,2\n3,\n", "line 3 of .* has '' in the column y"),
        ("1,2\nnan,4\n", "line 2 of .* has 'nan' in the column 1"),
        ("n/a,2\n3,4\n", "line 1 of .* has 'n/a' in the column 1"),
        ("x;y\n1.250;2,5\n", "has '1.250' in the column x"),
        ("x,y\n1,2\n3,4,5\n", "line 3 has 3 fields"),
        ("x,kind\n1,cat\n", "has 'cat' in the column kind.*data.label_key"),
        ("x;y\n1,250;2\n", "has '1,250' in the column x"),
    ],
)
def test_a_bad_cell_is_named(load, text, message):
    Path("a.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        load("a.csv", MLP)


def test_points_in_hdf5_and_beside_a_plot(load, write):
    write({"plot.png": np.zeros((4, 4), np.uint8)})
    with pytest.raises(UserError, match="holds images"):
        load("set", MLP)
    with pytest.importorskip("h5py").File("set/a.h5", "w") as file:
        file.update(points=POINTS, labels=[1, 0, 1])
    samples = load("set", MLP)
    assert samples.array.tolist() == POINTS and samples.labels.tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("header", "delimiter"), [("x,y,label", ","), ("x y label", " "), ("x y label", ","), ("By me\nx;y;label", ";")]
)
def test_savetxts_header_names_the_columns(load, header, delimiter):
    np.savetxt("a.csv", np.c_[POINTS, [10, 9, 10]], delimiter=delimiter, header=header, footer="the end")
    samples = load("a.csv", MLP)
    assert samples.array.tolist() == POINTS and samples.class_names() == ("9", "10")
    assert load("a.csv", MLP, key="2,1").array.tolist() == [point[::-1] for point in POINTS]


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("id,x,y\n1,1.5,-2\n2,0.25,1000\n3,3,4\nTotal,4.75,1002\nMean:,1.58,334\n", "5 of a.csv, line 6"),
        ("x,y,label\n1.5,-2,a\n0.25,1000,b\n3,4,a\n\n4.75,1002,TOTAL\n", "6"),
        ("x,y,label\n1.5,-2,a\n0.25,1000,b\n3,4,a\n4.75,1002,\n", "5"),
        ("Survey\n\nx;y\n1,5;-2\n0,25;1000\n3;4\nGrand total;1002\n", "7"),
        (CLEAN + "4.75,1002\n", "4"),
        (CLEAN + ",1002\n", "4"),
    ],
)
def test_totals_under_the_table_are_not_points(load, text, lines):
    Path("a.csv").write_text(text)
    for samples in (load("a.csv", MLP), load("a.csv", MLP)):
        assert samples.array.tolist() == POINTS
        assert samples.report.warnings == [f"left out the totals under the table, on line {lines} of a.csv"]


def test_a_class_called_average_is_no_total(load):
    Path("a.csv").write_text("x,y,label\n1.5,-2,average\n0.25,1000,good\n3,4,average\n")
    assert load("a.csv", MLP).array.tolist() == POINTS


@pytest.mark.parametrize("count", [7, 8, 9, 12, 13, 30])
def test_no_row_is_lost_between_slices(load, monkeypatch, count):
    monkeypatch.setattr("fastmcl.data.readers.csv.SLICE_VALUES", 8)
    rows = np.c_[np.arange(2 * count).reshape(-1, 2), np.arange(count) % 3]
    np.savetxt("a.csv", [*rows, [*rows[:, :2].sum(0), -1]], "%d", ",", header="x,y,label")
    samples = load("a.csv", MLP)
    assert np.array_equal(samples.array, rows[:, :2]) and np.array_equal(samples.labels, rows[:, 2])


def test_numbered_csv_files_are_joined_by_their_columns_names(load, write):
    write({"part-0.csv": "x,y\n1.5,-2\n", "part-1.csv": "y,x\n1000,0.25\n", "part-3.csv": "x,y\n3,4\n"})
    samples = load("set", MLP)
    assert samples.array.tolist() == POINTS and samples.report.warnings[0].endswith("lacks 1 of 4 shards: part-2.csv")


@pytest.mark.parametrize("path", ["a.csv", "a.npy", "a.npz"])
@pytest.mark.parametrize(("offset", "dtype"), [(10, np.float32), (1.7e9, np.float64)])
def test_points_are_float64_only_where_float32_loses_their_detail(load, path, offset, dtype):
    points = np.c_[offset + np.random.default_rng(0).uniform(0, 600, 50), np.full(50, 0.1)]
    np.savetxt("a.csv", points, delimiter=",")
    np.save("a.npy", points)
    np.savez("a.npz", points=points)
    array = load(path, MLP).array
    assert array.dtype == dtype and np.array_equal(array, points.astype(dtype))
    assert np.array_equal(load(path, MLP, legacy=True).array, points.astype(np.float32))


def test_the_old_reading_of_a_table(load):
    Path("a.csv").write_text("# x,label\n" + CLEAN + "4.75,1002\n")
    assert load("a.csv", MLP, legacy=True).array.tolist() == [*POINTS, [4.75, 1002]]
