"""What `sft` trains with each stock chat template, against the assistant mask of TRL's `_training` twin of it."""

import json
from contextlib import suppress

import pytest
from jinja2 import TemplateError

from longstraw import UserError
from tests.chat import TIDE, WITH_TWIN, assistant, call, chat_tokenizer, dialogues, template, tool, trained_turns, user

# No template holds these words, so a word's tokens show whether its part is trained.
PARTS = ("Qone", "Qtwo", "Aone", "Atwo", "Rone", "Rtwo", "Oban", "06:14")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
# Their prompts open a thought, but they read no field for it.
ALWAYS_THINK = ("deepseek_r1_distill", "deepseekv3", "olmo3_think", "olmo3_think_v2", "olmo3_think_v3")
THINK_ONLY_IF_ASKED = {"deepseekv3_v5": "thinking", "deepseekv3_v6": "thinking", "laguna_v3": "enable_thinking"}


def thinking(content, reasoning):
    return assistant(content, **dict.fromkeys(REASONING_FIELDS, reasoning))


def called(arguments):
    turn = assistant("", tool_calls=[call("tide", arguments, id="abcdefghi")])
    return [user("Qone"), turn, tool("06:14", name="tide", tool_call_id="abcdefghi"), assistant("Aone")]


ROWS = {
    "plain": {"messages": [user("Qone"), assistant("Aone"), user("Qtwo"), assistant("Atwo")]},
    "reasoning": {"messages": [user("Qone"), thinking("Aone", "Rone"), user("Qtwo"), thinking("Atwo", "Rtwo")]},
    "inline reasoning": {
        "messages": [
            user("Qone"),
            assistant("<think>\nRone\n</think>\n\nAone"),
            user("Qtwo"),
            assistant("<think>\nRtwo\n</think>\n\nAtwo"),
        ]
    },
    "tool call": {"messages": called({"port": "Oban"}), "tools": [TIDE]},
}


def forms(row):
    """Yield the messages in each form that some stock template needs."""
    yield row["messages"]
    if "tools" in row:
        yield called(json.dumps({"port": "Oban"}))
    yield [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in row["messages"]]


def stock_render(tokenizer, row, source, **options):
    """Return what a template gives for the first form of a row whose question it writes, or None."""
    for messages in forms(row):
        with suppress(TemplateError, TypeError):
            arguments = {"tools": row.get("tools"), "chat_template": source}
            if "Qone" in tokenizer.apply_chat_template(messages, tokenize=False, **arguments):
                return tokenizer.apply_chat_template(messages, **arguments, **options)
    return None


def writes_a_call_with_no_content(tokenizer):
    """Some templates write a call only if its content is None, which not every release of transformers passes on."""
    question, turn, *_ = called(json.dumps({"port": "Oban"}))
    with suppress(TemplateError, TypeError):
        return "Oban" in tokenizer.apply_chat_template([question, {**turn, "content": None}], tokenize=False)
    return False


def parts_in(text):
    return {part for part in PARTS if part in text}


def trl_parts(tokenizer, row, name):
    found = stock_render(tokenizer, row, template(f"{name}_training"), return_assistant_tokens_mask=True)
    if found is None:
        return None
    return parts_in(tokenizer.decode([i for i, on in zip(found.input_ids, found.assistant_masks, strict=True) if on]))


def our_turns(tokenizer, row, **settings):
    """Return the trained text of each turn, and the warnings."""
    found = dialogues([row], tokenizer, **settings)
    return [text for _, text in trained_turns(found[0], tokenizer)], " ".join(found.warnings)


def wanted_parts(tokenizer, kind, name):
    """Return the parts that TRL trains, with the differences that `docs/guides/conversations.md` lists."""
    wanted = trl_parts(tokenizer, ROWS[kind], name)
    if "Rtwo" in wanted:
        wanted.add("Rone")  # an earlier turn is trained as if it were the last
    if kind == "reasoning" and name in ALWAYS_THINK:
        wanted |= {"Rone", "Rtwo"}
    return wanted


@pytest.mark.parametrize("name", WITH_TWIN)
def test_the_parts_that_trl_trains_are_trained_and_each_turn_ends_in_a_control_token(name):
    tokenizer = chat_tokenizer(name)
    for kind, row in ROWS.items():
        stock = stock_render(tokenizer, row, template(name), tokenize=False)
        if stock is None:
            assert kind == "tool call"
        elif kind == "tool call" and "Oban" not in stock and writes_a_call_with_no_content(tokenizer):
            assert "Oban" in our_turns(tokenizer, row)[0][0]
        elif kind == "tool call" and "Oban" not in stock and "tide" not in stock.rpartition("Qone")[2]:
            with pytest.raises(UserError, match="tool calls, which the chat template does not write"):
                dialogues([row], tokenizer)
        else:
            settings = {}
            if kind == "inline reasoning" and name in THINK_ONLY_IF_ASKED:
                assert "turns thinking off" in our_turns(tokenizer, row)[1]
                settings["chat_template_kwargs"] = {THINK_ONLY_IF_ASKED[name]: True}
            drawn, _ = our_turns(tokenizer, row, **settings)
            assert parts_in("".join(drawn)) == wanted_parts(tokenizer, kind, name), kind
            assert [text.endswith(tuple(tokenizer.get_added_vocab())) for text in drawn] == [True, True], kind
