"""Tokenizers with real chat templates, which are read from the installed TRL, and short ways to write messages."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from longstraw import LongStrawConfig
from longstraw.data.conversation.token_tree import TokenTree
from longstraw.data.examples import Examples
from longstraw.data.rows import Rows
from longstraw.data.supervised.dialogue_encoder import DialogueEncoder
from longstraw.data.supervised.dialogues import Dialogues

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
WITH_TWIN = sorted(path.name.removesuffix("_training.jinja") for path in TEMPLATES.glob("*_training.jinja"))
# As in the real tokenizers, these are added tokens but not special ones, so that decoding keeps them.
_PLAIN_MARKER = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>")
_MARKER = re.compile(
    r"<\|[^<>\s]{1,40}>|<[a-z_]{1,20}\|>|<\uff5c[^<>\s]{1,40}\uff5c>|\[/?[A-Z_]{4,20}\]|</s>|</?assistant>"
    r"|<(?:start|end)_of_\w+>"
)

TIDE = {
    "type": "function",
    "function": {
        "name": "tide",
        "description": "Give the time of high water.",
        "parameters": {
            "type": "object",
            "properties": {"port": {"type": "string", "description": "A harbour."}},
            "required": ["port"],
        },
    },
}


def template(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


@cache
def chat_tokenizer(name, with_plain_markers=True):
    """Return a byte tokenizer that has a template of TRL's, and that template's markers as tokens."""
    source = template(name)
    vocabulary = {char: index for index, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    markers = set(_MARKER.findall(source))
    if "'<|' + message" in source:  # Phi builds its markers from the role
        markers.update(("<|user|>", "<|assistant|>", "<|system|>"))
    backend.add_special_tokens(sorted(markers))
    if with_plain_markers:
        backend.add_tokens([AddedToken(each, normalized=True) for each in sorted(set(_PLAIN_MARKER.findall(source)))])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", chat_template=source)


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def tool(content, **fields):
    return {"role": "tool", "content": content, **fields}


def call(name, arguments, **fields):
    return {"type": "function", "function": {"name": name, "arguments": arguments}, **fields}


def calls(name, **arguments):
    return assistant("", tool_calls=[call(name, arguments)])


def dialogues(rows, tokenizer, **settings):
    config = LongStrawConfig(**{"objective": "sft", "max_context_length": 10**6, **settings})
    return Dialogues(rows, "train_data", config, DialogueEncoder(tokenizer, config), lambda share: None)


def prompts(rows, tokenizer, **settings):
    """Return the rows as `grpo` tokenizes them."""
    config = LongStrawConfig(**{"max_context_length": 10**6, **settings})
    return Examples(Rows(rows, "train_data", config), tokenizer, config, lambda count: None)


def paths(example):
    """Return the ids and the mask of each branch with all that precedes it, and then those of the trunk."""
    tree = TokenTree.from_arrays(example)
    found = []
    for branch in tree.branches:
        ids = np.concatenate([tree.ids[: branch.at], branch.ids])
        found.append((ids, np.concatenate([np.zeros(branch.at, bool), branch.trained])))
    return [*found, (tree.ids, tree.trained)]


def trained_turns(example, tokenizer):
    """Return each run of trained tokens as text, after the text that precedes it."""
    turns = []
    for ids, trained in paths(example):
        edges = np.flatnonzero(np.diff(trained, prepend=False, append=False))
        for start, stop in edges.reshape(-1, 2):
            turns.append((tokenizer.decode(ids[:start]), tokenizer.decode(ids[start:stop])))
    return turns


def trained_runs(row, tokenizer, **settings):
    (example,) = dialogues([row], tokenizer, **settings)
    return [drawn for _, drawn in trained_turns(example, tokenizer)]
