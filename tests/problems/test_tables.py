"""Tables of every kind, several questions of one, tags, and options from a file."""

import json

import datasets
import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

from problems import ProblemError
from problems.io import text
from problems.io.questions import import_table, imports, read_options
from problems.io.table import read_table
from problems.io.writers import defused

COLUMNS = {"text": ["Late, again", "Café bill", "Broken"], "team": ["shipping", "billing", "shipping"]}


def imported(path, questions=("Q?",), labels=("team",), kinds=(), files=(), like=None, **flags):
    return import_table(path, imports(questions, labels, kinds, files, state=["text"], **flags), like)


def saved(folder, kind):
    if kind == "xlsx":
        book = openpyxl.Workbook()
        book.active.append(["Another sheet"])
        sheet = book.create_sheet("rows")
        for row in (["A title"], [], list(COLUMNS), *zip(*COLUMNS.values(), strict=True), [None, None]):
            sheet.append(row)
        book.save(folder / "t.xlsx")
    elif kind == "parquet":
        parquet.write_table(pyarrow.table(COLUMNS), folder / "t.parquet")
    else:
        rows = datasets.Dataset.from_dict(COLUMNS).class_encode_column("team")
        datasets.DatasetDict(train=rows, test=rows.select([0])).save_to_disk(folder / f"t.{kind}")
    return folder / f"t.{kind}"


@pytest.mark.parametrize("kind", ["xlsx", "parquet", "folder"])
def test_every_kind_of_table_gives_the_same_problems(kind, tmp_path):
    found = imported(saved(tmp_path, kind)).problems
    assert {"text": [problem.state for problem in found], "team": [problem.label for problem in found]} == COLUMNS
    with pytest.raises(ProblemError, match="Did you mean 'team'"):
        imported(tmp_path / f"t.{kind}", labels=["teem"])


def test_a_data_sets_split_is_chosen_by_name(tmp_path):
    name = type(tmp_path)(f"hf:{saved(tmp_path, 'folder')}")
    assert len(list(read_table(name.with_name(f"{name.name}@test"), ["text"], []))) == 1
    with pytest.raises(ProblemError, match="train, test"):
        imported(name.with_name(f"{name.name}@dev"))


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet"])
def test_a_damaged_file_is_named(name, tmp_path):
    (tmp_path / name).write_text("text,team")
    with pytest.raises(ProblemError, match=f"cannot read .*{name}"):
        imported(tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_an_accent_far_down_a_file_is_read(encoding, tmp_path):
    (tmp_path / "t").write_bytes(("plain,words\r\n" * 10_000 + "café,“crème brûlée”\r\n").encode(encoding))
    assert text.read_text(tmp_path / "t") == "plain,words\n" * 10_000 + "café,“crème brûlée”\n"


def test_each_label_goes_with_its_question(tmp_path):
    (tmp_path / "t.csv").write_text("text,team,late\nx,a,yes\ny,b,\n,a,no\n")
    found = imported(tmp_path / "t.csv", ["Team?", "Late?"], ["team", "late"])
    rows = [(problem.state, problem.task, problem.question.instructions, problem.label) for problem in found.problems]
    assert rows[:2] == [("x", "team", "Team?", "a"), ("x", "late", "Late?", True)] and len(rows) == 4
    assert len(found.faults) == 1
    with pytest.raises(ProblemError, match="one --question for each --label"):
        imported(tmp_path / "t.csv", labels=["team", "late"])


@pytest.mark.parametrize(
    ("cells", "flags"),
    [
        ([["app", "card"], ["card", "app"], [], ["card"], None], {}),
        (['["app","card"]', "['Card', 'app']", "[]", "card", ""], {}),
        (["['app' 'card']", "['card' 'app']", "[]", "['card']", ""], {}),
        (["app; card", "card|app", "[]", "card", ""], {"kinds": ["tags"]}),
    ],
)
def test_a_column_of_lists_is_a_decision_for_each_tag(cells, flags, tmp_path):
    path = tmp_path / "t.jsonl"
    path.write_text("".join(json.dumps({"text": f"t{n}", "team": cell}) + "\n" for n, cell in enumerate(cells)))
    found = imported(path, ["Is it about {tag}?"], **flags)
    assert [problem.question.instructions for problem in found.problems[:2]] == [
        "Is it about app?",
        "Is it about card?",
    ]
    assert [problem.label for problem in found.problems] == [True] * 4 + [False] * 3 + [True, None, None]
    path.write_text('{"text": "u", "team": ["card", "new"]}')
    later = imported(path, ["Is it about {tag}?"], like=found, **flags)
    assert [problem.label for problem in later.problems] == [False, True] and "not asked about: new" in later.notes[0]


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("o.txt", "# Teams\nshipping: Parcels: late, or lost\n\n- billing\n"),
        ("o.json", '{"shipping": "Parcels: late, or lost", "billing": null}'),
        ("o.csv", 'Name,Description\nshipping,"Parcels: late, or lost"\nbilling,\n'),
        ("o.tsv", "team\tdescription\nshipping\tParcels: late, or lost\nbilling\t\n"),
    ],
)
def test_options_and_their_descriptions_come_from_a_file(name, contents, tmp_path):
    (tmp_path / name).write_text(contents)
    assert read_options(tmp_path / name) == {"shipping": "Parcels: late, or lost", "billing": ""}
    found = imported(saved(tmp_path, "parquet"), files=[tmp_path / name])
    assert found.problems[0].question.criteria == {"shipping": "Parcels: late, or lost", "billing": None}


def test_only_what_a_spreadsheet_would_run_is_defused():
    assert all(defused(cell) == f"'{cell}" for cell in ("=A1", "+44 20", "-2+3", "@SUM(1)", " =1", "\t1x", "-cmd|x"))
    assert all(defused(cell) == cell for cell in ("-5", "+3.5e2", "-1,5", "-", "a=b", "", "-4%"))


def test_each_question_may_have_its_own_type_and_options(tmp_path):
    (tmp_path / "t.csv").write_text('text,mood,tags\nx,low,"a, b"\ny,high,b\n')
    (tmp_path / "moods.txt").write_text("low\nhigh")
    files = [tmp_path / "moods.txt", tmp_path / "-"]
    found = imported(tmp_path / "t.csv", ["Mood?", "Tags?"], ["mood", "tags"], ["score", "tags"], files)
    assert [problem.label for problem in found.problems] == [0, True, True, 1, False, True]


def test_a_message_is_never_taken_for_a_header(tmp_path):
    (tmp_path / "t.csv").write_text("text\nfirst\ncall, text, or write\nlast\n")
    assert [len(list(read_table(tmp_path / "t.csv", columns, []))) for columns in (["text"], [])] == [3, 3]
    (tmp_path / "t.csv").write_text("billing,Money\nshipping,Parcels\n")
    with pytest.raises(ProblemError, match="needs a header"):
        read_options(tmp_path / "t.csv")
