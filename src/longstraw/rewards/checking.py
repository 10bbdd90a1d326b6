"""Checking, before a run, that the rewards can score its rows."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from importlib.util import find_spec

from longstraw.data.parsing.columns import look_up, plain_name
from longstraw.data.row import Row
from longstraw.data.rows import Rows
from longstraw.data.tables.delimited import shown_decimal_marks
from longstraw.data.tables.table import BadRow
from longstraw.errors import UserError, brief
from longstraw.rewards.ambiguities import EITHER_MARK, Ambiguity, ambiguities
from longstraw.rewards.builtin import BUILTIN_REWARDS, BuiltinReward, answer_texts, as_list
from longstraw.rewards.conventions import TRL_ARGUMENTS, USUAL, Reward, TrlFunction, VerlFunction
from longstraw.rewards.readings import as_written, marked_answer, number_readings


def usual_rewards(sets: Sequence[Rows]) -> list[str]:
    """Return the default of the `reward` setting for these data sets. It is empty if every row brings its rewards."""
    names: set[str | None] = set()
    for rows in sets:
        names.update(rows.usual_rewards)
    if len(names) > 1 or None in names:
        return [USUAL]
    return [name for name in names if name]


def require_columns(rewards: Sequence[Reward], rows: Rows, others: Collection[str] | None = ()) -> None:
    """Raise unless every reward has the columns and the packages that it needs for these rows.

    A function in TRL's convention gets the arguments `others` too, or with None any that it may need.
    """
    if not rows.usual_rewards:  # every row brings its rewards
        return
    for reward in rewards:
        _require_builtin(reward, rows)
        if isinstance(reward, TrlFunction):
            _refuse_reserved_columns(rows)
            if others is not None:
                _require_needed_columns(reward, rows, others)
        else:
            _require_needed_columns(reward, rows, ())


def _require_builtin(reward: Reward, rows: Rows) -> None:
    if reward.setting == USUAL and None in rows.usual_rewards:
        _require_usual_reward(rows)
    names = rows.usual_rewards if reward.setting == USUAL else [reward.setting]
    if "math_verify" in names and find_spec("math_verify") is None:
        raise UserError("The reward math_verify needs math-verify. Install it with `pip install math-verify`.")


def _require_usual_reward(rows: Rows) -> None:
    """Raise if sound rows have no usual reward. `bad_rows` may skip them, if others are left, but is not the remedy."""
    count = rows.usual_rewards[None]
    is_every_row = count == rows.usual_rewards.total()
    if is_every_row and "answer" not in rows.columns and "verl" not in rows.layouts:
        raise UserError(
            f"No reward is set, and {rows.location} ({', '.join(rows.layouts)} layout) has no 'answer' column to "
            "compare with. Give --reward, as a built-in name or file.py:function, or name the answers with "
            "answer_column."
        )
    if rows.bad.skips and not is_every_row:
        return
    for row in rows:
        if is_every_row or _lacks_only_a_reward(row):
            raise UserError(
                f"No reward is set, and {count:,} of {len(rows):,} rows have no usual one. The first is {row.source}: "
                f"{_why_no_reward(row)}."
            )


def _lacks_only_a_reward(row: Row) -> bool:
    """Return whether a row has no usual reward, for a cause other than an answer that was left out."""
    return not row.brings_rewards and row.usual_reward is None and (row.layout == "verl" or row.answer is not None)


def _why_no_reward(row: Row) -> str:
    subject = f"the {row.layout} layout"
    if row.layout == "verl":
        subject = f"the data_source {brief(look_up(row.columns, 'data_source'))}"
    return f"no built-in reward is known for {subject}. Set reward to a built-in name or to file.py:function"


def _refuse_reserved_columns(rows: Rows) -> None:
    for name in rows.columns:
        if name in TRL_ARGUMENTS:
            raise UserError(f"{rows.location} has a column '{name}', a name that rewards already use. Rename it.")


def _require_needed_columns(reward: Reward, rows: Rows, others: Collection[str]) -> None:
    present = set(map(plain_name, [*rows.columns, *others]))
    for name in reward.needed_columns():
        if plain_name(name) not in present:
            remedy = " Name yours with answer_column." if name == "answer" else ""
            raise UserError(
                f"The reward {reward.name} needs '{name}', which is not a column of {rows.location}. It "
                f"is given {', '.join([*reward.arguments, *rows.columns])} by name.{remedy}"
            )


def missing_truth(rewards: Sequence[Reward], rows: Rows) -> Iterator[str]:
    """Yield a warning for each verl function that will get no `ground_truth`.

    This is no error, since such a function takes `ground_truth` whether or not it uses it.
    """
    has_truth = any(plain_name(name) in ("answer", "ground_truth", "reward_model") for name in rows.columns)
    if has_truth or not rows.usual_rewards:
        return
    for reward in rewards:
        if isinstance(reward, VerlFunction):
            yield f"On {rows.location}, {reward.name} gets None as its ground_truth. Name one with answer_column."


class AnswerCheck:
    """Parses each row's answer as the built-in rewards will, and counts those that cannot score or are ambiguous."""

    def __init__(self, rewards: Sequence[Reward]) -> None:
        self._rewards = rewards
        self._unscorable: Counter[str] = Counter()  # keyed by reward
        self._first_cause: dict[str, str] = {}
        self._ambiguous: Counter[str] = Counter()  # keyed by the kind of ambiguity
        self._first_ambiguous: dict[str, str] = {}
        self._may_have_decimal_commas = False  # or else 1,250 and 1.250 leave no doubt

    def __call__(self, row: Row) -> None:
        """Check one row. Raise `BadRow` if a reward is sure to fail on it."""
        if row.brings_rewards:
            return
        for reward in self._rewards:
            reward.check_row(row)
            builtin = reward.builtin_for(row)
            if builtin is not None:
                self._check_answer(reward.name, builtin, row)
            elif reward.setting == USUAL and _lacks_only_a_reward(row):
                raise BadRow(_why_no_reward(row))
            elif reward.setting == USUAL:
                raise BadRow("no reward is set, and this row has no answer")
        for kind, ambiguity in self._ambiguities(row).items():
            self._ambiguous[kind] += 1
            self._first_ambiguous.setdefault(kind, f"{row.source}: {ambiguity.reading}. {ambiguity.remedy}")

    def warnings(self, rows: int) -> Iterator[str]:
        """Yield a warning for each reward that can never score some of the `rows` rows, and for each ambiguity."""
        for name, count in self._unscorable.items():
            yield f"{name} can never score {count:,} of {rows:,} rows: {self._first_cause[name]}."
        for kind, count in self._ambiguous.items():
            if kind == EITHER_MARK and not self._may_have_decimal_commas:
                continue
            yield (
                f"The answer is ambiguous in {count:,} of {rows:,} rows: {kind}. "
                f"The first is {self._first_ambiguous[kind]}."
            )

    def _ambiguities(self, row: Row) -> dict[str, Ambiguity]:
        """Return one ambiguity of each kind that the row's answers have, if any reward reads them as numbers."""
        readers = {builtin.readings for reward in self._rewards if (builtin := reward.builtin_for(row))} - {as_written}
        has_verl_function = any(isinstance(reward, VerlFunction) for reward in self._rewards)
        if not readers and not (has_verl_function and marked_answer(row.answer, row.decimal_mark)):
            return {}
        found: dict[str, Ambiguity] = {}
        for answer in as_list(row.answer):
            if not isinstance(answer, str):
                continue
            if row.decimal_mark or "," in shown_decimal_marks(answer):
                self._may_have_decimal_commas = True
            for ambiguity in ambiguities(answer, row.decimal_mark or ".", wants_one_number=number_readings in readers):
                found.setdefault(ambiguity.kind, ambiguity)
        return found

    def _check_answer(self, name: str, builtin: BuiltinReward, row: Row) -> None:
        is_slow = builtin is BUILTIN_REWARDS["math_verify"]  # parsing mathematics takes too long to do for every row
        try:
            targets = answer_texts(row.answer) if is_slow else builtin.targets(row.answer, row.decimal_mark)
        except BadRow as error:
            raise BadRow(f"for the reward {name}, {error}") from None
        if not targets:
            self._unscorable[name] += 1
            cause = f"it needs an answer that is {builtin.needs}. The first is {row.source}: {brief(row.answer)}"
            self._first_cause.setdefault(name, cause)
