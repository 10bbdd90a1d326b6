"""Trying the rewards on made-up responses before a run, to see whether they work and can tell right from wrong."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from statistics import fmean

from longstraw.data.conversation.responses import Response
from longstraw.data.parsing.columns import look_up
from longstraw.data.row import Row
from longstraw.data.tables.table import BadRow
from longstraw.errors import UserError
from longstraw.rewards.builtin import BUILTIN_REWARDS, BuiltinReward, answer_texts
from longstraw.rewards.conventions import Reward
from longstraw.rewards.extraction import final_number
from longstraw.rewards.readings import marked_answer
from longstraw.rewards.scoring import Scorer, combined

_TRIED_ROWS = 3
_SEARCHED_ROWS = 100  # how far to look for rows that have an answer
_ANSWER_COLUMNS = ("solution", "ground_truth", "completion", "label", "target")  # where a user's own reward may look
_OTHER_FORMS = ("\\boxed{{{}}}", "#### {}", "<think>\nHm.\n</think>\n<answer>{}</answer>")


@dataclass(frozen=True)
class Trial:
    """A reward's mean scores for made-up responses. None means that it did not apply, or that no answer is known."""

    right: float | None
    wrong: float | None
    empty: float | None

    @property
    def tells_apart(self) -> bool:
        """Whether the right response scored above both the wrong one and the empty one."""
        others = [score for score in (self.wrong, self.empty) if score is not None]
        return self.right is not None and all(self.right > score for score in others)

    @property
    def is_blind(self) -> bool:
        """Whether it failed to tell them apart, for a reason other than that no right answer was known."""
        lacks_answer = self.right is None and self.wrong is not None
        return not (self.tells_apart or lacks_answer)


def try_rewards(
    scorer: Scorer, rows: Iterator[Row], group: int, encode: Callable[[str], list[int]]
) -> dict[str, Trial]:
    """Return a trial for each reward, from groups of `group` responses, as many as a real step scores at once.

    If every reward is blind to the plain answer, the forms that prompts often ask for are tried in turn.
    """
    chosen = _rows_to_try(scorer.rewards, islice(rows, _SEARCHED_ROWS))
    first_trials: dict[str, Trial] = {}
    for form in (None, *_OTHER_FORMS):
        trials = _try_form(scorer, chosen, form, group, encode)
        if not all(trial.is_blind for trial in trials.values()):
            return trials
        if not first_trials:
            first_trials = trials
    return first_trials


def _try_form(
    scorer: Scorer,
    chosen: list[tuple[Row, str | None]],
    form: str | None,
    group: int,
    encode: Callable[[str], list[int]],
) -> dict[str, Trial]:
    """Score responses that are written in `form`, or with None in the form that the row's built-in reward takes."""
    by_reward: dict[str, list[Trial]] = defaultdict(list)  # one for each row
    for row, answer in chosen:
        row_form = form or _builtin_of(scorer.rewards, row).right_response
        responses = _made_up_responses(answer or "?", row_form, row.decimal_mark)
        texts = list(islice(cycle(responses), max(len(responses), group)))
        for name, (right, wrong, empty, *_) in _score(scorer, row, texts, encode).items():
            by_reward[name].append(Trial(right if answer else None, wrong, empty))
    return {name: _mean_trial(trials) for name, trials in by_reward.items()}


def _rows_to_try(rewards: Sequence[Reward], rows: Iterator[Row]) -> list[tuple[Row, str | None]]:
    """Return the first few rows that have an answer, each with it.

    If none has one, return the first row that no built-in reward scores, since those need an answer.
    """
    answered: list[tuple[Row, str | None]] = []
    fallback: list[tuple[Row, str | None]] = []
    for row in rows:
        if row.brings_rewards:
            continue
        uses_builtin = any(reward.builtin_for(row) for reward in rewards)
        answer = _right_answer(rewards, row, uses_builtin)
        if answer is not None:
            answered.append((row, answer))
        if len(answered) == _TRIED_ROWS:
            break
        if not fallback and not uses_builtin:
            fallback.append((row, None))
    return answered or fallback


def _right_answer(rewards: Sequence[Reward], row: Row, uses_builtin: bool) -> str | None:
    """Return the text of a response that ought to score well, or None if the row has no answer."""
    candidates = [row.answer]
    if not uses_builtin:
        candidates += [look_up(row.columns, name) for name in _ANSWER_COLUMNS]
    for candidate in candidates:
        try:
            texts = answer_texts(candidate)
        except BadRow:
            continue
        needs_every_answer = _builtin_of(rewards, row) is BUILTIN_REWARDS["recall"]
        return ", ".join(texts) if needs_every_answer else texts[0]
    return None


def _builtin_of(rewards: Sequence[Reward], row: Row) -> BuiltinReward:
    """Return the first built-in reward that scores the row, or else the one that usually would."""
    for reward in rewards:
        if builtin := reward.builtin_for(row):
            return builtin
    return BUILTIN_REWARDS[row.usual_reward or "contains"]


def _made_up_responses(answer: str, form: str, decimal_mark: str | None) -> list[str]:
    """Return a right, a wrong and an empty response.

    The first two have the same form, so that a reward for the form alone does not pass.
    """
    wrong = _wrong_answer(answer)
    number = marked_answer(answer, decimal_mark)
    if "\\boxed" in answer:
        return [answer, f"\\boxed{{{wrong}}}", ""]
    if number and form not in _OTHER_FORMS:
        return [answer, f"#### {wrong}", ""]
    return [form.format(number or answer), form.format(wrong), ""]


def _wrong_answer(answer: str) -> str:
    """Return another answer of the same kind: a letter, a number or a word."""
    letter = answer.strip("(). ")
    if len(letter) == 1 and letter.isalpha() and letter != "J":
        return "J"
    if final_number(answer):
        return "987654321"
    return "Qzv"


def _score(
    scorer: Scorer, row: Row, texts: list[str], encode: Callable[[str], list[int]]
) -> dict[str, list[float | None]]:
    try:
        return scorer.start_responses(row, [Response.of_text(text, encode(text)) for text in texts])().by_function
    except UserError as error:
        raise UserError(
            f"{str(error).rstrip('.')}. It was being tried on a right, a wrong and an empty response; check_reward "
            "false skips that."
        ) from error


def _mean_trial(trials: Sequence[Trial]) -> Trial:
    return Trial(
        right=combined(fmean, [trial.right for trial in trials]),
        wrong=combined(fmean, [trial.wrong for trial in trials]),
        empty=combined(fmean, [trial.empty for trial in trials]),
    )
