"""Answers that are numbers, in the forms in which people and spreadsheets save them."""

import csv
import json
import time
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longstraw import LongStrawConfig
from longstraw.cli.main import main
from longstraw.data.conversation.responses import Response
from longstraw.data.rows import Rows
from longstraw.rewards.builtin import BUILTIN_REWARDS
from longstraw.rewards.checking import AnswerCheck
from longstraw.rewards.conventions import ground_truth
from longstraw.rewards.loading import load_rewards
from longstraw.rewards.scoring import Scorer

# How a response states its answer, for each reward that reads numbers.
RESPONSES = {
    "number": "So it is {} in all.",
    "gsm8k": "#### {}",
    "math_verify": "\\boxed{{{}}}",
    "contains": "So it is {} in all.",
    "exact_match": "{}",
}
FORMS = {
    "1250.5": [
        *("1250,5", "1.250,5", "1 250,5", "1\u00a0250,5", "1\u202f250,50", "1 250.5", "1,250.50", "+1250.5"),
        *(
            "1'250.5",
            "1\u2019250.50",
            "1.2505E+03",
            "1,2505E+03",
            "12505e-1",
            "1.2505 \u00d7 10^3",
            "1.2505\u00b710\u00b3",
        ),
        *("$1,250.50", "1.250,50 \u20ac", "\u20ac 1.250,50", "CHF 1'250.50", "R$ 1.250,50", "1 250,50 kr"),
        *("'1250,5", '="1250.5"', "\uff11\uff0c\uff12\uff15\uff10\uff0e\uff15", "\u0661\u0662\u0665\u0660\u066b\u0665"),
        *("1250 1/2", "1250\u00bd", "1250,5%", "1250,5 %"),
    ],
    "-1250.5": [
        *("-1250,5", "\u22121.250,5", "\u20131250.5", "1250,5-", "1,250.50-", "- 1250,5", "-1.2505E+03"),
        *("(1,250.50)", "(1250,5)", "($1,250.50)", "$ (1,250.50)", "(1.250,50 \u20ac)", "-$1,250.50", "-\u20ac 1250,5"),
        *("CHF-1'250.50", "-1250 1/2"),
    ],
    "1250000": ["1,250,000", "1.250.000", "1 250 000", "12,50,000", "1.25E+06", "1.25 million", "1.250.000,-"],
    "0.125": ["0,125", ".125", ",125", "1.25E-01", "12,5%", "1/8", "\u215b"],
}


def score(name, response, answer, decimal_mark=None):
    (found,) = BUILTIN_REWARDS[name]([response], [answer], decimal_mark)
    return found


def csv_rows(answers, delimiter=";"):
    with Path("rows.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("question", "answer"), *(("How much?", a) for a in answers)])
    return Rows("rows.csv", "train_data")


def scores_on(row, name, *responses):
    texts = [RESPONSES[name].format(response) for response in responses]
    scorer = Scorer(load_rewards([name]), LongStrawConfig())
    return scorer.start_responses(row, [Response.of_text(text, [0]) for text in texts])().totals


def warnings_on(rows, reward):
    check = AnswerCheck(load_rewards([reward]))
    for row in rows:
        check(row)
    return list(check.warnings(len(rows)))


@pytest.mark.parametrize("name", RESPONSES)
@pytest.mark.parametrize("plain", FORMS)
def test_a_number_matches_itself_and_its_plain_form_and_none_of_its_parts(name, plain):
    wrong = ["5", "3", "2", "1", "250", "250.5", "1250", "12505", "125", "1.2505", str(-Decimal(plain))]
    faults = []
    for answer in FORMS[plain]:
        if name == "math_verify" and answer in ("12505e-1", "R$ 1.250,50"):  # in LaTeX, e and R are factors
            continue
        for response in (answer, plain, *wrong):
            if score(name, RESPONSES[name].format(response), answer) != (response not in wrong):
                faults.append((answer, response))
    assert not faults


@pytest.mark.parametrize("name", RESPONSES)
@pytest.mark.parametrize("response", ["1250,5", "1.250,5", "1 250,5", "1.2505E+03", "1{,}250.5", "1\\,250.5"])
def test_a_response_is_read_as_an_answer_is(name, response):
    found = [score(name, RESPONSES[name].format(response), answer) for answer in (1250.5, 5, 3, 1250, 250.5)]
    assert found == [1, 0, 0, 0, 0]


@st.composite
def written_numbers(draw):
    """Return a number as Python's own formatting writes it for some locale, with its value and its decimal mark."""
    places = draw(st.integers(0, 5))
    size = Decimal(draw(st.integers(1, 10**11))).scaleb(-places)
    mark, separator = draw(st.sampled_from([".,", ".'", ". ", ",.", ", ", ",\u00a0", ",\u202f"]))
    text = format(size, draw(st.sampled_from(["f", ",f", "E"]))).translate({ord("."): mark, ord(","): separator})
    text = draw(st.sampled_from(["{}", "${}", "{} \u20ac", "EUR {}"])).format(text)
    sign = draw(st.sampled_from(["{}", "-{}", "\u2212{}", "{}-", "({})"][: 4 if size < 100 else 5]))
    return sign.format(text), size if sign == "{}" else -size, mark


@settings(max_examples=300)
@given(written_numbers(), st.sampled_from(["number", "gsm8k", "contains", "exact_match"]))
def test_any_locales_number_has_its_value(number, name):
    answer, value, mark = number
    right = [answer, f"{value:f}", f"{value:,f}"]
    wrong = [f"{other:f}" for other in (-value, value * 10, value / 10, value + 1)]
    for response in right + wrong:
        assert score(name, RESPONSES[name].format(response), answer, mark) == (response in right), response
    (row,) = Rows([{"question": "Q", "answer": f"It is 2 + 3.\n#### {answer}"}], "train_data")
    if mark == ".":
        assert Decimal(ground_truth(row)) == value


@pytest.mark.parametrize(
    ("name", "answer", "right", "wrong"),
    [
        ("number", "1250,5 kg", ["1250.5", "1.250,5 kg"], ["5 kg"]),
        ("number", "12,5 m2", ["12.5", "12.5 m^2", "12.5 m\u00b2", "\\boxed{12.5 \\text{ m}^2}"], ["2"]),
        ("number", "12.5%", ["12.5", "0.125"], ["0.125%"]),
        ("number", "2.500,-", ["2500"], ["2.5"]),
        ("number", "\u20115", ["-5", "It is minus 5"], ["5", "10 minus 5"]),
        ("number", "(1,250) kg", ["-1250"], ["1250"]),
        ("number", "2 Million", ["2,000,000", "2 million"], ["200"]),
        ("number", "3\u4e07", ["30000"], ["3000"]),
        ("number", "100%", ["100"], ["1"]),
        ("number", "5", ["the total (5)", "5- or so", "#### 5, 3 times"], ["-5", "\u7b54\u6848\u662f-5"]),
        ("number", "3-5", ["3 to 5", "3\u20135", "\\boxed{3-5}"], ["It is 5", "3", "4-5"]),
        ("number", "10%-20%", ["10 to 20"], ["20", "-20"]),
        ("number", "12:30", ["at 12:30"], ["30", "11:30"]),
        ("number", "2024-01-05", ["2024/01/05"], ["It is 5", "2023-01-05"]),
        ("number", "5 March 2024", ["5th March, 2024"], ["2024"]),
        ("number", "16 - 7 = 9", ["9"], ["7"]),
        ("number", "So 2 + 3.\n#### 1.250,5", ["1250.5"], ["5", "1.25"]),
        ("number", 0.1 + 0.2, ["0.3"], ["0.31"]),
        ("number", 1e21, ["1e+21", "1" + "0" * 21], ["21"]),
        ("gsm8k", "0.5", ["#### 1/2"], ["#### 1", "1/2"]),
        ("contains", "So 2 + 3.\n#### 1 250,5", ["1250.5"], ["5"]),
        ("contains", "1250,5 kg", ["1,250.5 kg"], ["1250.5 g", "5 kg"]),
        ("contains", "4", ["4/5 stars", "1,4,7", "(4,5)"], ["4,5"]),
        ("contains", "'007", ["007"], ["7"]),
        ("contains", "(3)", ["3"], ["-3"]),
        ("contains", "5", ["\u662f3\uff0c5\u4e2a"], []),
        ("exact_match", "3,5", ["3.5", "3, 5"], ["5"]),
        ("exact_match", "3, 5", ["3,5"], ["3.5"]),
        ("exact_match", "100, 200", ["100 200"], ["100200"]),
        ("exact_match", "(2,1)", ["(2, 1)"], ["(2,10)", "-2.1"]),
        ("math_verify", "2,1", ["\\boxed{1, 2}", "\\boxed{2.1}"], ["\\boxed{2,10}", "\\boxed{1}"]),
        ("math_verify", "(2,1)", ["\\boxed{(2, 1)}"], ["\\boxed{(2,10)}", "\\boxed{-2.1}"]),
        ("math_verify", "[1,100]", ["\\boxed{[1,100]}"], ["\\boxed{5}"]),
        ("math_verify", "2x", ["\\boxed{x+x}"], ["\\boxed{2}"]),
        ("math_verify", "3000", ["\\boxed{6/2 \\times 10^3}", "\\boxed{3 \\times 10^{3}}"], ["\\boxed{3}"]),
        ("math_verify", "1250,5 kg", ["It is 1250.5", "It is 1250,5 kg"], ["It is 5"]),
        ("math_verify", 1e-7, ["\\boxed{1e-07}", "\\boxed{10^{-7}}"], ["\\boxed{0}", "\\boxed{2e-07}"]),
    ],
)
def test_units_ranges_and_lists(name, answer, right, wrong):
    assert {response: score(name, response, answer) for response in right + wrong} == {
        **dict.fromkeys(right, 1),
        **dict.fromkeys(wrong, 0),
    }


@pytest.mark.parametrize("name", RESPONSES)
def test_a_float_of_32_bits_is_the_number_that_was_typed(name):
    pq.write_table(pa.table({"question": ["Q"], "answer": pa.array([1250.1], pa.float32())}), "rows.parquet")
    assert scores_on(Rows("rows.parquet", "train_data")[0], name, "1250.1", "1250.2") == [1, 0]


@pytest.mark.parametrize("name", RESPONSES)
@pytest.mark.parametrize(
    ("delimiter", "answers", "value", "other_value", "warns"),
    [
        (";", ["1,250", "3,5"], "1.25", "1250", True),
        (";", ["1.250", "3,5"], "1250", "1.25", True),
        ("\t", ["1.250", "2.000.000"], "1250", "1.25", True),
        (";", ["1.250", "3.5"], "1.25", "1250", True),
        (";", ["1,250", "7"], "1250", "1.25", True),
        (",", ["1,250", "3,5"], "1250", "1.25", True),
        (",", ["1,250", "3.5"], "1250", "1.25", False),
        (",", ["1.250", "7"], "1.25", "1250", False),
        (";", ["1250,5", "7"], "1250.5", "5", False),
    ],
)
def test_the_files_other_answers_decide_a_lone_mark_and_the_run_says_how(
    name, delimiter, answers, value, other_value, warns
):
    rows = csv_rows(answers, delimiter)
    assert rows[0].answer == rows[0].columns["answer"] == answers[0]
    assert scores_on(rows[0], name, answers[0], value, other_value) == [1, 1, 0]
    warnings = warnings_on(rows, name)
    assert len(warnings) == warns
    if warns:
        assert f"rows.csv, line 2: '{answers[0]}' is read as '{value}" in warnings[0] and "decimal mark" in warnings[0]


@pytest.mark.parametrize(("other", "warns"), [("3,5", True), ("3.5", False)])
def test_json_lines_with_decimal_commas_warn_of_a_lone_mark_too(other, warns):
    rows = Rows([{"question": "Q", "answer": answer} for answer in ("1.250", other)], "train_data")
    assert ["'1.250' is read as '1.250'" in warning for warning in warnings_on(rows, "number")] == [True] * warns


def test_the_ground_truth_of_a_worked_solution_is_its_plain_number():
    def compute_score(solution_str, ground_truth):
        return 0

    rows = csv_rows([f"2 + 3\n#### {number}" for number in ("1250,5", "1.250", "1 250,5", "1.2505E+03", "(12,5)")])
    assert [ground_truth(row) for row in rows] == ["1250.5", "1250", "1250.5", "1250.5", "-12.5"]
    assert "line 4: '1.250' is read as '1250'" in warnings_on(rows, compute_score)[0]


@pytest.mark.parametrize(
    ("name", "answer", "message"),
    [
        ("number", "3-5", "must end in 3 and 5"),
        ("gsm8k", "So.\n#### 12:30", "must end in 12 and 30"),
        ("number", "5-Mar", "it is a date"),
        ("number", "1.2.2024", "it is a date"),
        ("number", "5 ft 3 in", "must end in 3"),
        ("contains", "(1250)", "is read as -1250"),
        ("contains", "(3)", "is read as 3"),
        ("exact_match", "1.23457E+11", "rounded to six digits"),
        ("number", "#DIV/0!", "a spreadsheet's error"),
        ("contains", "3-5", None),
        ("f1", "(1250)", None),
        ("number", "1,250", None),
        ("number", "(1,250.50)", None),
        ("number", "12,5 m2", None),
        ("number", "9 * 2 = 18\n#### 18", None),
        ("number", "9 * 2 = 18. The answer is 18", None),
    ],
)
def test_an_answer_that_could_mean_something_else_gives_a_warning(name, answer, message):
    warnings = warnings_on(Rows([{"question": "Q", "answer": answer}], "train_data"), name)
    assert [message in warning for warning in warnings] == ([True] if message else [])


def test_check_shows_the_ambiguity_and_finds_the_reward_sound(capsys):
    csv_rows(["1250,5", "1.250", "1.2505E+03"])
    assert main(["check", "--train_data=rows.csv", "--reward=number", "--json"]) == 0
    (warning,) = json.loads(capsys.readouterr().out)["warnings"]
    assert warning.startswith("The answer is ambiguous in 1 of 3 rows")


@pytest.mark.parametrize(
    "piece", ["1", "1,", "111 ", "1,11", ",111", "1.", "(1", "1/", " ", "$ ", "10^", "#### ", "1 -"]
)
def test_time_is_linear_in_the_length(piece):
    """Quadratic time would be minutes."""
    text = piece * (60_000 // len(piece)) + "x"
    started = time.process_time()
    for name in ("number", "contains"):
        score(name, text, "(1,250.5%)")
        warnings_on(Rows([{"question": "Q", "answer": text}], "train_data"), name)
    assert time.process_time() - started < 5
