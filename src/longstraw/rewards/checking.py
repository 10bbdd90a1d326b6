"""Finding out before a run whether the rewards can score its rows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from importlib.util import find_spec

from longstraw.data.parsing.columns import plain_name
from longstraw.data.row import Row
from longstraw.data.rows import Rows
from longstraw.data.tables.table import BadRow
from longstraw.errors import UserError, brief
from longstraw.rewards.builtin import BUILTIN_REWARDS, answer_texts
from longstraw.rewards.conventions import TRL_ARGUMENTS, USUAL, Reward, TrlFunction, VerlFunction


def usual_rewards(sets: Sequence[Rows]) -> list[str]:
    """The setting that scores each row as its layout usually is; nothing if every row brings its rewards."""
    names = {name for rows in sets for name in rows.usual_rewards}
    return [USUAL] if len(names) > 1 or None in names else [name for name in names if name]


def require_columns(rewards: Sequence[Reward], rows: Rows) -> None:
    if not rows.usual_rewards:
        return
    for reward in rewards:
        if reward.setting == USUAL and set(rows.usual_rewards) == {None}:
            lack = "no usual reward" if "answer" in rows.columns else "no 'answer' column to compare with"
            raise UserError(
                f"No reward is set, and {rows.location} ({', '.join(rows.layouts)} layout) has {lack}. "
                "Give --reward, as a built-in name or file.py:function, or name the answers with answer_column."
            )
        names = rows.usual_rewards if reward.setting == USUAL else [reward.setting]
        if "math_verify" in names and find_spec("math_verify") is None:
            raise UserError("The reward math_verify needs math-verify. Install it with `pip install math-verify`.")
        for name in set(rows.columns) & set(TRL_ARGUMENTS) if isinstance(reward, TrlFunction) else ():
            raise UserError(f"{rows.location} has a column '{name}', a name that rewards already use. Rename it.")
        for name in (name for name in reward.needed_columns() if plain_name(name) not in map(plain_name, rows.columns)):
            remedy = " Name yours with answer_column." * (name == "answer")
            raise UserError(
                f"The reward {reward.name} needs '{name}', which is not a column of {rows.location}. A reward "
                f"is given {', '.join([*TRL_ARGUMENTS[:3], *rows.columns])} by name, each as a list.{remedy}"
            )


def missing_truth(rewards: Sequence[Reward], rows: Rows) -> Iterator[str]:
    """A warning, as verl's functions take `ground_truth` whether or not they use it."""
    if rows.usual_rewards and {"answer", "ground_truth", "reward_model"}.isdisjoint(map(plain_name, rows.columns)):
        for reward in (reward for reward in rewards if isinstance(reward, VerlFunction)):
            yield f"On {rows.location}, {reward.name} gets None as its ground_truth. Name one with answer_column."


class AnswerCheck:
    """Looks at each row's answer as the built-in rewards will."""

    def __init__(self, rewards: Sequence[Reward]) -> None:
        self._rewards = rewards
        self._hopeless: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def __call__(self, row: Row) -> None:
        for reward in () if row.rollouts and row.rollouts.are_scored else self._rewards:
            builtin = reward.builtin_for(row)
            if builtin is None and reward.setting == USUAL:
                lack = "answer" if row.answer is None else "usual one"
                raise BadRow(f"no reward is set, and this row has no {lack}")
            try:
                # Reading mathematics takes too long to do for every row.
                is_slow = builtin is BUILTIN_REWARDS["math_verify"]
                if builtin and not (answer_texts(row.answer) if is_slow else builtin.targets(row.answer)):
                    self._hopeless[reward.name] += 1
                    example = (
                        f"it needs an answer that is {builtin.needs}. The first is {row.source}: {brief(row.answer)}"
                    )
                    self._first.setdefault(reward.name, example)
            except BadRow as error:
                raise BadRow(f"for the reward {reward.name}, {error}") from None

    def warnings(self, rows: int) -> Iterator[str]:
        for name, count in self._hopeless.items():
            yield f"{name} can never score {count:,} of {rows:,} rows: {self._first[name]}."
