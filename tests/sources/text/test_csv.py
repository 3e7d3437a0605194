import csv
import datetime as dt
import io
import math
import random
from collections import UserList
from types import MappingProxyType

import pandas as pd
import pyarrow as pa
import pytest

import gpu_shuffle as gs
from gpu_shuffle.sources.opening import open_source
from gpu_shuffle.sources.text import counting, decoding, records
from tests.sources.text.reading import save, table, values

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
    "bare delimiters": CLEAN.replace("\n2", "\n,\n2") + ",,,,\n",
    "delimiter after each row": CLEAN.replace("\n", ",\n").replace("price,", "price"),
    "delimiter after the header": CLEAN.replace("price", "price,"),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "thousands and decimal commas": SEMICOLONS.replace(".", ",").replace("1234", "1.234"),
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
    "short row after a break": ('a,b\n1,"x,\ny"\n2\n3,z\n', r"Line 4 .* 1 field "),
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
    "thousands or a fraction": ('id,p\n1,"1,234"\n2,3\n', r"""two ways: line 2 .* '1,234'.*="\." or decimal=","""),
    "both decimal marks": ('p\n"1,234.5"\n"1.234,5"\n', r"no one decimal mark fits: line 2 "),
    "thousands beyond int64": ('p\n"99,999,999,999,999,999,999"\n', r"no one decimal mark fits: line 2 "),
    "day or month first": ("d\n01.02.2024\n12.12.2024\n", r'several ways.*"%d.%m.%Y"} or .*"%m.%d.%Y"'),
    "day and month first": ("d\n31/01/2024\n01/31/2024\n", "no usual format fits"),
    "no century": ("d\n01/31/24\n", r'no century.*"%m/%d/%y"'),
    "MovieLens ratings": ("1::10::5::900\n2::11::4::901\n", r"separated by '::'.*delimiter='::'"),
    "MovieLens films": ("1::Up, Up::A|B\n2::Heat::C|D\n", r"separated by '::'"),
    "Hive": ("a\x01b\n1\x012\n", r"separated by '\\x01'"),
    "one column with pipes": ("genres\nAction|Drama\nComedy|Romance\n", r"Line 2 .* 'genres'.*delimiter=','"),
    "pipes after a null": ("genres\n\nAction|Drama\nComedy|Romance\n", r"Line 3 .* 'genres'.*delimiter=','"),
    "pipes after a quoted null": ('film genres\n""\nA|B\nC|D\n', r"Line 3 .*delimiter=','"),
    "tabs after a null": ("full name,tags\n\nx,A\tB\ny,C\tD\n", r"Line 3 .*delimiter=','"),
    "pipes after a plain row": ("genres\nWar\nA|B\nC|D\nE|F\n", r"Line 3 .* 'genres'.*delimiter=','"),
    "pipes and a bad row": ("id,tags\nx,A|B\ny,C,D|E\nz,F|G\n", r"Line 2 .* 'id,tags'.*delimiter=','"),
    "a late extra field": ("a,b\n" + "1,2,\n" * 300 + "1,2,3\n", r"a field more .* line 302 .* '3'"),
    "comma or thousands": ("id;p\n1;1,234\n2;12\n", r"line 2 .* '1,234'.*decimal="),
    "point among decimal commas": ("n;p\n1.234;0,5\n12;1,5\n", r"'n'.* line 2 .* '1.234'.*decimal="),
    "pairs in a TSV": ("id\tlabels\n1\t3,10\n2\t27\n", r"'labels'.* '3,10'"),
    "local dates": ("d\n01/02/2024\n03/04/2024\n", r"'d'.* line 2 .* '01/02/2024'.*%d/%m/%Y"),
    "no such day": ("d\n2024-01-31\n2024-02-30\n", r"does not exist: line 3 .* '2024-02-30'"),
    "some zones": ("t\n2024-01-01T10:00Z\n2024-01-01T10:00\n", r"zone.* line 3 "),
    "id among fractions": ("x\n0.5\n9007199254740993\n", r"round: line 3 "),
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
    ('x\n1\n""\n2\n', {}, [1, None, 2]),
    ("x\n\n1\n\n2\n\n", {"nulls": [""]}, [None, 1, None, 2, None]),
    ("\n1\n", {"nulls": [""], "names": ["x"]}, [None, 1]),
    ("x\n2024/01/02\nNA\n", {}, [dt.date(2024, 1, 2), None]),
    ("x\n1 May 2024\n31 Jan 2024\n", {}, [dt.date(2024, 5, 1), dt.date(2024, 1, 31)]),
    ("x\n1-May-2024\n2-August-2024\n", {}, [dt.date(2024, 5, 1), dt.date(2024, 8, 2)]),
    ("x\n01.02.2024\n31.01.2024\n", {}, [dt.date(2024, 2, 1), dt.date(2024, 1, 31)]),
    ("x\n1/2/2024\n1/31/2024\n", {}, [dt.date(2024, 1, 2), dt.date(2024, 1, 31)]),
    ("x\n02/02/2024\n", {}, [dt.date(2024, 2, 2)]),
    ("x\n1/31/2024 1:05 PM\n", {}, [dt.datetime(2024, 1, 31, 13, 5)]),
    ("x\n2024/01/31 11:00:00 +0100\n", {}, [dt.datetime(2024, 1, 31, 10, tzinfo=UTC)]),
    ('x\n"1,300"\n2.5\n', {}, [1300.0, 2.5]),
    ('x\n"1,300.00"\n', {}, [1300.0]),
    ('x\n"1,234"\n"9,007,199,254,740,993"\n', {}, [1234, 2**53 + 1]),
    ("1::a:b\n2::\n3:::c\n", {"delimiter": "::", "names": ["n", "x"]}, ["a:b", "", ":c"]),
    ('x::y\n"a::\n\x0e"::1\nb::"c"', {"delimiter": "::"}, ["a::\n\x0e", "b"]),
    ("y§x\n1§¨\n", {"delimiter": "§"}, ["¨"]),
    ('n,x\n1,"say \\"hi\\", ok"\n2,"\\\\,"\n3,C:\\data\n', {"escape": "\\"}, ['say "hi", ok', "\\,", "C:\\data"]),
    ("a\\\tb\\\nc\t1\nd\t2\n", {"escape": "\\", "names": ["x", "n"]}, ["a\tb\nc", "d"]),
    ("1\ta\n\\N\tb\n", {"escape": "\\", "names": ["x", "y"]}, [1, None]),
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


@pytest.mark.parametrize(
    ("contents", "right", "count"),
    [('x\n1\n""\n\n2\n', [1, None, 2], 1), ("x,y\n1,a\n,\n\n2,b\n , \n", [1, 2], 2)],
)
def test_blank_rows_that_may_be_nulls_are_left_out_with_a_warning(tmp_path, contents, right, count):
    with pytest.warns(UserWarning, match=f"all blank are left out: {count} in"):
        assert values(save(tmp_path, contents))["x"] == right


@pytest.mark.parametrize(
    "contents",
    ["Sales\nx;n\na;1\n", "Sales report\n\nx;y\na;b\n", "Sales report\nx,y,z\na,b,c\n", "Sales,,\nx,y,z\na,b,c\n"],
)
def test_a_title_that_could_be_the_header_is_left_out_with_a_warning_also_from_a_cache(tmp_path, contents):
    path = save(tmp_path, contents)
    for _ in range(2):
        with pytest.warns(UserWarning, match="is taken for the header, and 'Sales"):
            assert values(path, cache_dir=tmp_path)["x"] == ["a"]


@pytest.mark.timeout(10)
def test_a_long_run_of_digits_in_the_header_takes_linear_time(tmp_path):
    assert values(save(tmp_path, "1" * 300_000 + "a,x\n1,2\n"), ["x"]) == {"x": [2]}


def test_an_escaped_line_end_does_not_end_the_record_that_an_error_names(tmp_path):
    path = save(tmp_path, "x,y\n1,a\\\nb\n2,c\n3,d\\\n4,e\n")
    with pytest.raises(ValueError, match=r"Line 5 .* 3 fields"):
        table(gs.Csv(path, escape="\\"))


def test_repeated_names_are_numbered_as_in_pandas(tmp_path):
    assert values(save(tmp_path, "x,x,y\n1,2,3\n")) == {"x": [1], "x.1": [2], "y": [3]}
    path = save(tmp_path, "x,x,x.1,x\n1,2,3,4\n")
    assert values(path) == pd.read_csv(path).to_dict("list")


@pytest.mark.parametrize(
    ("contents", "names"),
    [
        ("x,x,y\n1,2,3\n", ["x", "x2", "y"]),
        ("x,x,y\na,b,c\n", ["x", "x2", "y"]),
        ("X,Y\na,b\n", ["x", "y"]),
        ("y,x\na,b\n", ["x", "y"]),
        ("name,age\nBob,7\n", ["x", "y"]),
    ],
)
def test_names_that_differ_from_the_header_do_not_make_it_a_row(tmp_path, contents, names):
    with pytest.raises(ValueError, match=r"Line 1 .* seems to be a header"):
        open_source(gs.Csv(save(tmp_path, contents), names=names))


def test_movielens_is_four_columns_of_integers(tmp_path):
    path, names = save(tmp_path, "1::10::5::900\n2::11::4::901\n", "ratings.dat"), ["user", "film", "stars", "time"]
    found = table(gs.Csv(path, delimiter="::", names=names))
    assert found.schema.types == [pa.int64()] * 4
    assert found.to_pydict() == {"user": [1, 2], "film": [10, 11], "stars": [5, 4], "time": [900, 901]}
    with pytest.raises(ValueError, match="delimiter='::'"):
        table(gs.Csv(path, names=names))


def test_a_spelling_must_fit_every_row_of_every_file(tmp_path):
    save(tmp_path, "d\n" + "01/02/2024\n" * 3, "1.csv")
    last = save(tmp_path, "d\n01/02/2024\n01/13/2024\n", "2.csv")
    assert values(tmp_path)["d"] == [dt.date(2024, 1, 2)] * 4 + [dt.date(2024, 1, 13)]
    last.write_text("d\n01/02/2024\n13/01/2024\n")
    assert values(tmp_path)["d"] == [dt.date(2024, 2, 1)] * 4 + [dt.date(2024, 1, 13)]


def test_options_may_be_any_sequence_or_mapping(tmp_path):
    options = {"names": UserList(["x", "y"]), "nulls": UserList(["?"]), "types": MappingProxyType({"x": "float32"})}
    assert values(gs.Csv(save(tmp_path, "1,?\n2,b\n"), **options)) == {"x": [1.0, 2.0], "y": [None, "b"]}


def test_a_tsv_that_reads_both_ways_asks_which(tmp_path):
    path = save(tmp_path, 'id\ttext\n1\t"one\n2\ttwo\n3\tthree"\n', "data.tsv")
    with pytest.raises(ValueError, match=r"1 rows if .* line 2 on, and 3 if .* quoting="):
        table(path)
    assert values(gs.Csv(path, quoting=False))["text"] == ['"one', "two", 'three"']
    assert values(gs.Csv(path, quoting=True))["text"] == ["one\n2\ttwo\n3\tthree"]


def test_a_column_of_unclear_type_matters_only_if_selected(tmp_path):
    assert values(save(tmp_path, "id,p\n1,$1\n2,$2\n"), ["id"]) == {"id": [1, 2]}


def test_types_are_inferred_over_the_whole_file(tmp_path):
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
    assert values(tmp_path, ["c"]) == {"c": [None, "x"]}
    save(tmp_path, "p,q\nr,s\n", "part_4.csv")  # Or a file with no header, whose first row would be lost.
    with pytest.raises(ValueError, match=r"'a' is in .*part_2.csv but not in .*part_4.csv, which has none of"):
        table(tmp_path)


@pytest.mark.parametrize("seed", range(30))
def test_any_text_survives_wherever_the_chunks_end(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(counting, "COUNT_BYTES", rng.randint(1, 200))
    monkeypatch.setattr(counting, "_FRAGMENT_BYTES", 300)
    monkeypatch.setattr(decoding, "_SMALLEST_CHUNK", rng.randint(1, 40))
    letters = ["a", "é", "日", '"', ",", ";", "\t", "\r\n", "\n", "\r", " ", "\ufeff", "\0"]
    rows = [["".join(rng.choices(letters, k=rng.randint(0, 6))) for _ in "xy"] + [f"w{i}"] for i in range(40)]
    text, delimiter = io.StringIO(newline=""), rng.choice(",;\t")
    writer = csv.writer(text, delimiter=delimiter, quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    writer.writerows([["x", "y", "z"], *rows])
    path = save(tmp_path, text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))
    found = values(gs.Csv(path, types={"x": str, "y": str}), piece_bytes=rng.choice([1, 500]))
    assert [list(row) for row in zip(*found.values(), strict=True)] == rows


@pytest.mark.parametrize("seed", range(30))
def test_escapes_and_long_delimiters_survive_wherever_the_chunks_end(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(counting, "COUNT_BYTES", rng.randint(1, 200))
    monkeypatch.setattr(decoding, "_SMALLEST_CHUNK", rng.randint(1, 40))
    delimiter, quoting = rng.choice([",", "\t", "::", "~|~"]), rng.random() < 0.5
    letters = ["a", "N", '"', "\\", "\r\n", "\n", " ", "\x0e", delimiter, delimiter[0]]
    rows = [["".join(rng.choices(letters, k=rng.randint(0, 5))) for _ in "xy"] + [f"w{i}"] for i in range(30)]

    def written(cell):
        escaped = '"\\' if quoting else "\\\r\n" + delimiter[0]
        cell = "".join("\\" * (letter in escaped) + letter for letter in cell)
        return f'"{cell}"' if quoting else cell

    path = save(tmp_path, "".join(delimiter.join(map(written, row)) + "\n" for row in [["x", "y", "z"], *rows]))
    source = gs.Csv(path, delimiter=delimiter, escape="\\", quoting=quoting, types={"x": str, "y": str})
    assert [list(row) for row in zip(*values(source, piece_bytes=1).values(), strict=True)] == rows


def test_an_unclosed_quote_is_refused_without_reading_on(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "LONGEST_RECORD", 1 << 20)
    with pytest.raises(ValueError, match=r"line 3 .* within 1 MiB"):
        table(save(tmp_path, 'a,b\n1,x\n2,"y\n' + "3,z\n" * 1_000_000))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"delimiter": ""}, "delimiter must be"),
        ({"delimiter": '","'}, "no quote"),
        ({"escape": "\\\\"}, "one ASCII character"),
        ({"escape": ","}, "no delimiter"),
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
