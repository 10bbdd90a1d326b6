import json

import pytest

from longstraw.cli.main import main
from tests.tiny import write_rows

ADVICE = "no built-in reward is known for the data_source 'own/ferries'. Set reward to"


def check(tmp_path, sources, *flags):
    rows = [{"prompt": "p", "data_source": source, "reward_model": {"ground_truth": "4"}} for source in sources]
    return main(["check", f"--train_data={write_rows(tmp_path / 'rows.jsonl', rows)}", *flags])


@pytest.mark.parametrize(
    ("first_source", "bad_rows"), [("own/ferries", "error"), ("own/ferries", "skip"), ("openai/gsm8k", "error")]
)
def test_an_unknown_data_source_asks_for_a_reward(tmp_path, capsys, first_source, bad_rows):
    assert check(tmp_path, [first_source, "own/ferries"], f"--bad_rows={bad_rows}") == 2
    message = " ".join(capsys.readouterr().err.split())
    assert ADVICE in message and "bad_rows" not in message
    assert check(tmp_path, [first_source, "own/ferries"], "--reward=number") == 0


def test_skipping_the_rows_of_an_unknown_data_source_says_how_to_use_them(tmp_path, capsys):
    assert check(tmp_path, ["openai/gsm8k", "own/ferries"], "--bad_rows=skip", "--json") == 0
    found = json.loads(capsys.readouterr().out)
    assert found["examples"] == 1 and ADVICE in found["warnings"][0]
