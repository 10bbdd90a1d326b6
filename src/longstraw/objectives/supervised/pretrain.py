"""Pretraining: the next-token loss on packed text."""

from itertools import islice
from pathlib import Path
from typing import Any

from longstraw.data.supervised.arrays import Arrays, ArraySet
from longstraw.data.supervised.cache import cached
from longstraw.data.supervised.corpus import Corpus, Frame, TextRecords
from longstraw.data.tokens import has_bos, special_tokens, tokenize
from longstraw.errors import UserError
from longstraw.models.load.loading import load_tokenizer
from longstraw.models.load.new_tokenizer import train_tokenizer
from longstraw.objectives.supervised.next_token import NextToken
from longstraw.objectives.supervised.objective import SAMPLED_ROWS, ReadingContext

_PROMPT_TOKENS = 16  # a sample's prompt is at most this many of a row's first tokens


class Pretrain(NextToken):
    @staticmethod
    def read(data: Any, setting: str, reading: ReadingContext) -> ArraySet:
        tokenizer = reading.tokenizer
        if tokenizer.eos_token_id is None:
            raise UserError("The tokenizer has no end token to put after each document. Give tokenizer_name.")
        document = Frame(special_tokens(tokenizer)[0], [tokenizer.eos_token_id])
        texts = TextRecords(data, setting, reading.config)
        return Corpus(texts, reading.config, tokenizer, document, Frame(), reading.progress)

    @staticmethod
    def new_tokenizer(data: Any, reading: ReadingContext) -> Any:
        """Train a tokenizer for a random model that has none. It is cached."""
        if not (reading.source.is_random and reading.source.lacks_tokenizer):
            return None
        texts = TextRecords(data, "train_data", reading.config)
        size = reading.source.vocabulary

        def write(folder: Path) -> dict[str, Any]:
            train_tokenizer(texts.documents(reading.progress), size, folder)
            reading.source.config.save_pretrained(folder)  # beside some families, it loads as that family's class
            return {}

        folder, _ = cached(reading.config, texts, ["tokenizer", size, reading.source.config.model_type], write)
        return load_tokenizer(str(folder), False)

    def sample_prompts(self, examples: ArraySet) -> list[Arrays]:
        tokenizer = self.context.tokenizer
        if texts := self.config.sample_prompts:
            return self.checked_prompts([tokenize(tokenizer, text, not has_bos(tokenizer, text)) for text in texts])
        rows = [example["ids"] for example in islice(examples, SAMPLED_ROWS)]
        return self.checked_prompts([ids[: min(_PROMPT_TOKENS, len(ids) // 2)] for ids in rows])
