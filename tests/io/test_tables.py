import numpy as np
import pandas as pd
import pytest

from torch_lowrank.io import read_table, tables, write_table

CLEAN = "path,label,box_w\na.png,hépatocyte,1046.5\nb.png,007,-0.25\n"
SEMICOLONS = "path;label;box_w\na.png;hépatocyte;1046,5\nb.png;007;-0,25\n"


@pytest.fixture
def read(tmp_path):
    def read(content, key="path"):
        file = tmp_path / "table.csv"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(file, key)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        SEMICOLONS,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",,\n,,,,\n\n"),
        CLEAN.replace("é", "e\u0301").replace("-", "−"),
        CLEAN.replace("path,label,box_w", "Path,LABEL,Box W"),
        CLEAN.replace("1046.5", '"1,046.5"'),
        CLEAN.replace("1046.5", '"1046,5"').replace("-0.25", '"-0,25"'),
        "Slides; May, 2024\n\n" + CLEAN,
        "path\n" + CLEAN,
        "sep=;\nSlides, May;;\n" + SEMICOLONS,
        SEMICOLONS.replace("1046", "1.046"),
        SEMICOLONS.replace("1046", "1\u00a0046"),
        SEMICOLONS.replace(",", "."),
    ],
)
def test_spreadsheet_forms_read_like_the_clean_file(read, content):
    table = read(content)
    assert table.text("path") == ["a.png", "b.png"]
    assert table.categories("label").tolist() == ["hépatocyte", "007"]
    assert table.numbers("box_w").tolist() == [1046.5, -0.25]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("y;a\n1,250;x\n30;x\n", "line 2: '1,250'.*decimals or thousands"),
        ("y;a\n30;x\n1.250;x\n", "line 3: '1.250'.*decimals or thousands"),
        ("y;a\n1,5;x\n2.5;x\n", "line 3: '2.5'.*another decimal mark"),
        ("a,y\nx,1,5\n", "line 2: 3 cells under a header of 2"),
        ("y\n1\n2\nabout 3\n", "line 4: 'about 3'.*not a number"),
        ("a,y\nx,1\nx\n", "line 3: 'y' has no value"),
        ("y\n1\nNA\n", "line 3: 'y' has no value"),
        ("y\npus\nPus\n", "line 3: 'y' holds both 'pus' and 'Pus'"),
        ("y,Y\n1,2\n", "2 columns named 'y'"),
        ('y\n"pus\nmold\n', "unclosed quotation mark"),
        ("1.5\n2.5\n", "no column named 'y'"),
        ("y\n", "no rows"),
        ("y\nhépatocyte\n".encode("cp1252"), "CSV UTF-8"),
    ],
)
def test_doubtful_tables_are_refused_with_the_cause(read, content, message):
    with pytest.raises(ValueError, match=f"table.csv.*{message}"):
        read(content, "y").values("y")


def test_one_column_with_decimal_commas(read):
    assert read("y\n1,5\n2\n", "y").values("y").tolist() == [1.5, 2]
    assert read("y\n1.250\n2.125\n", "y").values("y").tolist() == [1.25, 2.125]


@pytest.mark.parametrize(("sep", "decimal"), [(",", "."), (";", ","), ("\t", ","), (",", ",")])
def test_random_numbers_written_by_pandas(read, sep, decimal):
    rng = np.random.default_rng(0)
    y = rng.normal(size=200) * 10.0 ** rng.integers(-20, 20, 200)
    table = read(pd.DataFrame({"y": y}).to_csv(sep=sep, decimal=decimal), "y")
    np.testing.assert_array_equal(table.values("y"), y)


def test_size_limit(read, monkeypatch):
    monkeypatch.setattr(tables, "MAX_TABLE_BYTES", 10)
    with pytest.raises(ValueError, match="the limit for a table is 10"):
        read(CLEAN)


def test_written_text_stays_text_and_numbers_stay_numbers(tmp_path):
    names = ["=1+1", "@x", "-a", " +b", '细胞, "x"']
    write_table(tmp_path / "a.csv", {"=name": names, "y": np.float32([-1, 0.1, -1e-9, 2, 3])})
    written = pd.read_csv(tmp_path / "a.csv")
    assert written["'=name"].tolist() == ["'" + name for name in names[:4]] + names[4:]
    assert written["y"].tolist() == [-1, 0.1, -1e-9, 2, 3]
