"""What a file says about its own cells, its encoding and its size; and that writing problems harms no other file."""

import json
import tracemalloc
import zipfile
from dataclasses import replace
from pathlib import Path

import datasets
import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

from launch.prepare.data import read_data
from launch.settings.load import load_settings
from problems import Problem, ProblemError, read_problems, write_problems
from problems.io.importer import Import, make_question
from problems.io.questions import import_table
from problems.io.table import read_items, read_table
from problems.io.text import read_text
from problems.io.writers import write_table

HOW = Import(state=["body"], question="Which?", label="topic")
ENGLISH = "My parcel is two weeks late and nobody answers the phone\n"


def pairs(found):
    return [(problem.state, problem.label) for problem in found.problems]


def workbook(path, rows, edit=lambda xml: xml, strings=()):
    """`edit` changes the sheet's XML, and `strings` are shared as Excel shares them."""
    book = openpyxl.Workbook()
    for row in [("body", "topic", "total"), *rows]:
        book.active.append(row)
    book.save(path)
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    parts["xl/worksheets/sheet1.xml"] = edit(parts["xl/worksheets/sheet1.xml"])
    items = "".join(f"<si><t>{text}</t></si>" for text in strings)
    parts["xl/sharedStrings.xml"] = f'<sst xmlns="{openpyxl.xml.constants.SHEET_MAIN_NS}">{items}</sst>'
    listed = f'<Override PartName="/xl/sharedStrings.xml" ContentType="{openpyxl.xml.constants.SHARED_STRINGS}"/>'
    parts["[Content_Types].xml"] = parts["[Content_Types].xml"].replace("</Types>", f"{listed}</Types>")
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in parts.items():
            archive.writestr(name, text)
    return path


def appending(row):
    return lambda xml: xml.replace("</sheetData>", f"{row}</sheetData>")


def test_a_workbooks_escapes_are_undone_once(tmp_path):
    shared = appending('<row r="3"><c r="A3" t="s"><v>0</v></c></row>')
    path = workbook(tmp_path / "t.xlsx", [["a_x0009_b _xD83D__xDE00_"]], shared, ["a_x000D_\nb _x005F_x000D_"])
    assert [row.cells["body"] for row in read_table(path, ["body"], [])] == ["a\tb 😀", "a\nb _x000D_"]


def test_text_that_looks_like_an_escape_survives_being_written(tmp_path):
    write_table(path := tmp_path / "t.xlsx", ".xlsx", ["body"], [["a_x000D_x0041_b"]])
    assert [row.values for row in read_table(path, ["body"], [])] == [["a_x000D_x0041_b"]]


def test_the_sheets_that_are_left_out_are_named(tmp_path):
    book = openpyxl.load_workbook(path := workbook(tmp_path / "t.xlsx", [("a", "x"), ("b", "y")]))
    book.copy_worksheet(book.active).title = "February"
    book.save(path)
    assert import_table(path, [HOW]).notes == [f"{path}: read the sheet 'Sheet', and left out 'February'."]


def test_an_error_or_an_uncomputed_formula_is_never_a_text_a_label_or_a_reference(tmp_path):
    rows = [("a", "x", "#REF!"), ("b", "y", "=1+1"), ("#DIV/0!", "x"), ("c", "#NAME?"), ("d", "=B2")]
    saved = '<row r="7"><c r="A7" t="str"><f>A2</f><v>#N/A</v></c><c r="B7" t="str"><f>""</f><v/></c></row>'
    found = import_table(workbook(tmp_path / "t.xlsx", rows, appending(saved)), [HOW])
    assert pairs(found) == [("a", "x"), ("b", "y"), ("#N/A", None)]
    assert all(words in fault for words, fault in zip(["#DIV/0!", "#NAME?", "=B2"], found.faults, strict=True))
    path = workbook(tmp_path / "t.xlsx", rows[:2])
    assert [row.values[2] for row in read_table(path, ["body"], [], every_row=True)] == ["#REF!", "=1+1"]
    assert [item.columns["total"] for _, item in read_items(path, template="{body}")] == [None, None]


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_a_hidden_sheet_is_not_read_even_if_no_other_has_the_columns(state, tmp_path):
    book = openpyxl.load_workbook(path := workbook(tmp_path / "t.xlsx", [("a", "x"), ("b", "y")]))
    book.create_sheet("Shown").append(["subject", "owner"])
    book.worksheets[0].sheet_state, book.active = state, 1
    book.save(path)
    with pytest.raises(ProblemError, match="subject, owner"):
        import_table(path, [HOW])


def test_a_cell_far_below_the_last_row_or_a_huge_one_is_refused(tmp_path):
    far = appending('<row r="2000000000"><c r="A2000000000"><v>1</v></c></row>')
    with pytest.raises(ProblemError, match="row 2,000,000,000"):
        list(read_table(workbook(tmp_path / "t.xlsx", [], far), ["body"], [], every_row=True))
    parquet.write_table(pyarrow.table({"body": ["x" * 2**26, *"abc"]}), tmp_path / "t.parquet")
    for path in (workbook(tmp_path / "t.xlsx", [], strings=["x" * 2**26]), tmp_path / "t.parquet"):
        with pytest.raises(ProblemError, match="a cell of over 32 MB"):
            list(read_table(path, ["body"], []))
    parquet.write_table(pyarrow.table({"body": [["x" * 600_000] * 2, ["y"]]}), tmp_path / "t.parquet")
    faults = [row.fault for row in read_table(tmp_path / "t.parquet", ["body"], [])]
    assert faults == ["longer than 1,000,000 characters", None]


@pytest.mark.parametrize(
    ("name", "header", "row"), [("t.csv", "body,n\n", "%s,1\n"), ("t.jsonl", "", '{"body": "%s"}\n')]
)
def test_a_huge_line_is_one_bad_row_and_is_never_held_whole(name, header, row, tmp_path):
    (path := tmp_path / name).write_text(header + row % ("x" * 2**27) + row % "b")
    tracemalloc.start()
    rows = list(read_table(path, ["body"], []))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert "longer than 1,000,000" in rows[0].fault and peak < 2**27
    assert [(row.line - bool(header), row.cells) for row in rows] == [(1, {}), (2, {"body": "b"})]


def test_a_json_array_on_one_long_line_is_read(tmp_path):
    (path := tmp_path / "t.json").write_text(json.dumps([{"body": "x" * 900_000}] * 5))
    assert [len(row.cells["body"]) for row in read_table(path, ["body"], [])] == [900_000] * 5


def test_a_parquet_file_that_packs_well_is_read_unless_it_would_fill_the_memory(tmp_path, monkeypatch):
    table = pyarrow.table({"body": ["a"] * 400, "system": ["Be helpful. " * 10_000] * 400})
    parquet.write_table(table, path := tmp_path / "t.parquet", use_dictionary=False, compression="zstd")
    assert [row.cells for row in read_table(path, ["body"], [])] == [{"body": "a"}] * 400
    monkeypatch.setattr("problems.io.formats.LARGE_PART_BYTES", 2**25)
    with pytest.raises(ProblemError, match="would unpack to 45 MB"):
        list(read_table(path, ["body"], []))


def test_a_parquet_files_bytes_are_text_and_its_floats_have_no_extra_digits(tmp_path):
    table = pyarrow.table({"body": ["café".encode(), b"\xff"], "n": pyarrow.array([0.1, 2], "float32")})
    parquet.write_table(table, path := tmp_path / "t.parquet")
    good, bad = read_table(path, ["body", "n"], [])
    assert good.cells == {"body": "café", "n": 0.1} and "in place of a value" in bad.fault


def test_a_merged_cell_belongs_to_each_of_its_rows_and_a_postcode_keeps_its_zeros(tmp_path):
    book = openpyxl.load_workbook(path := workbook(tmp_path / "t.xlsx", [("a", "x"), ("b",), (501, "y"), (502,)]))
    book.active.merge_cells("B2:B3")
    book.active["A4"].number_format = "00000"
    book.save(path)
    assert pairs(import_table(path, [HOW])) == [("a", "x"), ("b", "x"), ("00501", "y"), ("502", None)]


def test_a_header_that_is_two_rows_tall_is_no_data(tmp_path):
    book = openpyxl.load_workbook(path := workbook(tmp_path / "t.xlsx", [(None, None, "sub"), ("a", "x"), ("b", "y")]))
    book.active.merge_cells("A1:A2")
    book.active.merge_cells("B1:B2")
    book.active["C1"] = "meta"
    book.save(path)
    assert pairs(import_table(path, [HOW])) == [("a", "x"), ("b", "y")]


def test_a_parquet_files_classes_come_as_their_names(tmp_path):
    classes = datasets.ClassLabel(names=["world", "sport"])
    features = datasets.Features(body=datasets.Value("string"), topic=classes, tags=datasets.List(classes))
    columns = {"body": ["a", "b", "c"], "topic": [1, 0, -1], "tags": [[0, 1], [1], []]}
    datasets.Dataset.from_dict(columns, features).to_parquet(path := tmp_path / "t.parquet")
    assert pairs(import_table(path, [HOW])) == [("a", "sport"), ("b", "world"), ("c", None)]
    assert import_table(path, [replace(HOW, label="tags")]).asked[0].options == ["sport", "world"]
    assert [row.values[1] for row in read_table(path, ["body"], [], every_row=True)] == [1, 0, -1]


@pytest.mark.parametrize(
    "cells",
    [
        ([True, False], [False, True]),
        ([1.0, 0.0], [0.0, 1.0]),
        ("[1 0]", "[0 1]"),
        ("[1. 0.]", "[0. 1.]"),
        ("[true, false]", "[False  True]"),
    ],
)
def test_a_label_with_a_place_for_each_tag_needs_their_names(cells, tmp_path):
    path = tmp_path / "t.json"
    path.write_text(json.dumps([{"body": f"t{n}", "topic": cell} for n, cell in enumerate(cells)]))
    found = import_table(path, [replace(HOW, options=["war", "art"])])
    assert [problem.meta["question_name"] for problem in found.problems if problem.label] == ["war", "art"]
    for options in ([], ["war", "art", "law"]):
        with pytest.raises(ProblemError, match="in 2 places"):
            import_table(path, [replace(HOW, options=options)])


@pytest.mark.parametrize(
    ("encoding", "line"),
    [
        ("cp1250", "Moja paczka się spóźnia, proszę o pomoc, błagam"),
        ("cp1254", "Kargom hâlâ gelmedi, yardım eder misiniz? Teşekkürler"),  # noqa: RUF001
        ("cp1254", "Siparişim gelmedi"),
        ("cp1250", "Hvala, račun nije točan"),
        ("cp1250", "Nem érkezett meg időben"),
        ("cp1257", "Siunta neatvyko, ačiū už pagalbą"),
        ("cp852", "Przesyłka nie dotarła"),
        ("iso8859-15", "Le cœur coûte 5 €"),
        ("mac-roman", "Où est mon colis ? Très déçu"),
        ("cp1255", "החבילה שלי מאחרת"),
        ("cp932", "荷物がまだ届きません"),
        ("cp949", "택배가 아직 안 왔어요"),
        ("koi8-r", "Моя посылка опаздывает"),
    ],
)
@pytest.mark.parametrize("above", ["", ENGLISH * 1000], ids=["alone", "late"])
def test_another_code_page_is_refused_until_it_is_named(encoding, line, above, tmp_path):
    (path := tmp_path / "t.txt").write_bytes((above + line).encode(encoding))
    with pytest.raises(ProblemError, match=f"line {len(above.splitlines()) + 1} .*--encoding"):
        read_text(path)
    assert read_text(path, encoding=encoding) == above + line


@pytest.mark.parametrize("text", ["a\x0b b\x1b\n\x02", "~{ab~} +AGE- \x07", '<meta charset="cp1252">é', "GIF89a,é"])
@pytest.mark.parametrize("below", ["", ENGLISH * 100], ids=["alone", "early"])
def test_valid_utf_8_is_read_whatever_it_resembles(text, below, tmp_path):
    (path := tmp_path / "t.txt").write_text(text + below)
    assert read_text(path, notes := []) == text + below and not notes


@pytest.mark.parametrize(
    "line", ["José", "È già così", "£5, 20 € …………", "Não, informações", "«\xa0Où\xa0?\xa0»", "naïve"]
)
@pytest.mark.parametrize("above", ["", ENGLISH * 1000], ids=["alone", "late"])
def test_a_few_western_letters_stay_western(line, above, tmp_path):
    (tmp_path / "t.txt").write_bytes((above + line + "\n").encode("cp1252"))
    assert read_text(tmp_path / "t.txt") == above + line + "\n"


def test_a_row_that_spells_a_columns_name_is_a_row(tmp_path):
    (path := tmp_path / "t.csv").write_text("body,topic\na,x\nBody,Topic\n")
    assert [row.values for row in read_table(path, ["body"], [], every_row=True)] == [["a", "x"], ["Body", "Topic"]]
    path.write_text("body\na\nBODY\n")
    assert [row.values for row in read_table(path, ["body"], [])] == [["a"], ["BODY"]]


@pytest.mark.parametrize("opening", ["Export\nBody\n", "Export\nMarch\nbody\n"])
def test_a_title_over_one_column_is_told_or_where_no_row_may_be_lost_refused(opening, tmp_path):
    (path := tmp_path / "t.csv").write_text(f"{opening}b\n")
    line, notes = opening.count("\n"), []
    assert [row.values for row in read_table(path, ["body"], notes)] == [["b"]]
    assert f"the header is line {line}" in notes[0]
    with pytest.raises(ProblemError, match=f"line {line} may be the header, or a row under 'Export'"):
        list(read_table(path, ["body"], [], every_row=True))


@pytest.mark.parametrize(
    ("kind", "labels", "given", "criteria", "read"),
    [
        ("choice", "HIGH new", {}, {"low": "Can wait", "mid": None, "high": None, "new": None}, {"high", "new"}),
        ("choice", "mid high", {"table.options": ["mid", "high"]}, {"mid": None, "high": None}, {"mid", "high"}),
        ("score", "mid high", {}, ["low: Can wait", "mid", "high"], {1, 2}),
    ],
)
def test_a_student_keeps_the_options_that_its_next_table_lacks(kind, labels, given, criteria, read, tmp_path):
    taught = make_question(kind, "Which?", ["low", "mid", "high"], {"low": "Can wait"})
    (tmp_path / "student.json").write_text(json.dumps({"version": 1, "questions": {"answer": taught.model_dump()}}))
    rows = "".join(f"row {n},{label}\n" for n, label in enumerate(labels.split() * 10))
    (tmp_path / "t.csv").write_text(f"body,topic\n{rows}")
    flags = {"table.state": "body", "table.label": "topic", "table.question": "Which?", "train.model": str(tmp_path)}
    train = read_data(load_settings(str(tmp_path / "t.csv"), flags | given, str(tmp_path / "run"))).pooled("train")
    assert train[0].question.criteria == criteria and {problem.label for problem in train} == read


def import_one_good_row_more(path):
    """One label makes no choice, so the bad rows may be the cause."""
    path.write_text(path.read_text() + '{"body": "b", "topic": "y"}\n')
    return import_table(path, [HOW])


@pytest.mark.parametrize(("count", "ending"), [(20, []), (21, ["There are more."])])
@pytest.mark.parametrize("read", [read_problems, import_one_good_row_more], ids=["problems", "table"])
def test_every_reader_lists_the_first_bad_rows_and_says_if_there_are_more(read, count, ending, tmp_path):
    (path := tmp_path / "t.jsonl").write_text('{"body": "a", "topic": "x", "n": NaN}\n' * count)
    with pytest.raises(ProblemError) as refused:
        read(path)
    listed = [f"{path}, line {line}: NaN is not valid JSON" for line in range(1, 21)]
    assert str(refused.value).splitlines() == listed + ending


def test_bad_rows_of_a_data_set_can_be_skipped_as_those_of_a_file_can(tmp_path):
    datasets.Dataset.from_dict({"body": ["a", ""]}).save_to_disk(tmp_path / "rows")
    source, notes = Path(f"hf:{tmp_path}/rows"), []
    with pytest.raises(ProblemError, match="line 2"):
        read_items(source, notes, "{body}")
    assert [item.state for _, item in read_items(source, notes, "{body}", skip_bad=True)] == ["a"]
    assert len(notes) == 1 and notes[0].endswith("(skipped)")


def test_writing_problems_keeps_permissions_links_and_neighbours(tmp_path):
    for name in ("private.jsonl", "private.jsonl.partial", "link.jsonl.partial"):
        (tmp_path / name).write_text("mine")
    (tmp_path / "private.jsonl").chmod(0o600)
    (tmp_path / "link.jsonl").symlink_to("private.jsonl")
    problems = [Problem(state="a", question=make_question("decision", "Late?", [], {}))]
    write_problems(tmp_path / "link.jsonl", problems, overwrite=True)
    assert read_problems(tmp_path / "private.jsonl") == problems and (tmp_path / "link.jsonl").is_symlink()
    assert (tmp_path / "private.jsonl").stat().st_mode & 0o777 == 0o600
    assert [path.read_text() for path in tmp_path.glob("*partial*")] == ["mine", "mine"]
