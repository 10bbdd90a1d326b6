"""The gradient of a conversation whose turns branch, against plain autograd on each turn's own sequence."""

import copy
from pathlib import Path

import pytest
import torch

from longstraw import LongStrawConfig, LongStrawTrainer
from longstraw.objectives.supervised import summed_loss
from tests.chat import assistant, user
from tests.supervised import in_optimizer_order, job, metrics, sentence
from tests.tiny import relative_error, tiny_model, tiny_tokenizer, write_rows

# Only the last turn keeps its thinking, as in Qwen3.
FORGETFUL = (
    "<s>{% for m in messages %}[{{ m.role }}]{{ m.content if loop.last else m.content.split('</think>')[-1] }}</s>"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
SPLITS = [
    {},
    {"chunk_size": 7, "kept_tokens": 14},
    {"chunk_size": 16, "replay_tokens": 32, "capsule_ratio": 0.0},
]


def conversation(exchanges, seed):
    messages = []
    for number in range(exchanges):
        thought = f"<think>{sentence(1 + 4 * number, seed)}</think>" * (number != 1)
        messages += [user(sentence(9 - 2 * number, seed + number)), assistant(thought + sentence(2, number))]
    return messages


def stock_loss(model, tokenizer, conversations):
    """Return the mean loss of all turns, each as the last of its conversation, and the number of trained tokens."""
    total, count = 0, 0
    for messages in conversations:
        for stop in range(2, len(messages) + 1, 2):
            ids = torch.tensor(tokenizer.apply_chat_template(messages[:stop]).input_ids)
            start = len(tokenizer.apply_chat_template(messages[: stop - 1], add_generation_prompt=True).input_ids)
            logits = model(input_ids=ids[None], use_cache=False).logits[0, start - 1 : -1]
            total += torch.nn.functional.cross_entropy(logits, ids[start:], reduction="sum")
            count += len(logits)
    return total / count, count


def forgetful_tokenizer():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = FORGETFUL
    return tokenizer


def train_without_learning(model, conversations, **changes):
    data = write_rows(Path("chats.jsonl"), [{"messages": messages} for messages in conversations])
    settings = job("sft", model_name=None, train_data=str(data), batch_size=len(conversations), lora_rank=0)
    config = LongStrawConfig(**settings | {"learning_rate": 0, "save_steps": 0} | changes)
    (line,) = metrics(LongStrawTrainer(config, model=model, tokenizer=forgetful_tokenizer()).train().output_dir)
    return line


@pytest.mark.default_cases("qwen3_5_text")
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "gemma2", "glm_moe_dsa"])
def test_the_gradient_is_that_of_each_turn_alone_however_much_is_shared(family, step_gradients, monkeypatch):
    lora = family == "glm_moe_dsa"
    model, conversations = tiny_model(family, lora), [conversation(4, 0), conversation(1, 1), conversation(3, 2)]
    stock = copy.deepcopy(model)
    loss, count = stock_loss(stock, forgetful_tokenizer(), conversations)
    loss.backward()
    tokens_read = {}
    for least_shared, splits in {4: SPLITS, 100: SPLITS[2:], 10_000: SPLITS[2:]}.items():
        monkeypatch.setattr(summed_loss, "LEAST_SHARED_TOKENS", {False: least_shared})
        for split in splits:
            line = train_without_learning(model, conversations, lora_rank=4 * lora, **split)
            assert relative_error(step_gradients[-1], in_optimizer_order(stock)) < 2e-5, (least_shared, split)
            assert (line["loss"], line["trained_tokens"]) == (pytest.approx(loss.item(), rel=1e-5), count)
        tokens_read[least_shared] = line["tokens/read"]
    assert tokens_read[4] < tokens_read[100] < tokens_read[10_000]


def test_the_balancing_loss_counts_each_token_of_the_tree_once(step_gradients, monkeypatch):
    model = tiny_model("qwen3_moe", output_router_logits=True, router_aux_loss_coef=0.5)
    losses = []
    for least_shared in (4, 10_000):
        monkeypatch.setattr(summed_loss, "LEAST_SHARED_TOKENS", {False: least_shared})
        for split in SPLITS:
            losses.append(train_without_learning(model, [conversation(4, 0)], **split)["aux_loss"])
            assert relative_error(step_gradients[-1], step_gradients[0]) < 2e-5, (least_shared, split)
    assert losses == pytest.approx([losses[0]] * 6, rel=1e-5)
