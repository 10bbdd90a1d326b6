"""The base of the supervised objectives of a causal LM, which shows what the model answers to some prompts."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any

from longstraw.data.supervised.arrays import Arrays, ArraySet
from longstraw.data.supervised.dialogues import Dialogues
from longstraw.data.tokens import Ids
from longstraw.engine.decode.sampling import noise_key
from longstraw.engine.prompt import sample_together
from longstraw.errors import UserError
from longstraw.objectives.supervised.objective import SAMPLED_ROWS, Supervised

_SHOWN_TOKENS = 1024  # a sample shows this many of its prompt's last tokens


class Causal(Supervised):
    """An example holds the arrays of a `TokenTree`."""

    def sample_prompts(self, examples: ArraySet) -> list[Arrays]:
        assert isinstance(examples, Dialogues)
        if self.config.sample_prompts:
            return self.checked_prompts([examples.prompt_ids(text) for text in self.config.sample_prompts])
        rows = islice(examples, SAMPLED_ROWS)
        return self.checked_prompts([row["ids"][: row["trained"].argmax()] for row in rows])

    def sample(self, prompts: Sequence[Arrays]) -> list[list[int]]:
        config = self.config
        free_tokens = (config.max_context_length or 0) - max(len(prompt["ids"]) for prompt in prompts)
        sampling = replace(
            self.context.sampling(),
            max_new_tokens=min(config.max_completion_length, free_tokens),
            min_new_tokens=min(config.min_completion_length, free_tokens),
        )
        paths = self.context.prefix_trie(prompt["ids"] for prompt in prompts).paths()
        with closing(self.context.inference_batch(paths)) as batch:
            requests = [(prompt, [noise_key(config.seed, number)]) for number, prompt in batch.read(paths).items()]
            sampled = sample_together(requests, sampling, self.context.sizes.sample_batch_size)
        self.world.scheduler.barrier()
        by_number = dict(zip(paths, sampled, strict=True))
        return [by_number[number][0].ids for number in range(len(prompts))]

    def sample_lines(self, prompts: Sequence[Arrays], samples: list[list[int]]) -> list[dict[str, Any]]:
        decode = self.context.tokenizer.decode
        lines = []
        for prompt, ids in zip(prompts, samples, strict=True):
            prompt_text = decode(prompt["ids"][-_SHOWN_TOKENS:].tolist())
            lines.append({"prompt": prompt_text, "completion": decode(ids, skip_special_tokens=True)})
        return lines

    def checked_prompts(self, prompts: Sequence[Ids]) -> list[Arrays]:
        if not all(0 < len(ids) < (self.config.max_context_length or 0) for ids in prompts):
            raise UserError("One of sample_prompts has no tokens, or fills max_context_length. Change it.")
        return [{"ids": ids} for ids in prompts]
