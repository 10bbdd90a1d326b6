"""Supervised fine-tuning: the next-token loss on what the assistant says."""

from itertools import islice
from typing import Any

from longstraw.data.supervised.arrays import Arrays, ArraySet
from longstraw.data.supervised.dialogues import Dialogues
from longstraw.objectives.supervised.next_token import NextToken
from longstraw.objectives.supervised.objective import SAMPLED_ROWS, Reading


class Sft(NextToken):
    @staticmethod
    def read(data: Any, setting: str, reading: Reading) -> ArraySet:
        return Dialogues(data, setting, reading.config, reading.tokenizer, reading.progress)

    def prompts(self, examples: ArraySet) -> list[Arrays]:
        assert isinstance(examples, Dialogues)
        given = list(map(examples.prompt_ids, self.config.sample_prompts or ()))
        return self.as_prompts(
            given or [one["ids"][: one["trained"].argmax()] for one in islice(examples, SAMPLED_ROWS)]
        )
