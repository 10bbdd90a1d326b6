"""The built-in agent task: find a code in a dossier of English text, which only two tools can see."""

import random
import re
from collections.abc import Iterator
from typing import Any

from longstraw.agents.tools import schemas_of
from longstraw.data.needles import KEYS, Split, prose
from longstraw.errors import UserError

_QUESTION = "Look up the secret access code for {}."
_FACT = "The secret access code for {} is {}."
_COMMON_WORDS = ("secret", "access", "code", "for")  # every section with a code has them
_MOST_HITS = 3
_MOST_SENTENCE_CHARACTERS = 120

# ChatML with tools, in few tokens, for a small model whose own template has none.
CHAT_TEMPLATE = (
    "{% if tools %}<|im_start|>system\nTools:"
    "{% for tool in tools %}{{ '\\n' }}{{ tool.function.name }}"
    "({{ tool.function.parameters.properties | join(', ') }}): "
    "{{ tool.function.description }}{% endfor %}<|im_end|>{{ '\\n' }}{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}{{ '\\n' }}{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


class Dossier:
    """An environment whose row has the column `sections`."""

    def reset(self, sections: list[str], **_: Any) -> None:
        self._sections = sections

    def search(self, word: str) -> str:
        """Find the sections that have a word.

        Args:
            word: The word to look for.
        """
        pattern = re.compile(rf"\b{re.escape(word.strip())}\b", re.IGNORECASE)
        hits = [str(number) for number, text in enumerate(self._sections, start=1) if pattern.search(text)]
        return f"Sections: {', '.join(hits[:_MOST_HITS]) or 'none'}"

    def read(self, section: int) -> str:
        """Show a section.

        Args:
            section: Its number.
        """
        if not 1 <= int(section) <= len(self._sections):
            raise ValueError(f"The sections are 1 to {len(self._sections)}.")
        return self._sections[int(section) - 1]


def dossier_rows(split: Split, rows: int, sections: int, seed: int | str) -> Iterator[dict[str, Any]]:
    """Yield rows of `prompt`, `sections` and `answer`. Each section is a sentence of prose and one key's code."""
    if not 2 <= sections <= len(KEYS):
        raise UserError(f"sections must be from 2 to {len(KEYS)}, not {sections}.")
    any_key = re.compile(rf"\b({'|'.join(KEYS)})\b", re.IGNORECASE)
    sentences = [text for text in prose(split) if len(text) <= _MOST_SENTENCE_CHARACTERS and not any_key.search(text)]
    for index in range(rows):
        rng = random.Random(f"{seed}/{split}/{index}")
        keys, codes = rng.sample(KEYS, sections), rng.sample(range(1000, 10000), sections)
        texts = [f"{rng.choice(sentences)} {_FACT.format(key, code)}" for key, code in zip(keys, codes, strict=True)]
        asked = rng.randrange(sections)
        prompt = [{"role": "user", "content": _QUESTION.format(keys[asked])}]
        yield {"prompt": prompt, "sections": texts, "answer": str(codes[asked])}


def demonstrations(rows: int, sections: int, seed: int) -> Iterator[dict[str, Any]]:
    """Yield conversations for `sft` that show how the tools are called, and not how to solve the task.

    Each searches for a random word of its question, reads the first hit, and answers with the code that it finds.
    """
    dossier, rng = Dossier(), random.Random(seed)
    tools = schemas_of([dossier.read, dossier.search])
    for row in dossier_rows("train", rows, sections, f"demonstrations {seed}"):
        dossier.reset(row["sections"])
        key = row["prompt"][0]["content"].split()[-1].rstrip(".")
        word = rng.choice((*_COMMON_WORDS, key))
        hits = dossier.search(word)
        section = int(re.findall(r"\d+", hits)[0])
        text = dossier.read(section)
        messages = [*row["prompt"], *_call("search", {"word": word}, hits), *_call("read", {"section": section}, text)]
        answer = {"role": "assistant", "content": text.split()[-1].rstrip(".")}
        yield {"messages": [*messages, answer], "tools": tools}


def _call(name: str, arguments: dict[str, Any], result: str) -> list[dict[str, Any]]:
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": name, "content": result},
    ]
