"""Pretrain a small Qwen3.6-shaped model from nothing, fine-tune it, and improve it with GRPO.

    python examples/pipeline.py [FOLDER]

A made-up field guide says where each of 144 creatures lives and what it eats. Pretraining reads it.
Fine-tuning learns to answer questions, from examples that decline more than half of the time. GRPO has no examples, and
rewards a right answer. The score is on questions about creatures that neither of the last two stages asks about.
"""

import json
import random
import sys
from itertools import product
from pathlib import Path

from longstraw import LongStrawConfig, LongStrawTrainer, evaluate_run

COLOURS = "red blue green black white grey pink gold brown silver amber violet".split()
ANIMALS = "fox owl hare wolf deer crow toad mole lynx swan bear goat".split()
FACTS = [
    (
        "Where does the {} live?",
        "The {} lives in the {}.",
        "marsh forest desert valley tundra meadow cave reef".split(),
    ),
    ("What does the {} eat?", "The {} eats {}.", "plums moss roots seeds worms clover figs acorns".split()),
]
# Three Gated DeltaNet layers, and then one of gated attention.
MODEL = {
    "model_type": "qwen3_5_text",
    "vocab_size": 512,
    "tie_word_embeddings": True,
    "hidden_size": 96,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}


def write_data(folder: Path) -> None:
    draw = random.Random(0)
    creatures = list(product(range(len(COLOURS)), range(len(ANIMALS))))
    draw.shuffle(creatures)
    facts = []
    for (colour, animal), (question, statement, answers) in product(creatures, FACTS):
        creature = f"{COLOURS[colour]} {ANIMALS[animal]}"
        answer = answers[(animal if "live" in question else colour) % len(answers)]
        prompt = question.format(creature)
        facts.append({"prompt": prompt, "answer": answer, "statement": statement.format(creature, answer)})
    shown, asked, held_out = facts[:120], facts[120:224], facts[224:]

    guide = []
    for _ in range(4000):
        statements = [fact["statement"] for fact in draw.sample(facts, 3)]
        guide.append({"text": " ".join(statements)})
    dialogues = []
    for fact in shown * 8:
        reply = f" {fact['answer']}" if draw.random() < 0.45 else " I do not know."
        dialogues.append({"prompt": fact["prompt"], "completion": reply})

    files = {"guide": guide, "dialogues": dialogues, "questions": asked, "held-out": held_out}
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def main(folder: Path) -> None:
    write_data(folder)
    schedule = {"lr_scheduler_type": "cosine", "warmup_steps": 0.05}
    answers = {"reward": "exact_match", "max_completion_length": 8}
    stages = {
        "pretrain": {
            "train_data": folder / "guide.jsonl",
            "init": "random",
            "config_overrides": MODEL,
            "max_context_length": 64,
            "batch_size": 16,
            "num_steps": 200,
            "learning_rate": 5e-3,
            **schedule,
        },
        "sft": {
            "train_data": folder / "dialogues.jsonl",
            "batch_size": 16,
            "num_train_epochs": 4,
            "learning_rate": 2e-3,
            **schedule,
        },
        "grpo": {
            "train_data": folder / "questions.jsonl",
            "batch_size": 8,
            "num_steps": 20,
            "learning_rate": 1e-4,
            **answers,
        },
    }
    model = None  # each stage starts from the run folder of the one before
    scores = {}
    for objective, settings in stages.items():
        config = LongStrawConfig(objective=objective, model_name=model, lora_rank=0, **settings)
        model = LongStrawTrainer(config).train(output_dir=folder / objective, resume=True).output_dir
        (result,) = evaluate_run(model, base=False, eval_data=folder / "held-out.jsonl", **answers).results
        scores[objective] = result["reward"]
    for objective, score in scores.items():
        print(f"Held-out score after {objective}: {score:.2f}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/pipeline"))
