"""Supervised fine-tuning: the next-token loss on what the assistant says, or on the tokens that `loss_on` names."""

from typing import Any

from longstraw.data.supervised.arrays import ArraySet
from longstraw.data.supervised.dialogue_encoder import DialogueEncoder
from longstraw.data.supervised.dialogues import Dialogues
from longstraw.data.supervised.whole_encoder import WholeEncoder
from longstraw.objectives.supervised.next_token import NextToken
from longstraw.objectives.supervised.objective import ReadingContext


class Sft(NextToken):
    @staticmethod
    def read(data: Any, setting: str, reading: ReadingContext) -> ArraySet:
        encoder_class = DialogueEncoder if reading.config.loss_on == "assistant" else WholeEncoder
        encoder = encoder_class(reading.tokenizer, reading.config)
        return Dialogues(data, setting, reading.config, encoder, reading.progress)
