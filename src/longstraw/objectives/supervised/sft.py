"""Supervised fine-tuning: the next-token loss on what the assistant says."""

from itertools import islice
from typing import Any

from longstraw.data.supervised.arrays import Arrays, ArraySet
from longstraw.data.supervised.dialogues import Dialogues
from longstraw.objectives.supervised.next_token import NextToken
from longstraw.objectives.supervised.objective import SAMPLED_ROWS, ReadingContext


class Sft(NextToken):
    @staticmethod
    def read(data: Any, setting: str, reading: ReadingContext) -> ArraySet:
        return Dialogues(data, setting, reading.config, reading.tokenizer, reading.progress)

    def sample_prompts(self, examples: ArraySet) -> list[Arrays]:
        assert isinstance(examples, Dialogues)
        if self.config.sample_prompts:
            return self.checked_prompts([examples.prompt_ids(text) for text in self.config.sample_prompts])
        rows = islice(examples, SAMPLED_ROWS)
        return self.checked_prompts([row["ids"][: row["trained"].argmax()] for row in rows])
