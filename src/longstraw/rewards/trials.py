"""Trying the rewards on made-up responses, to see whether they run and can tell right from wrong."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle, islice
from statistics import fmean

from longstraw.data.parsing.columns import look_up
from longstraw.data.row import Row
from longstraw.data.tables.table import BadRow
from longstraw.errors import UserError
from longstraw.rewards.builtin import BUILTIN_REWARDS, BuiltinReward, answer_texts
from longstraw.rewards.conventions import Reward
from longstraw.rewards.reading import final_number, marked_number
from longstraw.rewards.scoring import Scorer

_TRIED_ROWS, _SEARCHED_ROWS = 3, 100
_ANSWER_COLUMNS = ("solution", "ground_truth", "completion", "label", "target")  # where a user's own reward may look
_OTHER_FORMS = ("\\boxed{{{}}}", "#### {}", "<think>\nHm.\n</think>\n<answer>{}</answer>")


@dataclass(frozen=True)
class Trial:
    """A reward's mean scores for made-up responses. None where it did not apply, or no right answer is known."""

    right: float | None
    wrong: float | None
    empty: float | None

    @property
    def tells_apart(self) -> bool:
        others = [score for score in (self.wrong, self.empty) if score is not None]
        return self.right is not None and all(self.right > score for score in others)

    @property
    def is_blind(self) -> bool:
        lacks_answer = self.right is None and self.wrong is not None
        return not (self.tells_apart or lacks_answer)


def try_rewards(
    scorer: Scorer, rows: Iterator[Row], group: int, encode: Callable[[str], list[int]]
) -> dict[str, Trial]:
    """In groups as large as a real one. If no reward takes the plain answer, the forms that are often asked for."""
    chosen, plain = _rows_to_try(scorer.rewards, islice(rows, _SEARCHED_ROWS)), None
    for form in (None, *_OTHER_FORMS):
        scores: dict[str, list[list[float | None]]] = {}
        for row, answer in chosen:
            responses = _responses(answer or "?", form or _builtin_of(scorer.rewards, row).right_response)
            texts = list(islice(cycle(responses), max(len(responses), group)))
            for name, (right, wrong, empty, *_) in _scores(scorer, row, texts, encode).items():
                scores.setdefault(name, []).append([right if answer else None, wrong, empty])
        trials = {name: Trial(*map(_mean, zip(*tried, strict=True))) for name, tried in scores.items()}
        if not all(trial.is_blind for trial in trials.values()):
            return trials
        plain = plain or trials
    return plain or {}


def _rows_to_try(rewards: Sequence[Reward], rows: Iterator[Row]) -> list[tuple[Row, str | None]]:
    """The first few with their answers; if none has one, the first row, unless a built-in reward needs one."""
    answered: list[tuple[Row, str | None]] = []
    unanswered: list[tuple[Row, str | None]] = []
    for row in (row for row in rows if not (row.rollouts and row.rollouts.are_scored)):
        needs_answer = any(reward.builtin_for(row) for reward in rewards)
        others = () if needs_answer else (look_up(row.columns, name) for name in _ANSWER_COLUMNS)
        for found in (row.answer, *others):
            with suppress(BadRow):
                texts = answer_texts(found)
                needs_all = _builtin_of(rewards, row) is BUILTIN_REWARDS["recall"]
                answered.append((row, ", ".join(texts) if needs_all else texts[0]))
                break
        if len(answered) == _TRIED_ROWS:
            break
        unanswered = unanswered or [(row, None)] * (not needs_answer)
    return answered or unanswered


def _builtin_of(rewards: Sequence[Reward], row: Row) -> BuiltinReward:
    usual = BUILTIN_REWARDS[row.usual_reward or "contains"]
    return next((builtin for reward in rewards if (builtin := reward.builtin_for(row))), usual)


def _responses(answer: str, form: str) -> list[str]:
    """Right, wrong and empty. The first two have one form, so that a reward for the form alone does not pass."""
    number, letter = marked_number(answer), answer.strip("(). ")
    is_letter = len(letter) == 1 and letter.isalpha() and letter != "J"
    wrong = "J" if is_letter else "987654321" if final_number(answer) else "Qzv"
    if "\\boxed" in answer:
        return [answer, f"\\boxed{{{wrong}}}", ""]
    if number and form not in _OTHER_FORMS:
        return [answer, f"#### {wrong}", ""]
    return [form.format(number or answer), form.format(wrong), ""]


def _scores(
    scorer: Scorer, row: Row, texts: list[str], encode: Callable[[str], list[int]]
) -> dict[str, list[float | None]]:
    try:
        return scorer.score_texts(row, [encode(text) for text in texts], texts, texts, texts).by_function
    except UserError as error:
        raise UserError(
            f"{str(error).rstrip('.')}. It was being tried on a right, a wrong and an empty response; check_reward "
            "false skips that."
        ) from error


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
