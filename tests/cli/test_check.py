import json
import re
from pathlib import Path

import pytest

from longstraw.cli.main import main
from tests.chat import TIDE, assistant, call, calls, chat_tokenizer, tool, user
from tests.tiny import tiny_config, write_rows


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


def test_a_prompt_is_shown_even_if_none_fits(model_folder, tmp_path, capsys):
    write_rows(tmp_path / "rows.jsonl", [{"prompt": "word " * 200, "answer": "x"}])
    assert main(["check", f"--model_name={model_folder}", "--train_data=rows.jsonl", "--max_completion_length=8"]) == 2
    assert "| word word" in capsys.readouterr().out


@pytest.mark.parametrize("objective", ["sft", "grpo"])
def test_the_trained_tokens_and_a_parsed_call_are_shown_for_a_template_with_tools(objective, capsys):
    tokenizer = chat_tokenizer("qwen3")
    tiny_config(vocab_size=len(tokenizer), max_position_embeddings=4096).save_pretrained("model")
    tokenizer.save_pretrained("model")
    messages = [user("When?"), calls("tide", port="Oban"), tool("06:14"), assistant("Done.")]
    write_rows(Path("rows.jsonl"), [{"messages": messages, "tools": [TIDE]}])
    arguments = ["check", "--model_name=model", "--train_data=rows.jsonl", f"--objective={objective}"]
    arguments += ["--reward=contains"] * (objective == "grpo")

    assert main([*arguments, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["response"]["tool_calls"] == [call("tide", {"port": "text"})]
    assert found["response"]["reasoning"] == "Some reasoning."
    trained = re.findall(r"\[\[(.*?)]]", found["prompt"], re.DOTALL)
    if objective == "sft":
        assert sorted(text.split("\n")[-1] for text in trained) == ["</tool_call><|im_end|>", "Done.<|im_end|>"]
        assert "06:14" in found["prompt"] and "06:14" not in "".join(trained)

    assert main(arguments) == 0
    said = capsys.readouterr().out
    assert "  | </tool_call><|im_end|>]]\nIt is parsed as:\n" in said and '"arguments": {"port": "text"}' in said
