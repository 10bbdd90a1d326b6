"""How full the decoder's slots are in one training step, whose responses vary in length. It prints a line of JSON."""

import json
import random
import tempfile
from collections.abc import Sequence
from pydoc_data.topics import topics
from unittest.mock import patch

from transformers import AutoTokenizer

from benchmarks.harness.models import random_model
from benchmarks.harness.steps import MODEL, RESPONSES, place_in_group
from longstraw import LongStrawConfig, LongStrawTrainer
from longstraw.engine.decode.decoder import Decoder, DrawnToken
from longstraw.engine.decode.sampling import Sampling

PROMPTS, SLOTS = 16, 16
SHORTEST, LONGEST = 16, 512


def ends(_sampling: Sampling, ids: Sequence[int]) -> bool:
    """End each response at a length that its first tokens decide, evenly between the shortest and the longest."""
    return len(ids) >= SHORTEST and len(ids) >= random.Random(str(ids[:SHORTEST])).randint(SHORTEST, LONGEST)


def main() -> None:
    full_slots: list[int] = []  # in each step
    lengths = {}
    last_start = 0
    step = Decoder.step

    def counted_step(decoder: Decoder) -> list[DrawnToken]:
        nonlocal last_start
        draws = step(decoder)
        full_slots.append(len(draws))
        if any(draw.row.drawn == 1 for draw in draws):
            last_start = len(full_slots)
        lengths.update({draw.row: draw.row.drawn for draw in draws})
        return draws

    rows = [{"prompt": topics[name][:2000]} for name in sorted(topics)[:PROMPTS]]
    config = LongStrawConfig(
        prompts_per_step=PROMPTS, num_generations=RESPONSES, sample_batch_size=SLOTS, max_completion_length=LONGEST
    )
    trainer = LongStrawTrainer(config, place_in_group, random_model("hybrid-4"), AutoTokenizer.from_pretrained(MODEL))
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(Sampling, "ends", ends),
        patch.object(Decoder, "step", counted_step),
    ):
        trainer.train(rows, num_steps=1, output_dir=f"{folder}/run")
    found = {
        "occupancy": sum(full_slots[:last_start]) / (SLOTS * last_start),
        "overall": sum(full_slots) / (SLOTS * len(full_slots)),
        "responses": len(lengths),
        "shortest": min(lengths.values()),
        "longest": max(lengths.values()),
        "slots": SLOTS,
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main()
