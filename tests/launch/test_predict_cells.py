"""The cells of a labelled table: the user's, which lose nothing, and ratings, which are on the user's scale."""

from datetime import date, datetime, timedelta
from decimal import Decimal

import openpyxl
import pytest

from launch.deploy.cascade import Answer
from launch.deploy.predict import _cells
from problems.io.importer import make_question
from problems.io.writers import write_table

KEPT = [True, 10**15 - 1, 0.1 + 0.2, 1e300, datetime(2024, 5, 6, 7, 8, 9, 123000), timedelta(hours=30), "007", None]
KEPT += [" two\nlines "]
AS_TEXT = [
    -(10**15) - 1,
    Decimal("1234567.123456789012"),
    float("inf"),
    date(1850, 1, 2),
    datetime(2024, 5, 6, 7, 8, 9, 123456),
]


def test_a_workbook_holds_as_text_what_its_own_types_would_change(tmp_path):
    cells = [*KEPT, Decimal("19.50"), *AS_TEXT]
    write_table(tmp_path / "t.xlsx", ".xlsx", ["cell", "n"], [[cell, 1] for cell in cells])
    _, *rows = openpyxl.load_workbook(tmp_path / "t.xlsx").active.values
    assert [cell for cell, _ in rows] == [*KEPT, 19.5, *map(str, AS_TEXT)]


def test_a_cell_that_would_make_a_workbook_unreadable_is_refused(tmp_path):
    with pytest.raises(ValueError, match="cannot hold"):
        write_table(tmp_path / "t.xlsx", ".xlsx", ["cell"], [["a\uffff"]])


def test_a_small_decimal_has_no_exponent(tmp_path):
    write_table(tmp_path / "t.csv", ".csv", ["cell"], [[Decimal("0.00000001")]])
    assert (tmp_path / "t.csv").read_text().split() == ["cell", "0.00000001"]


@pytest.mark.parametrize(
    ("levels", "meanings", "expected", "kind"),
    [
        (["-1", "0", "1"], {}, -1, "int64"),
        (["30", "20", "10"], {"30": "slow: over a week"}, 30, "int64"),
        (["01", "02", "03"], {}, "01", "string"),
        (["low", "mid", "high"], {"low": "can wait"}, "low", "string"),
        (["tier: C", "tier: B", "tier: A"], {}, "tier: C", "string"),
    ],
)
def test_a_rating_comes_back_as_the_table_wrote_it(levels, meanings, expected, kind):
    questions = {"answer": make_question("score", "How good?", levels, meanings)}
    answered, blank = (_cells(questions, False, False, [Answer(p)]) for p in ({"0": 0.7, "1": 0.2, "2": 0.1}, None))
    assert answered == {"answer": ("int64", 0), "probability": ("double", 0.7), "answer_level": (kind, expected)}
    assert blank == {"answer": ("int64", None), "probability": ("double", None), "answer_level": (kind, None)}
