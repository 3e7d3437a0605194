import csv
import datetime as dt
import io
import math
import random

import pyarrow as pa
import pytest

import gpu_shuffle as gs
from gpu_shuffle.sources.opening import open_source
from gpu_shuffle.sources.text import decoding, records, survey
from tests.text.reading import save, table, values

CLEAN = "id,name,price\n1,Zoë,1234.5\n2,Bob Lee,-0.25\n3,NA,7\n"
RIGHT = {"id": [1, 2, 3], "name": ["Zoë", "Bob Lee", "NA"], "price": [1234.5, -0.25, 7.0]}
SEMICOLONS = CLEAN.replace(",", ";")

SAME = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "Excel's hint": "sep=;\r\n" + SEMICOLONS,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "no last line end": CLEAN.rstrip(),
    "UTF-8 mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "UTF-32": CLEAN.encode("utf-32"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n"),
    "lines of spaces": CLEAN.replace("\n2", "\n \t \n2") + "  ",
    "bare delimiters": CLEAN.replace("\n2", "\n,,\n2") + ",,\n,\n",
    "title": "Sales report\n" + CLEAN,
    "title with commas": "Sales, by name, 2024, in euros\n\n" + CLEAN,
    "title from a spreadsheet": "Sales report,,\n,,\n" + CLEAN,
    "title and semicolons": "Umsatz, netto\n\n" + SEMICOLONS.replace(".", ","),
    "comments": "# Exported: 2024-01-01\n# Source: a, b\n" + CLEAN,
    "many comments": "# note\n" * 30 + CLEAN,
    "group names": "Customer,,Order\n" + CLEAN,
    "numpy's header": "# " + CLEAN,
    "all quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "space after commas": CLEAN.replace(",", ", "),
    "space before a quote": CLEAN.replace(",", ", ").replace("Bob Lee", '"Bob Lee"'),
    "spaces around numbers": CLEAN.replace("1234.5", " 1234.5 ").replace("\n2,", "\n+2 ,"),
    "spaces after names": CLEAN.replace("id,name,price", "id ,name ,price "),
    "delimiter at each end": CLEAN.replace("\n", ",\n"),
    "pandas index": ",id,name,price\n0,1,Zoë,1234.5\n1,2,Bob Lee,-0.25\n2,3,NA,7\n",
    "exponents": CLEAN.replace("1234.5", "1.2345E+03"),
}


@pytest.mark.parametrize("contents", SAME.values(), ids=SAME)
def test_files_as_people_save_them_give_the_same_table(tmp_path, contents):
    found = table(save(tmp_path, contents))
    assert found.to_pydict() == RIGHT
    assert found.schema.types == [pa.int64(), pa.large_string(), pa.float64()]


REFUSED = {
    "no header": ("1,a,0.5\n2,b,1.5\n", r"Line 1 .* value '1'.* names="),
    "short header": ("a,b\n1,2,3\n4,5,6\n", r"Line 2 .* 3 fields where the table has 2"),
    "short row": (CLEAN + "4,Eve\n", r"Line 5 .* 2 fields where the table has 3: '4,Eve'"),
    "long row after a break": ('a,b\n1,"x\ny"\n\n2,x,y\n3,z\n', r"Line 5 .* 3 fields .* Quote"),
    "code fence": ("```csv\n" + CLEAN + "4,a,1\n```\n", r"Line 7 .* 1 field where the table has 3: '```'"),
    "sentences": ("text\nHello, world\nBye, then\n", r"Line 2 .* 2 fields where the table has 1"),
    "one column of decimal commas": ("price\n1,5\n2,5\n", r"Line 2 .* 2 fields .* delimiter="),
    "two delimiters": ("a,b;c\n1,2;3\n", r"',' or ';'.*delimiter="),
    "unclosed quote": ('a,b\n1,x\n2,"y\n3,z\n', r"line 3 .* does not end .*quoting=False"),
    "text after a quote": ('a,b\n1,x\n2,"y" he said\n', r"Line 3 .* after its closing quote.*quoting=False"),
    "cp1252": (CLEAN.encode("cp1252"), r"Line 2 .* not utf-8.*encoding="),
    "UTF-16 with no mark": (CLEAN.encode("utf-16-le"), 'encoding="utf-16-le"'),
    "totals": (CLEAN + "Total,,1241.25\n", r"Line 5 .* totals.*'price'"),
    "units": ("id,weight\n,kg\n1,2.5\n2,3\n", r"'weight'.* line 2 .* 'kg'.*nulls="),
    "spreadsheet error": (CLEAN.replace("-0.25", "#DIV/0!"), r"'price'.* line 3 .* '#DIV/0!'.*types="),
    "currency": ("p\n$1.50\n$2\n", r"'p' .* unit.* line 2 .*'\$1.50'"),
    "brackets": ("p\n1.5\n(2.5)\n", r"'p' .* sign.* line 3 "),
    "thousands": ('id,p\n1,"1,234.5"\n2,3\n', r"line 2 .* '1,234.5'.*decimal="),
    "comma or thousands": ("id;p\n1;1,234\n2;12\n", r"line 2 .* '1,234'.*decimal="),
    "point among decimal commas": ("n;p\n1.234;0,5\n12;1,5\n", r"'n'.* line 2 .* '1.234'.*decimal="),
    "pairs in a TSV": ("id\tlabels\n1\t3,10\n2\t27\n", r"'labels'.* '3,10'"),
    "local dates": ("d\n01/02/2024\n03/04/2024\n", r"'d'.* line 2 .* '01/02/2024'.*%d/%m/%Y"),
    "no such day": ("d\n2024-01-31\n2024-02-30\n", r"does not exist: line 3 .* '2024-02-30'"),
    "some zones": ("t\n2024-01-01T10:00Z\n2024-01-01T10:00\n", r"zone.* line 3 "),
    "id among fractions": ("x\n0.5\n9007199254740993\n", r"round: line 3 "),
    "a name twice": ("a,a\n1,2\n", "2 columns named 'a'"),
    "only a header": ("a,b\n", "no rows"),
    "nothing": ("", "no rows"),
}


@pytest.mark.parametrize(("contents", "message"), REFUSED.values(), ids=REFUSED)
def test_unclear_files_get_a_message_with_the_line_the_value_and_the_fix(tmp_path, contents, message):
    with pytest.raises(ValueError, match=message):
        table(save(tmp_path, contents))


UTC = dt.UTC
READ_AS = [
    ("x\n007\n12\n", {}, ["007", "12"]),
    ('x\nNA\nnull\n1\nabc\n "q" \n', {}, ["NA", "null", "1", "abc", ' "q" ']),
    ("x,y\nNA,1\n,1\nb,1\n", {"nulls": ["NA"]}, [None, "", "b"]),
    ("x,y\n1,a\nNA,a\n,a\nnull,a\n9007199254740993,a\n", {}, [1, None, None, None, 2**53 + 1]),
    ('x\n1\n""\n\n2\n', {}, [1, None, 2]),
    ("x\n1\n?\n-999\n", {"nulls": ["?", "-999"]}, [1, None, None]),
    ("x\n1\n99999999999999999999\n", {}, ["1", "99999999999999999999"]),
    ("x\n1\n2\n3\n4\n5\n6\n7\n8\nab\ncd\nef\ngh\n", {}, [*"12345678", "ab", "cd", "ef", "gh"]),
    ("x\n0x10\n0x11\n", {}, ["0x10", "0x11"]),
    ("x\n1\n-inf\n1e3\n", {}, [1.0, -math.inf, 1000.0]),
    ("x,y\n,1\n,2\n", {}, [None, None]),
    ("x\nTRUE\nfalse\nNA\n", {}, [True, False, None]),
    ("x\n2024-01-31\n", {}, [dt.date(2024, 1, 31)]),
    (
        "x\n2024-01-31\n2024-01-31 10:00:00.123456789\n",
        {},
        [dt.datetime(2024, 1, 31), dt.datetime(2024, 1, 31, 10, 0, 0, 123456)],
    ),
    ("x\n2024-01-31T10:00Z\n2024-01-31 15:30:00+05:30\n", {}, [dt.datetime(2024, 1, 31, 10, tzinfo=UTC)] * 2),
    ("x\n01/02/2024\nNA\n", {"types": {"x": "%d/%m/%Y"}}, [dt.date(2024, 2, 1), None]),
    ("x\n1/2/2024 9:30\n", {"types": {"x": "%m/%d/%Y %H:%M"}}, [dt.datetime(2024, 1, 2, 9, 30)]),
    ("x\n007\n12.0\n", {"types": {"x": "int16"}}, [7, 12]),
    ("x\n1\n2.50\n", {"types": {"x": str}}, ["1", "2.50"]),
    ("x\n1\n0\n", {"types": {"x": bool}}, [True, False]),
    ("x\n1\n", {"types": {"x": pa.float32()}}, [1.0]),
    ('x\n"1,234"\n"1,234,567"\n', {"decimal": "."}, [1234, 1234567]),
    ("x;y\n1.234,5;a\n1\u00a0234;a\n0,5;a\n1.234;a\n", {"decimal": ","}, [1234.5, 1234.0, 0.5, 1234.0]),
    ("x;y\n1,234;0,5\n", {}, [1.234]),
    ("x;y\n1.234;0.5\n", {}, [1.234]),
    ("x;y\n1,5;a\n", {"types": {"x": "float32"}, "decimal": ","}, [1.5]),
    ("1,a\n2,b\n", {"names": ["x", "y"]}, [1, 2]),
    ("1,5;a\n2,5;b,c\n", {"names": ["x", "y"]}, [1.5, 2.5]),
    ("x,0.5\n1,2\n", {"names": ["x", "0.5"]}, [1]),
    ("x,2019,2020\na,1,2\n", {}, ["a"]),
    ("0,1,2,x\n5,6,7,8\n", {}, [8]),
    ("x y\n1 2\n", {"delimiter": " "}, [1]),
    ("x\nZoë €\n".encode("cp1252"), {"encoding": "cp1252"}, ["Zoë €"]),
    ("x\n日本\n".encode("utf-16-le"), {"encoding": "UTF-16LE"}, ["日本"]),
    ('x,y\n5" nail,1\n"a,""b""\r\nc",2\n', {}, ['5" nail', 'a,"b"\r\nc']),
    ('x,y\n"a,1\nb",2\n', {"quoting": False}, ['"a', 'b"']),
    ('x\ty\n"Hi," he said\t1\n"Bye\t2\n', {}, ['"Hi," he said', '"Bye']),
    ('x\ty\n"a\nb"\t1\n"c ""d"""\t2\n', {}, ["a\nb", 'c "d"']),
    ("x,n\nhello,1\nworld,5\ntotal,2\n", {}, ["hello", "world", "total"]),
]


@pytest.mark.parametrize(("contents", "options", "right"), READ_AS)
def test_cells_are_read_as(tmp_path, contents, options, right):
    found = values(gs.Csv(save(tmp_path, contents), **options), ["x"])["x"]
    assert (found, list(map(type, found))) == (right, list(map(type, right)))


def test_a_tsv_that_reads_both_ways_asks_which(tmp_path):
    path = save(tmp_path, 'id\ttext\n1\t"one\n2\ttwo\n3\tthree"\n', "data.tsv")
    with pytest.raises(ValueError, match=r"1 rows if .* line 2 on, and 3 if .* quoting="):
        table(path)
    assert values(gs.Csv(path, quoting=False))["text"] == ['"one', "two", 'three"']
    assert values(gs.Csv(path, quoting=True))["text"] == ["one\n2\ttwo\n3\tthree"]


def test_a_column_in_doubt_matters_only_if_selected(tmp_path):
    assert values(save(tmp_path, "id,p\n1,$1\n2,$2\n"), ["id"]) == {"id": [1, 2]}


def test_types_are_settled_over_the_whole_file(tmp_path):
    count = 300_000
    path = save(tmp_path, "x,y,z\n" + "".join(f"{i},{i},{-i}\n" for i in range(count)) + "0.5,oops,NA\n")
    assert values(path, ["x"])["x"] == [*range(count), 0.5]
    scan = open_source(path)
    assert scan.statistics("z") == (1 - count, 0, True)
    with pytest.raises(ValueError, match=r"'y' holds numbers, but not only: line 300,002 of .*data.csv has 'oops'"):
        scan.type_of("y")
    with pytest.raises(ValueError, match=r"'x' cannot be read as int32: line 300,002 .* '0.5'"):
        open_source(gs.Csv(path, types={"x": "int32"}))


def test_files_share_types_and_match_columns_by_name(tmp_path):
    save(tmp_path, "a,b\n1,12\n", "part_2.csv")
    save(tmp_path, "b;a;c\n007;0.5;x\n", "part_10.csv")
    save(tmp_path, "other\n", "part_3.csv")
    assert values(tmp_path, ["a", "b", "_row"]) == {"a": [1.0, 0.5], "b": ["12", "007"], "_row": [0, 1]}
    with pytest.raises(ValueError, match=r"'c' is in .*part_10.csv but not in .*part_2.csv"):
        table(tmp_path)


@pytest.mark.parametrize("seed", range(30))
def test_any_text_survives_wherever_the_blocks_end(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(survey, "SURVEY_BYTES", rng.randint(1, 200))
    monkeypatch.setattr(survey, "_STRETCH_BYTES", 300)
    monkeypatch.setattr(decoding, "_SMALLEST_CHUNK", rng.randint(1, 40))
    letters = ["a", "é", "日", '"', ",", ";", "\t", "\r\n", "\n", "\r", " ", "\ufeff", "\0"]
    rows = [["".join(rng.choices(letters, k=rng.randint(0, 6))) for _ in "xy"] + [f"w{i}"] for i in range(40)]
    text, delimiter = io.StringIO(newline=""), rng.choice(",;\t")
    writer = csv.writer(text, delimiter=delimiter, quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    writer.writerows([["x", "y", "z"], *rows])
    path = save(tmp_path, text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))
    found = values(gs.Csv(path, types={"x": str, "y": str}), piece_bytes=rng.choice([1, 500]))
    assert [list(row) for row in zip(*found.values(), strict=True)] == rows


def test_an_unclosed_quote_is_refused_without_reading_on(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "LONGEST_RECORD", 1 << 20)
    with pytest.raises(ValueError, match=r"line 3 .* within 1 MiB"):
        table(save(tmp_path, 'a,b\n1,x\n2,"y\n' + "3,z\n" * 1_000_000))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"delimiter": ", "}, "one ASCII character"),
        ({"names": "abc"}, "list of strings"),
        ({"names": ["a", "a"]}, "of its own"),
        ({"nulls": [-999]}, "list of strings"),
        ({"encoding": "klingon"}, "no text encoding"),
        ({"encoding": "hex"}, "no text encoding"),
        ({"types": ["int8"]}, "map names to types"),
        ({"types": {"id": "number"}}, r"types\['id'\] must be"),
        ({"types": {"prize": "int8"}}, "Did you mean 'price'"),
        ({"types": {"name": "%d/%m/%Y"}}, "line 2 .* 'Zoë'"),
        ({"types": {"price": "float32"}, "decimal": ","}, "line 2 .* '1234.5'"),
        ({"decimal": "comma"}, "decimal must be"),
        ({"quoting": "no"}, "True or False"),
    ],
)
def test_bad_options_are_named(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        table(gs.Csv(save(tmp_path, CLEAN), **options))


def test_the_flights_read_as_spark_wrote_them(shared):
    found = table(shared / "flights2k.csv")
    assert (len(found), sum(found["distance"].to_pylist()), found["dep_delay"].null_count) == (2000, 2_055_189, 54)
    assert found["time_hour"].type == pa.timestamp("us", "UTC")
    assert found["tailnum"].null_count == 0
    assert table(gs.Csv(shared / "flights2k.csv", nulls=["NA", ""]))["tailnum"].null_count == 19
