"""A response is parsed into reasoning, content and tool calls, and each reward gets the part that it should."""

from contextlib import closing

import pytest

from longstraw import LongStrawConfig
from longstraw.data.conversation.columns import Conversation
from longstraw.data.conversation.responses import ResponseParser
from longstraw.data.rows import Rows
from longstraw.objectives.sample_response import sample_response
from longstraw.rewards.loading import load_rewards
from longstraw.rewards.scoring import Scorer
from tests.chat import TIDE, call, chat_tokenizer, user

OWN_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant\n",
    "defaults": {"role": "assistant"},
    "fields": {"thinking": {"open": "<plan>", "close": "</plan>"}, "content": {"close": "<|im_end|>"}},
}


def score(tokenizer, reward, texts, prompt_end="", columns=None, **settings):
    (row,) = Rows([{"prompt": [user("Where?")], "answer": "Oban", **(columns or {})}], "train_data")
    config = LongStrawConfig(**settings)
    with closing(Scorer(load_rewards([reward], None), config)) as scorer:
        return scorer.start(row, [tokenizer(text).input_ids for text in texts], tokenizer, prompt_end)().totals


def given_to_a_reward(tokenizer, text, *arguments, **settings):
    seen = []
    score(tokenizer, lambda completions: seen.extend(completions[0]) or [0], [text], *arguments, **settings)
    return seen[0]


def harmony(analysis, final):
    return (
        f"<|channel|>analysis<|message|>{analysis}<|end|><|start|>assistant<|channel|>final<|message|>{final}<|return|>"
    )


def test_only_the_final_channel_of_gpt_oss_counts():
    texts = [harmony("On the coast.", "Oban"), harmony("Perhaps Oban, but no.", "Perth")]
    cut_off = "<|channel|>analysis<|message|>Perhaps Oban"
    assert score(chat_tokenizer("gptoss"), "contains", [*texts, cut_off]) == [1, 0, 0]
    assert score(chat_tokenizer("gptoss"), "format", [*texts, cut_off]) == [1, 1, 0]


def test_only_what_follows_the_thought_channel_of_gemma_counts():
    texts = ["<|channel>thought\nCoast.\n<channel|>Oban<turn|>", "<|channel>thought\nOban?\n<channel|>Perth<turn|>"]
    assert score(chat_tokenizer("gemma4"), "exact_match", texts) == [1, 0]
    assert score(chat_tokenizer("gemma4"), "contains", ["Oban?", "So.<channel|>Oban"], "<|channel>thought\n") == [0, 1]


def test_a_reward_gets_the_message_that_the_tokenizers_own_response_template_gives():
    tokenizer = chat_tokenizer.__wrapped__("qwen2_5")
    tokenizer.response_template = OWN_TEMPLATE
    text, prompt_end = "<plan>Not Perth.</plan>Oban<|im_end|>", "Where?<|im_end|>\n<|im_start|>assistant\n"
    parsed = {"role": "assistant", "thinking": "Not Perth.", "content": "Oban"}
    assert given_to_a_reward(tokenizer, text, prompt_end) == parsed == tokenizer.parse_response(text, prefix=prompt_end)
    assert score(tokenizer, "exact_match", [text], prompt_end) == [1]
    assert given_to_a_reward(tokenizer, text, prompt_end, parser_version=1)["content"] == "<plan>Not Perth.</plan>Oban"


def test_with_no_template_of_its_own_a_reward_gets_the_whole_text_unless_the_row_has_tools():
    tokenizer = chat_tokenizer("qwen3")
    text = '<think>\nAsk.\n</think>\n\n<tool_call>\n{"name": "tide", "arguments": {"port": "Oban"}}\n</tool_call>'
    assert given_to_a_reward(tokenizer, text + "<|im_end|>") == {"role": "assistant", "content": text}
    parsed = given_to_a_reward(tokenizer, text + "<|im_end|>", columns={"tools": [TIDE]})
    calls = [call("tide", {"port": "Oban"})]
    assert parsed == {"role": "assistant", "reasoning_content": "Ask.", "content": "", "tool_calls": calls}


@pytest.mark.parametrize(
    "name",
    "qwen2_5 qwen3 qwen3_6 qwen3_coder glm4moe glm5_2 gemma4 gptoss llama3_1 deepseekv3 deepseekv3_v5 "
    "mistral_medium_3_5 nemotron_3_nano".split(),
)
def test_what_a_familys_chat_template_writes_is_parsed_back(name):
    tokenizer, config = chat_tokenizer(name), LongStrawConfig()
    plain = sample_response(Conversation([user("When?")]), tokenizer, config)
    called = sample_response(Conversation([user("When?")], {"tools": [TIDE]}), tokenizer, config)
    assert (plain["content"], plain["tool_calls"]) == ("An answer.", [])
    assert (called["content"], called["tool_calls"]) == ("", [call("tide", {"port": "text"})])
    for found in (plain, called):
        assert found["reasoning"] == "Some reasoning." * ("Some reasoning." in found["text"])


@pytest.mark.parametrize(
    "text", ["", "<|im_end|>", "<think>Oban</think><tool_call>{not json", "<tool_call>[]</tool_call>"]
)
def test_a_malformed_response_is_parsed_without_an_error_and_its_thought_stays_out(text):
    tokenizer = chat_tokenizer("qwen3")
    response = ResponseParser(tokenizer, LongStrawConfig()).parse(tokenizer(text).input_ids, "", [TIDE])
    assert "Oban" not in response.answer and response.reasoning == "Oban" * ("Oban" in text)
