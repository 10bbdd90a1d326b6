"""The layouts in which other trainers and benchmarks keep their rows.

A layout is one entry of `LAYOUTS`: the columns that mark it, and a function from a record to the questions it asks.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from longstraw.data.conversation.messages import Messages
from longstraw.data.parsing.columns import as_text, look_up
from longstraw.data.tables.table import BadRow, Values
from longstraw.errors import brief

_ASK_FOR_LETTER = "\n\nAnswer with the letter of the right choice."
_ASK_FOR_LETTERS = "\n\nAnswer with the letters of all right choices."
_ASK_FOR_NUMBER = '\n\nWork it out, and end with "####" and the final number.'
_ENDS_IN_NUMBER = re.compile(r"####\s*-?\$?[\d.,]+\s*$")
_LONGBENCH_SUMMARY_SETS = ("gov_report", "qmsum", "multi_news", "samsum", "vcsum", "dureader")
_LONGBENCH_INSTRUCTIONS = {  # instructions for the sets whose `input` does not say what to do
    "passage_count": "How many different paragraphs are there above, not counting repeats? Answer with the number.",
    "passage_retrieval_en": '\n\nWhich paragraph does this describe? Answer with "Paragraph" and its number.',
    "passage_retrieval_zh": "\n\nWhich paragraph does this describe? Answer with its label.",
}
_VERL_REWARDS = {  # each key is a pattern for the column `data_source`
    "gsm8k": "gsm8k",
    "math|numina|olympiad|(?<![a-z])(aime|amc)": "math_verify",
    "^searchr1_": "exact_match",
}
PER_QUESTION_COLUMNS = ("instructions", "outputs")  # of the one layout whose records ask several questions
_LEVAL_ANSWER_FORMS = {  # each key is the reward that scores answers of that form
    "choice": r"\(?[A-J]([.):].*)?",
    "choices": "[A-J]+",
    "number": r"(.*answer is )?-?[\d.,]+",
}


@dataclass(frozen=True)
class Question:
    """One question of a record. It has either a whole `prompt`, or the parts of one user message."""

    prompt: str | Messages | None = None
    context: str | None = None
    question: str | None = None
    instruction: str = ""  # what the layout adds after the question, such as the form of the answer
    answer: Any = None
    usual_reward: str | None = None  # the built-in reward that scores it if the user sets none


@dataclass(frozen=True)
class Layout:
    """A way to keep rows. A record has it if it has all of `columns`, and `applies` accepts their values.

    `questions` gets a "prompt" as a string or as standard messages, and any other conversation as "messages".
    """

    name: str
    columns: tuple[str, ...]
    questions: Callable[[Values], list[Question]]
    applies: Callable[[Values], bool] = lambda columns: True

    def is_marked_by(self, names: Collection[str]) -> bool:
        return all(name in names for name in self.columns)


def find_layout(columns: Values) -> Layout | None:
    """Return the first layout that fits a record's known columns."""
    for layout in LAYOUTS:
        if layout.is_marked_by(columns) and layout.applies(columns):
            return layout
    return None


def could_be_row(names: Collection[str]) -> bool:
    """Return whether a record with these normalized column names could fit some layout."""
    if "context_file" in names:
        names = {*names, "context"}
    return any(layout.is_marked_by(names) for layout in LAYOUTS)


def ends_in_number(answer: Any) -> bool:
    """Return whether an answer has GSM8K's form: a worked solution that ends in "#### 18"."""
    return isinstance(answer, str) and bool(_ENDS_IN_NUMBER.search(answer[-100:]))


def plain_question(columns: Values, **parts: Any) -> Question:
    """Build a question from `parts`, with the record's `answer` or `answers` and the reward that suits it."""
    answers = columns.get("answers")
    if isinstance(answers, dict):  # as in SQuAD
        answers = answers.get("text")
    answer = columns.get("answer", answers)
    if answer is None:
        return Question(**parts)
    return Question(**parts, answer=answer, usual_reward="number" if ends_in_number(answer) else "contains")


def _required_text(columns: Values, name: str) -> str:
    text = as_text(name, columns[name])
    if not text.strip():
        raise BadRow(f"'{name}' is empty")
    return text


def _as_list(columns: Values, name: str) -> list[Any]:
    value = columns[name]
    if isinstance(value, str) and re.fullmatch(r"""\[['"].*['"]\]""", value.strip(), re.DOTALL):
        raise BadRow(f"'{name}' is text that looks like a list: {brief(value)}. Write it as a JSON array")
    return value if isinstance(value, list) else [value]


def _trl(columns: Values) -> list[Question]:
    return [plain_question(columns, prompt=columns["prompt"])]


def _verl(columns: Values) -> list[Question]:
    answer = look_up(columns, "reward_model.ground_truth")
    if isinstance(answer, dict):  # as in Search-R1
        answer = answer.get("target", answer)
    if answer is None:
        answer = columns.get("answer")
    usual_reward = _verl_reward(str(columns.get("data_source")).lower())
    return [Question(prompt=columns["prompt"], answer=answer, usual_reward=usual_reward)]


def _verl_reward(data_source: str) -> str | None:
    for pattern, reward in _VERL_REWARDS.items():
        if re.search(pattern, data_source):
            return reward
    return None


def _document(columns: Values) -> list[Question]:
    context = as_text("context", columns["context"])
    return [plain_question(columns, context=context, question=_required_text(columns, "question"))]


def _bare_question(columns: Values) -> list[Question]:
    instruction = _ASK_FOR_NUMBER if ends_in_number(columns.get("answer")) else ""
    return [plain_question(columns, question=_required_text(columns, "question"), instruction=instruction)]


def _longbench(columns: Values) -> list[Question]:
    dataset = str(columns.get("dataset")).removesuffix("_e")
    is_summary = dataset in _LONGBENCH_SUMMARY_SETS
    text = as_text("input", columns.get("input", ""))
    if dataset in _LONGBENCH_INSTRUCTIONS:
        instruction = _LONGBENCH_INSTRUCTIONS[dataset]
    elif text.strip():
        instruction = ""
    elif is_summary:
        instruction = "Summarize the text above."
    else:
        instruction = "Continue the text above."
    question = Question(
        context=as_text("context", columns["context"]),
        question=text,
        instruction=instruction,
        answer=_as_list(columns, "answers"),
        usual_reward="rouge_l" if is_summary else "f1",
    )
    return [question]


def _longbench_v2(columns: Values) -> list[Question]:
    choices = []
    for letter in "ABCD":
        name = f"choice_{letter.lower()}"
        if name in columns:
            choices.append(f"{letter}. {as_text(name, columns[name])}")
    question = Question(
        context=as_text("context", columns["context"]),
        question="\n".join([_required_text(columns, "question"), *choices]),
        instruction=_ASK_FOR_LETTER,
        answer=columns.get("answer"),
        usual_reward="choice",
    )
    return [question]


def _ruler(columns: Values) -> list[Question]:
    """Read a RULER record, whose `input` already has the model's chat template applied.

    In its QA tasks `outputs` lists alternative answers. In the others it lists parts that must all be given.
    """
    text = _required_text(columns, "input")
    prefix = as_text("answer_prefix", columns.get("answer_prefix", ""))
    prompt = text if text.endswith(prefix) else text + prefix
    is_qa = str(columns.get("task")).startswith("qa") or "based on the given documents" in text[:1000]
    usual_reward = "recall_any" if is_qa else "recall"
    return [Question(prompt=prompt, answer=_as_list(columns, "outputs"), usual_reward=usual_reward)]


def _leval(columns: Values) -> list[Question]:
    """Read an L-Eval record, which asks a list of questions about one document."""
    texts = _as_list(columns, "instructions")
    outputs = _as_list(columns, "outputs")
    if not texts or len(texts) != len(outputs):
        raise BadRow(f"it has {len(texts)} 'instructions' and {len(outputs)} 'outputs'")
    document = as_text("input", columns["input"])
    reward = _leval_reward(str(columns.get("evaluation")).lower(), [str(output).strip() for output in outputs])
    instruction = {"choice": _ASK_FOR_LETTER, "choices": _ASK_FOR_LETTERS}.get(reward, "")
    questions = []
    for text, output in zip(texts, outputs, strict=True):
        asked = as_text("instructions", text)
        questions.append(
            Question(context=document, question=asked, instruction=instruction, answer=output, usual_reward=reward)
        )
    return questions


def _leval_reward(evaluation: str, outputs: list[str]) -> str:
    """Choose the reward by the `evaluation` column or, for an exam or without that column, by the answers' form."""
    if evaluation == "f1":
        return "f1"
    if evaluation not in ("exam", "none"):
        return "rouge_l"
    for reward, form in _LEVAL_ANSWER_FORMS.items():
        if all(re.fullmatch(form, output, re.DOTALL) for output in outputs):
            return reward
    return "contains" if evaluation == "exam" else "f1"


def _conversation(columns: Values) -> list[Question]:
    """Read a conversation. If its last turn is the assistant's, that turn is the answer."""
    turns = columns["messages"]
    if turns[-1]["role"] != "assistant":
        return [plain_question(columns, prompt=turns)]
    if len(turns) == 1:
        raise BadRow("it has only the assistant's message, and so no prompt")
    return [Question(prompt=turns[:-1], answer=columns.get("answer", turns[-1].get("content")))]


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
    Layout("gsm8k", ("question", "answer"), _bare_question, lambda columns: ends_in_number(columns["answer"])),
    Layout("question", ("question",), _bare_question),
    Layout("conversations", ("conversations",), _conversation),
    Layout("conversations", ("messages",), _conversation),
    Layout("alpaca", ("instruction",), _conversation),
    Layout("text", ("text",), _running_text),
)
