import json

from longstraw.cli.main import main
from longstraw.models import rates
from tests.tiny import write_rows


def test_answers_are_checked_without_a_model(tmp_path, capsys):
    write_rows(tmp_path / "rows.jsonl", [{"prompt": "p", "answer": answer} for answer in ("x", "A", None)])
    assert main(["check", "--train_data=rows.jsonl"]) == 2
    assert "line 3: no reward is set, and this row has no answer" in capsys.readouterr().err
    assert main(["check", "--train_data=rows.jsonl", "--bad_rows=skip", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["examples"], found["data"]["train_data"]["bad_rows"]) == (2, 1)
    assert "can never score 1 of 3 rows" in found["warnings"][0]


def test_what_a_reward_prints_stays_out_of_the_result(tmp_path, capsys):
    write_rows(tmp_path / "rows.jsonl", [{"prompt": "p", "answer": "x"}])
    (tmp_path / "loud.py").write_text("def compute_score(solution_str, ground_truth): return print('Hello') or 0")
    assert main(["check", "--train_data=rows.jsonl", "--reward=loud.py", "--json"]) == 0
    said = capsys.readouterr()
    assert json.loads(said.out)["examples"] == 1 and "Hello" in said.err


def test_a_prompt_is_shown_even_if_none_fits(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(rates, "_ROUNDS", 1)
    write_rows(tmp_path / "rows.jsonl", [{"prompt": "word " * 200, "answer": "x"}])
    assert main(["check", f"--model_name={model_folder}", "--train_data=rows.jsonl", "--max_completion_length=8"]) == 2
    assert "| word word" in capsys.readouterr().out
