"""The built-in agent task."""

from pathlib import Path

from longstraw import check_run
from longstraw.agents.dossier import Dossier
from longstraw.cli.main import main
from longstraw.config.files import read_settings
from tests.tiny import read_rows


def test_the_task_needs_its_tools_and_its_settings_pass_the_check(calling_model):
    command = ["dossier", "task", "--model_name", str(calling_model), "--train_rows=20", "--demonstrations=40"]
    assert (main(command), main(command)) == (0, 2)
    train, held_out = (read_rows(Path(f"task/{split}.jsonl")) for split in ("train", "eval"))
    dossier = Dossier()
    for row in train + held_out:
        question = row["prompt"][0]["content"]
        dossier.reset(**row)
        section = int(dossier.search(question.split()[-1].rstrip(".")).removeprefix("Sections: "))
        assert row["answer"] not in question and dossier.read(section).endswith(f"{row['answer']}.")
    prose = [
        {text.partition(" The secret")[0] for row in rows for text in row["sections"]} for rows in (train, held_out)
    ]
    assert prose[0].isdisjoint(prose[1])

    assert not check_run(**read_settings(Path("task/sft.yaml"))).problems
    check = check_run(**{**read_settings(Path("task/grpo.yaml")), "model_name": str(calling_model)})
    assert "search(word): Find the sections" in check.prompt and not check.problems
