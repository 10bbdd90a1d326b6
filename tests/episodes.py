"""A tiny model that often calls tools, tools for it, and the gradient of episodes by plain autograd."""

import copy
import json
from statistics import mean, stdev

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from longstraw import LongStrawConfig, LongStrawTrainer
from tests.chat import chat_tokenizer
from tests.tiny import read_rows, stock_logprobs, take_gradient, tiny_model

# Each is one token. They are spaced otherwise than the template writes a call, so their text tokenizes otherwise too.
CALLS = [
    f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, separators=(',', ':'))}</tool_call>"
    for name, arguments in [("add", {"a": 1, "b": 2}), ("add", {"a": 30, "b": 4}), ("shout", {"text": "hi"})]
]
MALFORMED = '<tool_call>{"name":"add",</tool_call>'
UNKNOWN = '<tool_call>{"name":"fly","arguments":{}}</tool_call>'
ROWS = [
    {"prompt": [{"role": "user", "content": f"Row {i} says {'word ' * (2 + 3 * i)}"}], "answer": "3"} for i in range(4)
]
SETTINGS = {
    "device": "cpu",
    "dtype": "float32",
    "num_steps": 1,
    "num_generations": 4,
    "max_completion_length": 300,
    "chunk_size": 128,
    "lora_rank": 4,
    "learning_rate": 1e-2,
    "max_grad_norm": 0,
    "shuffle_dataset": False,
}


def add(a: int, b: int) -> int:
    """Add.

    Args:
        a: One.
        b: Two.
    """
    return a + b


async def shout(text: str) -> str:
    """Shout.

    Args:
        text: Text.
    """
    return text.upper()


def save_calling_model(folder, family="llama", template="qwen2_5"):
    """A turn has a few tokens, and most turns call a tool."""
    tokenizer = copy.deepcopy(chat_tokenizer(template, with_plain_markers=False))
    tokenizer.add_tokens([*CALLS, MALFORMED, UNKNOWN])
    tokenizer.eos_token = tokenizer.pad_token = "<|im_end|>"
    end = tokenizer.eos_token_id
    shape = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096, "num_hidden_layers": 2}
    shape |= {"eos_token_id": end, "pad_token_id": None, "bos_token_id": None}
    if family != "llama":
        del shape["num_hidden_layers"]
    model = tiny_model(family, **shape)
    with torch.no_grad():  # a channel that is the same for all tokens acts as the LM head's bias
        model.get_input_embeddings().weight[:, 0] = 60
        bias = torch.zeros(len(tokenizer))
        bias[end] = 7
        bias[tokenizer.convert_tokens_to_ids(CALLS)] = 6.7
        bias[tokenizer.convert_tokens_to_ids([MALFORMED, UNKNOWN])] = 4.5
        hidden = model.model(torch.arange(50)[None]).last_hidden_state[0, :, 0].mean()
        model.lm_head.weight[:, 0] = bias / hidden
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def adapted(folder):
    torch.manual_seed(0)
    adapter = LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", task_type="CAUSAL_LM")
    return get_peft_model(AutoModelForCausalLM.from_pretrained(folder), adapter)


def tokenizer_of(folder):
    return AutoTokenizer.from_pretrained(folder)


def by_length(completion_ids, **_):
    return [float(sum(ids) % 11) for ids in completion_ids]


class Run:
    def __init__(self, folder, reward=by_length, rows=ROWS, model=None, **given):
        harness = {
            name: given.pop(name) for name in ("tools", "environment_factory", "rollout_func", "agent") if name in given
        }
        config = LongStrawConfig(model_name=str(folder), **{**SETTINGS, **given})
        self.trainer = LongStrawTrainer(config, reward, model, **harness)
        self.result = self.trainer.train(rows)
        self.folder = self.result.output_dir
        self.metrics = read_rows(self.folder / "metrics.jsonl")
        self.samples = read_rows(self.folder / "samples.jsonl")
        self.log = "".join(path.read_text() for path in self.folder.glob("*.log"))


def gradient_of_calls(model, calls_by_episode, rewards):
    """The gradient of the default loss for one group, with a forward pass for each call on its own."""
    tokens = sum(len(drawn) for calls in calls_by_episode for _, drawn in calls)
    for calls, reward in zip(calls_by_episode, rewards, strict=True):
        advantage = (reward - mean(rewards)) / (stdev(rewards) + 1e-4)
        for prompt, drawn in calls:
            (-advantage * stock_logprobs(model, torch.tensor(prompt), torch.tensor(drawn)).sum() / tokens).backward()
    return take_gradient(model)
