"""The layouts that other trainers and benchmarks keep their rows in, and the questions that each record asks."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from longstraw.data.parsing.columns import as_text, look_up
from longstraw.data.parsing.messages import Messages, text_or_messages
from longstraw.data.tables.table import BadRow, Values
from longstraw.errors import brief

_ASK_FOR_LETTER = "\n\nAnswer with the letter of the right choice."
_ASK_FOR_LETTERS = "\n\nAnswer with the letters of all right choices."
_ASK_FOR_NUMBER = '\n\nWork it out, and end with "####" and the final number.'
_ENDS_IN_NUMBER = re.compile(r"####\s*-?\$?[\d.,]+\s*$")
_SUMMARY_SETS = ("gov_report", "qmsum", "multi_news", "samsum", "vcsum", "dureader")  # LongBench's
_UNASKED = {  # LongBench's sets whose `input` does not say what to do
    "passage_count": "How many different paragraphs are there above, not counting repeats? Answer with the number.",
    "passage_retrieval_en": '\n\nWhich paragraph does this describe? Answer with "Paragraph" and its number.',
    "passage_retrieval_zh": "\n\nWhich paragraph does this describe? Answer with its label.",
}
_VERL_REWARDS = {
    "gsm8k": "gsm8k",
    "math|numina|olympiad|(?<![a-z])(aime|amc)": "math_verify",
    "^searchr1_": "exact_match",
}


@dataclass(frozen=True)
class Question:
    """It has a whole `prompt`, or else the parts of one user message."""

    prompt: str | Messages | None = None
    context: str | None = None
    question: str | None = None
    closing: str = ""  # what the layout asks for after the question
    answer: Any = None
    usual_reward: str | None = None


@dataclass(frozen=True)
class Layout:
    name: str
    columns: tuple[str, ...]  # that mark it
    questions: Callable[[Values], list[Question]]
    applies: Callable[[Values], bool] = lambda columns: True


def find_layout(columns: Values) -> Layout | None:
    return next((layout for layout in LAYOUTS if _has(columns, layout) and layout.applies(columns)), None)


def could_be_row(names: Collection[str]) -> bool:
    return any(_has({*names, "context"} if "context_file" in names else names, layout) for layout in LAYOUTS)


def _has(names: Collection[str], layout: Layout) -> bool:
    return all(name in names for name in layout.columns)


def _text(columns: Values, name: str) -> str:
    if not (text := as_text(name, columns[name])).strip():
        raise BadRow(f"'{name}' is empty")
    return text


def _list(columns: Values, name: str) -> list[Any]:
    value = columns[name]
    if isinstance(value, str) and re.fullmatch(r"""\[['"].*['"]\]""", value.strip(), re.DOTALL):
        raise BadRow(f"'{name}' is text that looks like a list: {brief(value)}. Write it as a JSON array")
    return value if isinstance(value, list) else [value]


def ends_in_number(answer: Any) -> bool:
    return isinstance(answer, str) and bool(_ENDS_IN_NUMBER.search(answer[-100:]))


def plain_question(columns: Values, **parts: Any) -> Question:
    answers = columns.get("answers")
    answer = columns.get("answer", answers.get("text") if isinstance(answers, dict) else answers)  # SQuAD's dict
    usual_reward = None if answer is None else "number" if ends_in_number(answer) else "contains"
    return Question(**parts, answer=answer, usual_reward=usual_reward)


def _trl(columns: Values) -> list[Question]:
    return [plain_question(columns, prompt=text_or_messages(columns["prompt"]))]


def _verl(columns: Values) -> list[Question]:
    source, truth = str(columns.get("data_source")).lower(), look_up(columns, "reward_model.ground_truth")
    usual_reward = next((reward for pattern, reward in _VERL_REWARDS.items() if re.search(pattern, source)), None)
    answer = truth.get("target", truth) if isinstance(truth, dict) else truth
    answer = columns.get("answer") if answer is None else answer
    return [Question(text_or_messages(columns["prompt"]), answer=answer, usual_reward=usual_reward)]


def _document(columns: Values) -> list[Question]:
    return [
        plain_question(columns, context=as_text("context", columns["context"]), question=_text(columns, "question"))
    ]


def _question(columns: Values) -> list[Question]:
    closing = _ASK_FOR_NUMBER if ends_in_number(columns.get("answer")) else ""
    return [plain_question(columns, question=_text(columns, "question"), closing=closing)]


def _longbench(columns: Values) -> list[Question]:
    name, question = str(columns.get("dataset")).removesuffix("_e"), as_text("input", columns.get("input", ""))
    is_summary = name in _SUMMARY_SETS
    closing = "" if question.strip() else "Summarize the text above." if is_summary else "Continue the text above."
    context, answers = as_text("context", columns["context"]), _list(columns, "answers")
    return [Question(None, context, question, _UNASKED.get(name, closing), answers, "rouge_l" if is_summary else "f1")]


def _longbench_v2(columns: Values) -> list[Question]:
    choices = [f"{c.upper()}. {as_text(name, columns[name])}" for c in "abcd" if (name := f"choice_{c}") in columns]
    context, question = as_text("context", columns["context"]), "\n".join([_text(columns, "question"), *choices])
    return [Question(None, context, question, _ASK_FOR_LETTER, columns.get("answer"), "choice")]


def _ruler(columns: Values) -> list[Question]:
    """Its `input` has the model's template in it already. Its QA tasks list alternatives, and the others parts."""
    text, prefix = _text(columns, "input"), as_text("answer_prefix", columns.get("answer_prefix", ""))
    is_qa = str(columns.get("task")).startswith("qa") or "based on the given documents" in text[:1000]
    prompt = text if text.endswith(prefix) else text + prefix
    return [Question(prompt, answer=_list(columns, "outputs"), usual_reward="recall_any" if is_qa else "recall")]


def _leval(columns: Values) -> list[Question]:
    instructions, outputs = _list(columns, "instructions"), _list(columns, "outputs")
    if not instructions or len(instructions) != len(outputs):
        raise BadRow(f"it has {len(instructions)} 'instructions' and {len(outputs)} 'outputs'")
    document = as_text("input", columns["input"])
    reward = _leval_reward(str(columns.get("evaluation")).lower(), [str(output).strip() for output in outputs])
    closing = {"choice": _ASK_FOR_LETTER, "choices": _ASK_FOR_LETTERS}.get(reward, "")
    return [
        Question(None, document, as_text("instructions", instruction), closing, output, reward)
        for instruction, output in zip(instructions, outputs, strict=True)
    ]


def _leval_reward(evaluation: str, outputs: list[str]) -> str:
    if evaluation not in ("exam", "none"):
        return "f1" if evaluation == "f1" else "rouge_l"
    forms = {"choice": r"\(?[A-J]([.):].*)?", "choices": "[A-J]+", "number": r"(.*answer is )?-?[\d.,]+"}
    fitting = (name for name, form in forms.items() if all(re.fullmatch(form, one, re.DOTALL) for one in outputs))
    return next(fitting, "contains" if evaluation == "exam" else "f1")


def _conversation(columns: Values) -> list[Question]:
    """The last turn, if it is the assistant's, is the answer."""
    name = "conversations" if "conversations" in columns else "messages"
    turns = text_or_messages(columns[name], name)
    if isinstance(turns, str):
        raise BadRow(f"'{name}' must be a list of messages, not {brief(turns)}")
    if turns[-1]["role"] != "assistant":
        return [plain_question(columns, prompt=turns)]
    return [Question(text_or_messages(turns[:-1], name), answer=columns.get("answer", turns[-1]["content"]))]


def _running_text(columns: Values) -> list[Question]:
    raise BadRow(
        "it is plain 'text', which has no prompt for GRPO. Set objective to pretrain, or to use the text as the "
        "prompt, set prompt_column to text"
    )


# The first that fits is used.
LAYOUTS = (
    Layout("verl", ("prompt", "reward_model"), _verl),
    Layout("trl", ("prompt",), _trl),
    Layout("longbench_v2", ("context", "question", "choice_a", "choice_b"), _longbench_v2),
    Layout("document", ("context", "question"), _document),
    Layout("longbench", ("context", "answers"), _longbench),
    Layout("leval", ("input", "instructions", "outputs"), _leval),
    Layout("ruler", ("input", "outputs"), _ruler),
    Layout("gsm8k", ("question", "answer"), _question, lambda columns: ends_in_number(columns["answer"])),
    Layout("question", ("question",), _question),
    Layout("conversations", ("conversations",), _conversation),
    Layout("conversations", ("messages",), _conversation),
    Layout("text", ("text",), _running_text),
)
