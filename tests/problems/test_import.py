import json

import pytest

from problems import ProblemError
from problems.io import code
from problems.io.importer import Import
from problems.io.questions import abridged, import_table
from problems.io.text import read_text

ROWS = [("Where is my café order?", "shipping"), ('Two lines,\n"quoted"; too', "billing"), ("Pay later?", "billing")]
CLEAN = 'text,team\nWhere is my café order?,shipping\n"Two lines,\n""quoted""; too",billing\nPay later?,billing\n'


def separated(separator):
    return CLEAN.replace("text,", f"text{separator}").replace("?,", f"?{separator}").replace('",b', f'"{separator}b')


SAVED = {
    "clean": CLEAN.encode(),
    "semicolons": separated(";").encode(),
    "tabs": separated("\t").encode(),
    "pipes": separated("|").encode(),
    "spaces after commas": separated(", ").encode(),
    "sep line": ("sep=;\n" + separated(";")).encode(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": separated("\t").replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-be"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "old Mac line ends": CLEAN.replace("\n", "\r").encode(),
    "doubled carriage returns": CLEAN.replace("\n", "\r\r\n").encode(),
    "decomposed accents": CLEAN.replace("é", "e\u0301").encode(),
    "title and blank rows": ("Tickets, May\n\n" + CLEAN.replace("Pay", ",\n\nPay") + ",\n").encode(),
    "letter case": CLEAN.replace("text,team", " Text ,TEAM").replace("later?,billing", "later?,Billing ").encode(),
    "repeated header": CLEAN.replace("Pay", "text,team\nPay").encode(),
    "JSON Lines": "\n".join(json.dumps({"Text": text, "team": team}) for text, team in ROWS).encode(),
    "JSON array": json.dumps([{"text": text, "team": team} for text, team in ROWS], indent=2).encode(),
}


@pytest.fixture
def imported(tmp_path):
    def run(data, **how):
        (tmp_path / "t.csv").write_bytes(data if isinstance(data, bytes) else data.encode())
        return import_table(
            tmp_path / "t.csv", [Import(**{"state": ["text"], "label": "team", "question": "Q?"} | how)]
        )

    return run


@pytest.mark.parametrize("name", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(imported, name):
    result = imported(SAVED[name])
    assert [(problem.state, problem.label) for problem in result.problems] == ROWS and not result.faults
    assert list(result.problems[0].question.criteria) == ["billing", "shipping"]


def test_an_encoding_can_be_named_and_a_guess_or_a_mixture_is_never_silent(imported):
    russian = "text,team\nПривет,a\nHello,b\n".encode("cp1251")  # noqa: RUF001
    assert imported(russian, encoding="cp1251").problems[0].state == "Привет"
    assert "--encoding" in imported(CLEAN.encode("cp1252")).notes[0]
    assert not imported(russian, encoding="cp1251").notes
    late = "text,team\n" + "".join(f"Row {n},a\n" for n in range(30_000)) + "café,b\n"
    assert imported(late.encode("cp1252"), keep=["b"], options=["a", "b"]).problems[0].state == "café"
    for data, how, words in (
        (CLEAN.encode() + "Thé,billing\n".encode("cp1252"), {}, "not all UTF-8"),
        (russian, {}, "line 2 is not Windows-1252.*--encoding"),
        (russian, {"encoding": "utf-8"}, "line 2: not valid UTF-8"),
        (russian, {"encoding": "klingon"}, "no encoding 'klingon'"),
    ):
        with pytest.raises(ProblemError, match=words):
            imported(data, **how)


def test_every_row_is_a_problem_a_fault_or_a_note_with_its_line(imported):
    result = imported('text,team\n"a\nb",x\n,y\nc,d,y\n"open,x\ne,y\ne ,y\ne,x\nf,\ng\n')
    assert [problem.state for problem in result.problems] == ["a\nb", "e", "f"]
    faults = [
        "line 4: the column",
        "line 5: has 3 cells",
        "line 6: a quote",
        "line 9: repeats line 7 with",
        "line 11: has only",
    ]
    assert all(words in fault for words, fault in zip(faults, result.faults, strict=True))
    assert all(words in note for words, note in zip(["line 8: repeats", "line 10: has no"], result.notes, strict=True))


def test_quotes_in_a_tsv_may_be_plain_characters(imported):
    assert imported('text\tteam\n"Hi" he said\tx\nb\ty\n').problems[0].state == '"Hi" he said'


def test_decisions_and_scores(imported):
    def labels(column, **how):
        result = imported("text,team\n" + "".join(f"s{n},{cell}\n" for n, cell in enumerate(column)), **how)
        return [problem.label for problem in result.problems], result.problems[0].question.criteria, len(result.faults)

    assert labels(["Yes", "no", "TRUE"]) == ([True, False, True], None, 0)
    assert labels(["1", "0", "maybe"], kind="decision") == ([True, False], None, 1)
    assert labels(["spam", "ham"], rename={"spam": "yes", "ham": "no"}) == ([True, False], None, 0)
    assert labels(["4", "1", "2.0"], kind="score") == ([3, 0, 1], ["1", "2", "3", "4"], 0)
    assert labels(["High", "low", "?"], kind="score", options=["low,mid,high"]) == ([2, 0], ["low", "mid", "high"], 1)


def test_labels_can_be_kept_renamed_and_merged(imported):
    result = imported("text,team\na,p\nb,q\nc,r\nd,s\n", keep=["P,q,r"], rename={"p": "one", "q": "one"})
    assert [problem.label for problem in result.problems] == ["one", "one", "r"]
    assert list(result.problems[0].question.criteria) == ["one", "r"] and "left out 1 rows" in result.notes[0]


def test_wrong_options_are_drawn_for_each_row_and_do_not_give_the_answer_away(imported):
    table = "text,team\n" + "".join(f"s{n},t{n % 20}\n" for n in range(100))
    problems = imported(table, wrong_options=3).problems
    assert {len(problem.question.criteria) for problem in problems} == {4}
    assert {list(problem.question.criteria).index(problem.label) for problem in problems} == {0, 1, 2, 3}
    assert problems == imported(table, wrong_options=3).problems != imported(table, wrong_options=3, seed=1).problems


def test_several_columns_make_a_json_state_and_labels_are_optional(imported):
    [problem] = imported("a;b;who\n1;2;me\n", state=["a", "b"], label=None, options=["x", "y"], family="who").problems
    assert (problem.state, problem.label, problem.family) == ({"a": "1", "b": "2"}, None, "me")


@pytest.mark.parametrize(
    ("data", "how", "words"),
    [
        (CLEAN, {"label": "teem"}, "no column 'teem'. Did you mean 'team'"),
        (CLEAN, {"keep": ["biling"]}, "Did you mean 'billing'"),
        (CLEAN, {"kind": "score"}, "lowest first"),
        (CLEAN, {"keep": ["billing"]}, "at least two options"),
        ("text,team,team\na,b,c\n", {}, "two columns"),
        ("text,team\n", {}, "no rows"),
        ("", {}, "empty"),
        (b"PK\x03\x04\x14\0\0\0\x08", {}, "workbook"),
        (CLEAN.encode() + b"caf\xe9,billing\n", {}, "not all UTF-8"),
    ],
)
def test_what_cannot_be_imported_says_why(imported, data, how, words):
    with pytest.raises(ProblemError, match=words):
        imported(data, **how)


@pytest.mark.parametrize(
    ("data", "how", "told"),
    [
        ("text,team,,\nhello, world,a,\nb,a,,\nc,b,,\n", {}, "line 2: has 4 cells and the header 2"),
        (
            'text\tteam\n"Hi\ta\nsecond\tb\nmy 27"\ta\nfourth\tb\n',
            {},
            "line 2: a quoted cell holds what look like whole rows",
        ),
        ("text,team\na,yes\nb,no\nc,yes\nd,no\ne,yse\n", {}, "line 6: 'yse' is used once"),
        ("text,team\na,\nb,y\na,x\n", {}, "line 4: repeats line 2, and gives it a label"),
        ("text,team\na,01\nb,03\n", {"kind": "score"}, "0 is 01, 1 is 2, 2 is 03"),
        ("text,team\na,1.0\nb,1.5\n", {"kind": "score", "options": ["1.0", "1.5"]}, "0 is 1, 1 is 1.5"),
    ],
)
def test_what_may_be_a_slip_is_told(data, how, told, imported):
    result = imported(data, **how)
    assert told in "\n".join([*result.notes, *result.faults])


@pytest.mark.parametrize(
    ("data", "how", "told"),
    [
        ("text,team\na,1\nb,33\n", {"kind": "score"}, r"33 \(line 3\)"),
        ('text,team\na,x\n"b"x,z\n', {}, "line 3: a quote"),
    ],
)
def test_the_row_that_spoils_the_options_is_named(data, how, told, imported):
    with pytest.raises(ProblemError, match=told):
        imported(data, **how)


@pytest.mark.parametrize("rows", [3, 100])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    ("state", "ending"), [("café is late", "\0" * 512), ("café", "\x1a"), ("\x1b[31mcafé down", "")]
)
def test_control_characters_do_not_hide_the_encoding(state, ending, encoding, rows, tmp_path):
    text = "text,team\n" + f"{state},a\n" * rows
    (tmp_path / "t.csv").write_bytes((text + ending).encode(encoding))
    assert read_text(tmp_path / "t.csv") == text


def test_an_edit_to_the_users_code_is_seen_by_the_same_process(tmp_path):
    for value in (0, 1):
        (tmp_path / "mine.py").write_text(f"VALUE = {value}")
        assert code.load(f"{tmp_path}/mine.py:VALUE") == value


@pytest.mark.parametrize(
    ("data", "rows", "told"),
    [
        ('[{"text":"a","team":"x"},{"text":"b","team":NaN},{"text":"c","team":"y"}]', "a:x c:y", ["NaN"]),
        ('[\n {\n  "text": "a",\n },\n {"text": "b", "team": "x"}, {"text": "c", "team": "y"}\n]', "b:x c:y", ["JSON"]),
        ('[{"text":"a","team":"x"},{"text":"b","team":"y"},', "a:x b:y", ["cut off"]),
        ('[{"text":"a","team":"x"},{"text":"b","team":"y"},{"text":"c,"team":1},{"text":"d"}]', "a:x b:y", ["1 more"]),
        ('{"text": {"0": "a", "1": "b"}, "team": {"0": "x", "1": "y"}}', "a:x b:y", []),
        ('text,team\n"a,x\nb,y\nc",y\nd,x\n', "a,x\nb,y\nc:y d:x", ["line 2: a quoted cell"]),
        ('text,team\n"Hi, all\nthanks",y\nd,x\n', "Hi, all\nthanks:y d:x", []),
        ("team,text,note\nx,a, b\ny,c\n", "a:x c:y", ["line 2: the cell after 'text'"]),
        ("text,team\na,3.0\nb,3.1\nc,3.10\n", "a:3.0 b:3.1 c:3.10", []),
        ("text,team\na,3.0\nb,3\nc,4.0\n", "a:3 b:3 c:4", []),
        ('text,team\nSTOP,x\nstop,y\n"if\n  a",x\n"if\na",x\n', "STOP:x stop:y if\n  a:x if\na:x", []),
        ("PAR1,text,team\n1,a,x\n2,b,y\n", "a:x b:y", []),
    ],
)
def test_an_odd_table_loses_nothing_in_silence(data, rows, told, imported):
    result = imported(data)
    assert " ".join(f"{problem.state}:{problem.label}" for problem in result.problems) == rows
    assert all(words in said for words, said in zip(told, result.faults + result.notes, strict=True))


def test_thousands_of_like_notes_are_told_as_a_few(imported):
    rows = [f"s{n},{label}" for label in ("", "x") for n in range(2000)]
    notes = abridged(imported("\n".join(["text,team", *rows, "t,y", "u,y"])).notes)
    assert len(notes) == 6 and notes[2].endswith("(and 1,997 more like this)")


def test_the_users_code_imports_what_lies_beside_it_and_an_edit_to_that_is_seen(tmp_path):
    for folder, value in (("a", 1), ("b", 2), ("b", 3), ("a", 1)):
        (tmp_path / folder / "parts").mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / "mine.py").write_text("import json\nfrom user_harness import VALUE\njson.dumps")
        (tmp_path / folder / "user_harness.py").write_text(f"import parts.inner\nVALUE = {value}")
        (tmp_path / folder / "parts/inner.py").write_text("")
        (tmp_path / folder / "json.py").write_text("raise SystemExit")
        assert code.load(f"{tmp_path}/{folder}/mine.py:VALUE") == value
    assert [file.name for file in code.with_imports(tmp_path / "a/mine.py")] == [
        "mine.py",
        "user_harness.py",
        "inner.py",
    ]


def test_a_file_is_one_module_whether_it_is_named_or_imported(tmp_path):
    (tmp_path / "user_shop.py").write_text("ORDERS = []")
    (tmp_path / "user_rule.py").write_text("from user_shop import ORDERS")
    assert code.load(f"{tmp_path}/user_shop.py:ORDERS") is code.load(f"{tmp_path}/user_rule.py:ORDERS")
