"""Every form of a conversation, in every container, gives the same tokens. What is not acted on is named."""

import json
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from longstraw import UserError
from longstraw.data.rows import Rows
from tests.chat import (
    TIDE,
    assistant,
    call,
    calls,
    chat_tokenizer,
    dialogues,
    prompts,
    tool,
    trained_runs,
    trained_turns,
    user,
)
from tests.tiny import write_rows

QWEN = chat_tokenizer("qwen2_5")
CALLED = '<tool_call>\n{"name": "tide", "arguments": {"port": "Oban"}}\n</tool_call><|im_end|>'
STANDARD = {"messages": [user("When?"), calls("tide", port="Oban"), tool("06:14"), assistant("Done.")], "tools": [TIDE]}


def tokens(data, tokenizer=QWEN, **settings):
    return [
        {name: part.tolist() for name, part in example.items()} for example in dialogues(data, tokenizer, **settings)
    ]


def containers(rows):
    """Return the rows as a list, as JSON Lines, as Parquet and as a Dataset."""
    table = pa.Table.from_struct_array(pa.array(rows))
    pq.write_table(table, "rows.parquet")
    return [rows, str(write_rows(Path("rows.jsonl"), rows)), "rows.parquet", datasets.Dataset(table)]


def with_call(message):
    return {**STANDARD, "messages": [STANDARD["messages"][0], message, *STANDARD["messages"][2:]]}


FORMS = {
    "arguments as text": with_call(assistant(None, tool_calls=[call("tide", '{"port": "Oban"}', id="call_1")])),
    "a flat call": with_call(assistant("", tool_calls=[{"name": "tide", "arguments": {"port": "Oban"}}])),
    "function_call": with_call(assistant(None, function_call={"name": "tide", "arguments": '{"port": "Oban"}'})),
    "LangChain's call": with_call(assistant("", tool_calls=[{"name": "tide", "args": {"port": "Oban"}}])),
    "results in the answer": {
        **STANDARD,
        "messages": [
            user("When?"),
            {
                **calls("tide", port="Oban"),
                "content": "Done.",
                "tool_responses": [{"name": "tide", "response": "06:14"}],
            },
        ],
    },
    "parameters as text": {
        **STANDARD,
        "tools": [{**TIDE, "function": {**TIDE["function"], "parameters": json.dumps(TIDE["function"]["parameters"])}}],
    },
    "columns as text": {name: json.dumps(value) for name, value in STANDARD.items()},
    "typed parts": {**STANDARD, "messages": [user([{"type": "text", "text": "When?"}]), *STANDARD["messages"][1:]]},
    "sharegpt": {
        "conversations": [
            {"from": "human", "value": "When?"},
            {"from": "function_call", "value": '{"name": "tide", "arguments": {"port": "Oban"}}'},
            {"from": "observation", "value": "06:14"},
            {"from": "gpt", "value": "Done."},
        ],
        "tools": json.dumps([TIDE["function"]]),
    },
    "prompt and completion": {"prompt": [user("When?")], "completion": STANDARD["messages"][1:], "tools": [TIDE]},
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_tool_call_gives_the_tokens_of_the_stock_template(form):
    stock = QWEN.apply_chat_template(STANDARD["messages"], tools=[TIDE]).input_ids
    assert tokens([FORMS[form]])[0]["ids"] == stock[:-1]  # the template writes a line break after the stop token
    assert trained_runs(FORMS[form], QWEN) == [CALLED, "Done.<|im_end|>"]
    assert dialogues([FORMS[form]], QWEN).warnings == []


def test_calls_with_different_arguments_gain_no_nulls_from_their_container():
    rows = [
        {"messages": [user("When?"), calls("tide", port="Oban")]},
        {"messages": [user("Wet?"), calls("rain", town="Perth")]},
    ]
    for data in containers(rows):
        found = [trained_turns(example, QWEN)[0][1] for example in dialogues(data, QWEN)]
        assert found == [CALLED, CALLED.replace("tide", "rain").replace('"port": "Oban"', '"town": "Perth"')]


def test_a_null_argument_that_was_written_is_kept():
    for arguments in ({"port": None}, '{"port": null}'):
        row = {"messages": [user("When?"), assistant("", tool_calls=[call("tide", arguments)])]}
        assert trained_runs(row, QWEN) == [CALLED.replace('"Oban"', "null")]


def test_alpaca_is_a_layout_of_its_own():
    row = {"instruction": "Sum this up.", "input": "The ferry leaves at six.", "output": "A ferry."}
    question = user("Sum this up.\nThe ferry leaves at six.")
    assert tokens([row]) == tokens([{"messages": [question, assistant("A ferry.")]}])

    earlier = [{"role": "system", "content": "Be brief."}, user("Hello"), assistant("Hi")]
    longer = {**row, "system": "Be brief.", "history": [["Hello", "Hi"]]}
    assert tokens([longer]) == tokens([{"messages": [*earlier, question, assistant("A ferry.")]}])

    (example,) = dialogues([row], QWEN, prompt_column="instruction", completion_column="output")
    assert trained_turns(example, QWEN)[0][0].endswith(question["content"])

    (example,) = prompts([row], QWEN)
    assert (example.row.layout, example.row.prompt, example.row.answer) == ("alpaca", [question], "A ferry.")


@pytest.mark.parametrize("mark", [{"weight": 0}, {"step_loss_mask": 0}, {"loss_mask": 0}, {"loss": False}])
def test_a_marked_turn_is_only_read(mark):
    messages = [user("a"), assistant("Wrong.", **mark), user("b"), assistant("Right.")]
    ((prompt, drawn),) = trained_turns(dialogues([{"messages": messages}], QWEN)[0], QWEN)
    assert "Wrong." in prompt and drawn == "Right.<|im_end|>"


@pytest.mark.parametrize("option", [{"enable_thinking": "false"}, {"chat_template_kwargs": {"enable_thinking": False}}])
def test_a_rows_own_options_reach_the_template(option):
    tokenizer = chat_tokenizer("qwen3")
    wanted = tokenizer.apply_chat_template([user("a")], add_generation_prompt=True, enable_thinking=False).input_ids
    with_option, without = prompts([{"prompt": [user("a")], **option}, {"prompt": [user("a")]}], tokenizer)
    assert with_option.prompt_ids.tolist() == wanted != without.prompt_ids.tolist()
    assert trained_runs({"messages": [user("a"), assistant("b")], **option}, tokenizer) == ["b<|im_end|>"]


def test_the_tools_of_a_prompt_reach_the_template():
    tools = json.loads(json.dumps([TIDE], sort_keys=True))  # some releases of Arrow sort a struct's fields
    wanted = QWEN.apply_chat_template([user("When?")], tools=tools, add_generation_prompt=True).input_ids
    for data in containers([{"prompt": [user("When?")], "tools": tools}]):
        assert prompts(data, QWEN)[0].prompt_ids.tolist() == wanted


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        ({"messages": [user("a"), assistant("b", mood="glad")]}, "does not read the message field 'mood'"),
        (
            {"messages": [user("a"), {"role": "critic", "content": "c"}, assistant("b")]},
            "leaves out a 'critic' message",
        ),
        ({"messages": [user("a", weight=1), assistant("b")]}, "'user' message is marked as trained"),
        ({"messages": [user("a"), assistant("b", reasoning_content="c")]}, "reasoning is not trained"),
        ({"messages": [user("a"), assistant("b")], "images": ["a.png"]}, "the column 'images' is ignored"),
        ({"messages": [user("a"), assistant("b")], "rejected": "c"}, "the column 'rejected' is ignored"),
        ({"messages": [user("a"), assistant("b")], "enable_thinking": True}, "does not read 'enable_thinking'"),
        ({"prompt": "a", "completion": "b", "tools": [TIDE]}, "the column 'tools' is ignored"),
        ({"prompt": str([user("a")]), "completion": "b"}, "looks like a list of messages"),
    ],
)
def test_what_sft_does_not_act_on_is_named_once_with_its_first_row(row, warning):
    clean = {"messages": [user("a"), assistant("b")], "id": 7}
    (found,) = dialogues([clean, row, row], QWEN).warnings
    assert warning in found and "row 2 and 1 more" in found


@pytest.mark.parametrize(
    ("columns", "name"),
    [
        ({"advantages": [0.5, -0.5]}, "advantages"),
        ({"agent_name": "tool_agent"}, "agent_name"),
        ({"extra_info": {"tools_kwargs": {"search": {}}}}, "extra_info.tools_kwargs"),
        ({"prompt": "A string", "tools": [TIDE]}, "tools"),
    ],
)
def test_what_grpo_does_not_act_on_is_named(columns, name):
    (warning,) = prompts([{"prompt": [user("a")], **columns}], QWEN).rows.notices.warnings()
    assert f"the column '{name}' goes to the rewards only" in warning


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (user([{"type": "image_url", "image_url": {"url": "a.png"}}]), "is given no image_url"),
        (assistant("b", weight=0.5), "with 1 or 0, not 0.5"),
        (assistant("", tool_calls=[{"arguments": {}}]), "a tool call with no 'name'"),
        ({"from": "function_call", "value": "tide()"}, "must hold JSON"),
        ({"content": "b"}, "needs a 'role'"),
    ],
)
def test_a_message_that_cannot_be_read_is_refused_by_its_number(message, cause):
    with pytest.raises(UserError, match=f"row 1: message 2 of 'messages' .*{cause}"):
        dialogues([{"messages": [user("a"), message, assistant("c")]}], QWEN)


# Each stop token, and the tokens that open a turn.
FAMILIES = {
    "qwen3": ["<|im_end|>", "<|im_start|>"],
    "qwen3_6": ["<|im_end|>", "<|im_start|>"],
    "glm5_2": ["<|user|>", "<|observation|>", "<|assistant|>"],
    "gemma4": ["<turn|>", "<|tool_response>", "<|turn>"],
    "gptoss": ["<|return|>", "<|call|>", "<|start|>"],
}


@st.composite
def conversations(draw, markers):
    """Return messages in which each text is a numbered word in brackets, around any quoted markers."""
    messages = []

    def text(kind):
        quoted = draw(st.lists(st.sampled_from([*markers, "é😀", " and "]), max_size=2))
        return f"({kind}{len(messages)}:{'~'.join(quoted)})"

    if draw(st.booleans()):
        messages.append({"role": "system", "content": text("S")})
    for _ in range(draw(st.integers(1, 3))):
        messages.append(user(text("U")))
        for _ in range(draw(st.integers(0, 2))):
            name, key = draw(st.sampled_from([("tide", "port"), ("rain", "town")]))
            messages.append(calls(name, **{key: f"(C{len(messages)}:)"}))
            messages.append(tool(text("T")))
        is_only_read = draw(st.sampled_from([False, False, True]))
        messages.append(assistant(text("X"), weight=0) if is_only_read else assistant(text("A")))
    return [*messages, user(text("U")), assistant(text("A"))]


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=15, phases=[Phase.generate], suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_any_conversation_trains_each_turn_once_and_keeps_quoted_markers_as_text(name, data):
    tokenizer, markers = chat_tokenizer(name), FAMILIES[name]
    rows = [{"messages": data.draw(conversations(markers))} for _ in range(2)]
    first, *others = (tokens(each, tokenizer) for each in containers(rows))
    assert others == [first] * 3

    added = set(tokenizer.added_tokens_decoder)
    for row, example in zip(rows, dialogues(rows, tokenizer), strict=True):
        drawn = [text for _, text in trained_turns(example, tokenizer)]
        assert all(text.endswith(tuple(markers[:-1])) for text in drawn)
        for message in row["messages"]:
            (part,) = (
                message["tool_calls"][0]["function"]["arguments"].values()
                if "tool_calls" in message
                else [message["content"]]
            )
            assert "".join(drawn).count(part) == (part[1] in "AC"), part

        # Quoting a marker adds no control token to those that the same conversation has without it.
        unquoted = json.dumps(row)
        for marker in markers:
            unquoted = unquoted.replace(marker, "")
        (plain,) = dialogues([json.loads(unquoted)], tokenizer)
        assert [i for i in example["ids"] if i in added] == [i for i in plain["ids"] if i in added]


ANSWERED = [user("When?"), assistant("Six.")]
HALF_MARKED = [
    {"from": "human", "value": "When?"},
    {"from": "gpt", "value": "Let me look."},
    {"from": "function_call", "value": '{"name": "tide", "arguments": {}}', "weight": 0},
    {"from": "observation", "value": "06:14"},
    {"from": "gpt", "value": "Done."},
]


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        ({"messages": [user("When?", name="Skipper"), assistant("Six.")]}, "the message field 'name'"),
        ({"conversations": HALF_MARKED}, "only one is marked as trained"),
        (with_call(calls("tide", port="Oban", town=None)), "a null argument"),
        (with_call(assistant("", tool_calls=[{"name": "tide", "kwargs": {"port": "Oban"}}])), "its field 'kwargs'"),
        ({"prompt": "When?", "completion": "Six.", "messages": ANSWERED}, "the column 'messages' is ignored"),
        ({"prompt": '[{"content": "When?", "role": "user"}]', "completion": "Six."}, "looks like a list of messages"),
    ],
)
def test_a_part_that_may_not_be_read_as_it_was_meant_is_named(row, warning):
    assert any(warning in given for given in dialogues([row], QWEN).warnings)


def test_a_call_that_is_marked_as_untrained_is_not_trained():
    assert trained_runs({"conversations": HALF_MARKED}, QWEN) == ["Done.<|im_end|>"]


def test_a_tools_empty_list_is_a_result():
    (example,) = dialogues([{"messages": [user("When?"), calls("tide"), tool([]), assistant("Never.")]}], QWEN)
    assert "<tool_response>\n[]\n</tool_response>" in trained_turns(example, QWEN)[-1][0]


def test_under_grpo_a_conversations_answer_is_what_follows_its_thought():
    (row,) = Rows([{"messages": [user("Where?"), assistant("<think>Perth?</think>\n\nOban")]}], "train_data")
    assert row.answer == "Oban"


def test_an_unknown_role_that_the_template_writes_is_named():
    rows = [{"messages": [{"role": "narrator", "content": "Dawn."}, *ANSWERED]}]
    (warning,) = dialogues(rows, chat_tokenizer("llama3")).warnings
    assert "the role 'narrator' is not a known one" in warning
