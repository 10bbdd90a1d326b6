"""Reading and checking GRPO's data and rewards. None of it needs the model's weights."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from longstraw.agents.scoring import EpisodeScorer, harness_of
from longstraw.config.settings import LongStrawConfig
from longstraw.data.conversation.live import LiveChat
from longstraw.data.examples import Examples
from longstraw.data.feeds.mixture import check_weights
from longstraw.data.feeds.stream import Stream
from longstraw.data.fingerprints import held_out
from longstraw.data.omissions import omissions
from longstraw.data.parsing.columns import mappings
from longstraw.data.rows import BadRows, Rows
from longstraw.data.tables.find import SeveralSets, is_stream
from longstraw.data.tables.table import BadRow
from longstraw.data.tokens import tokenize
from longstraw.errors import UserError
from longstraw.monitor.interface import Monitor
from longstraw.objectives.grpo.reward_model import RewardModel
from longstraw.objectives.inputs import UserInputs
from longstraw.objectives.sets import (
    HELD_OUT,
    by_short_name,
    limit_eval_rows,
    percent_progress,
    require_vocabulary,
    with_chosen_device,
)
from longstraw.rewards.checking import AnswerCheck, missing_truth, require_columns, usual_rewards
from longstraw.rewards.conventions import BEST_OF, TOTAL, Builtin, Format, Reward, UserFunction
from longstraw.rewards.judge import Judge
from longstraw.rewards.loading import is_model, load_rewards
from longstraw.rewards.scoring import Scorer
from longstraw.rewards.trials import Trial, try_rewards
from longstraw.rewards.user_code import UserModules
from longstraw.rollouts.filtering import unknown_filter


@dataclass(frozen=True)
class RewardData:
    """The rows and the reward functions, before any tokenizer is known."""

    config: LongStrawConfig  # the settings, with the data's locations and the rewards resolved
    scorer: Scorer
    reward_was_unset: bool
    train: Rows | None
    evals: dict[str, Rows]  # keyed by each set's short name
    stream: Stream | None = None  # with one, `train` has only its first rows

    @property
    def sets(self) -> list[Rows]:
        if not self.train:
            return list(self.evals.values())
        return [self.train, *self.evals.values()]


@dataclass(frozen=True)
class TokenizedData:
    train: Examples | None
    evals: dict[str, Examples]


def read_data(
    config: LongStrawConfig, given: UserInputs, monitor: Monitor, inherited: Collection[str] = ()
) -> RewardData:
    """Load the rewards and any harness, and read the rows. `inherited` settings may go unused."""
    if given.reward_funcs and config.reward:
        raise UserError("Both reward_funcs and the setting reward are given. Put names and functions in reward_funcs.")
    modules = UserModules()  # the faults of users' files show at once
    rewards = load_rewards(_with_models(config, given), config, modules)
    scorer = EpisodeScorer(config, given.harness, modules) if config.runs_episodes else Scorer([], config)
    try:
        return _with_rows(config, scorer, rewards, given.rows, monitor, inherited)
    except BaseException:
        scorer.close()
        raise


def read_unscored_data(
    config: LongStrawConfig, given: UserInputs, monitor: Monitor, inherited: Collection[str] = ()
) -> RewardData:
    """Read the rows of an objective that samples responses and gives them no reward."""
    given.require_no_rewards(config)
    train, evals, stream = _read_sets(config, given.rows, monitor, inherited)
    locations = {"train_data": train and train.locations, "eval_data": [rows.location for rows in evals] or None}
    data = RewardData(config.updated(locations), Scorer([], config), False, train, by_short_name(evals), stream)
    for warning in _warnings(data):
        monitor.warn(warning)
    return data


def _with_models(config: LongStrawConfig, given: UserInputs) -> list[Any]:
    """Return the rewards as they were given, with those that are models loaded."""
    entries = list(given.reward_funcs or config.reward or [])
    tokenizers = given.reward_tokenizers or [None] * len(entries)
    if len(tokenizers) != len(entries):
        raise UserError(f"There are {len(entries)} rewards but {len(tokenizers)} reward_processing_classes.")
    pairs = zip(entries, tokenizers, strict=True)
    return [RewardModel.open(entry, tokenizer, config) if is_model(entry) else entry for entry, tokenizer in pairs]


def _read_sets(
    config: LongStrawConfig, given: Mapping[str, Any], monitor: Monitor, inherited: Collection[str]
) -> tuple[Rows | None, list[Rows], Stream | None]:
    train = stream = None
    if config.train_data:
        check_weights(config)
        source = given.get("train_data", config.train_data)
        if is_stream(source):
            stream = _open_stream(source, config)
            source = stream.first_window
        elif "train_data" not in given and isinstance(source, list):
            source = SeveralSets(source)
        train = _rows(source, "train_data", config, monitor)
    evals = [_rows(given.get("eval_data", data), "eval_data", config, monitor) for data in config.eval_data or ()]
    _require_mapped_columns(config, [train, *evals] if train else evals, inherited)
    return train, evals, stream


def _with_rows(
    config: LongStrawConfig,
    scorer: Scorer,
    rewards: list[Reward],
    given: Mapping[str, Any],
    monitor: Monitor,
    inherited: Collection[str],
) -> RewardData:
    harness = harness_of(scorer)
    train, evals, stream = _read_sets(config, given, monitor, inherited)
    sets = [train, *evals] if train else evals

    was_unset = not rewards
    gives_rewards = bool(harness and harness.reward_names)
    if was_unset and not gives_rewards:
        rewards = load_rewards(usual_rewards(sets))
    if not (rewards or gives_rewards) and (evals or config.eval_fraction):
        raise UserError("The rows bring their own rewards, so nothing can score new responses. Give --reward.")
    for rows in sets:
        require_columns(rewards, rows, harness.reward_arguments if harness else ())
        if harness:
            harness.require_rows(rows)
    scorer.set_rewards(rewards)
    _require_filtered_name(config, rewards, harness.reward_names if harness else ())
    resolved = {
        **(scorer.harness_settings if isinstance(scorer, EpisodeScorer) else {}),
        "train_data": train and train.locations,
        "eval_data": [rows.location for rows in evals] or None,
        "reward": [reward.setting for reward in rewards] or None,
        "reward_weights": scorer.weights or None,
    }
    data = RewardData(config.updated(resolved), scorer, was_unset, train, by_short_name(evals), stream)
    for warning in _warnings(data):
        monitor.warn(warning)
    return data


def tokenize_data(
    data: RewardData, tokenizer: Any, config: LongStrawConfig, vocabulary: int, monitor: Monitor
) -> TokenizedData:
    """Measure and check every row. `config` has its context length resolved.

    Call `require_room` on each set before it is used.
    """
    if harness := harness_of(data.scorer):
        harness.require_template(LiveChat(tokenizer, config))
    measure = partial(measure_rows, data.scorer, tokenizer, config, vocabulary, monitor)
    train = measure(data.train) if data.train else None
    evals = {name: measure(rows) for name, rows in data.evals.items()}
    if train is not None and config.eval_fraction:
        train, evals[HELD_OUT] = _split(train, config.eval_fraction, config.seed)
    return TokenizedData(
        train, {name: limit_eval_rows(examples, config, config.seed) for name, examples in evals.items()}
    )


def measure_rows(
    scorer: Scorer, tokenizer: Any, config: LongStrawConfig, vocabulary: int, monitor: Monitor, rows: Rows
) -> Examples:
    """Tokenize and check the rows of one data set."""
    harness = harness_of(scorer)
    answers = AnswerCheck(scorer.rewards)
    with monitor.phase("tokenize", len(rows), "rows") as progress:
        examples = Examples(
            rows, tokenizer, config, progress, answers, vocabulary, harness.prepare if harness else None
        )
    require_vocabulary(rows.location, examples.largest_id, vocabulary)
    for warning in (
        *answers.warnings(len(rows)),
        *examples.bad.warnings(rows.location),
        *examples.notices.warnings(),
    ):
        monitor.warn(warning)
    if examples.overlong and config.overlong != "error":
        action = "skipped" if config.overlong == "skip" else "cut in the middle"
        monitor.warn(
            f"{examples.overlong:,} of {len(rows):,} prompts in {rows.location} are too long and are {action}."
        )
    return examples


def check_answers(data: RewardData, rows: Rows, monitor: Monitor) -> BadRows:
    """Make those of `tokenize_data`'s checks that need no tokenizer."""
    answers = AnswerCheck(data.scorer.rewards)
    bad = BadRows(rows.bad.skips)
    if any(isinstance(reward, Builtin | Judge) for reward in data.scorer.rewards):
        with monitor.phase("answers", len(rows), "rows") as progress:
            for row in rows:
                try:
                    answers(row)
                except BadRow as error:
                    bad.add(row.source, error)
                progress(1)
    for warning in (*answers.warnings(len(rows)), *bad.warnings(rows.location)):
        monitor.warn(warning)
    return bad


def try_on_made_up_responses(data: RewardData, tokenizer: Any, monitor: Monitor) -> dict[str, dict[str, Trial]]:
    """Score a right, a wrong and an empty response. Returns the trials by data set, and then by reward.

    `tokenizer` may be None.
    """

    def encode(text: str) -> list[int]:
        if tokenizer is None:
            return list(text.encode())
        return [*tokenize(tokenizer, text, False).tolist(), tokenizer.eos_token_id or 0]

    # A user's function may read what only a real episode has, such as a tool's result.
    needs_episodes = data.config.runs_episodes and not all(isinstance(each, Builtin) for each in data.scorer.rewards)
    if not (data.config.check_reward and data.scorer.rewards) or needs_episodes:
        return {}
    trials = {
        rows.location: try_rewards(data.scorer, iter(rows), data.config.num_generations, encode) for rows in data.sets
    }
    of_answers = {reward.name for reward in data.scorer.rewards if not isinstance(reward, Format)}
    for location, found in trials.items():
        if found and of_answers and all(found[name].is_blind for name in of_answers):
            monitor.warn(
                f"On {location}, {' and '.join(sorted(of_answers))} cannot tell a right answer from a wrong or an "
                "empty one. That is fine only if it asks for an unusual form of answer, or scores something else."
            )
    return trials


def _rows(data: Any, setting: str, config: LongStrawConfig, monitor: Monitor) -> Rows:
    with percent_progress(monitor) as progress:
        return Rows(data, setting, with_chosen_device(config), progress)


def _open_stream(source: Any, config: LongStrawConfig) -> Stream:
    if not config.num_steps or config.num_train_epochs:
        raise UserError("train_data is a stream, whose length is unknown. Set num_steps, and not num_train_epochs.")
    if config.eval_fraction or config.questions_per_document > 1:
        name = "eval_fraction" if config.eval_fraction else "questions_per_document"
        raise UserError(f"train_data is a stream, whose rows are taken in their own order. Leave {name} unset.")
    return Stream(source)


def _require_filtered_name(config: LongStrawConfig, rewards: Sequence[Reward], others: Sequence[str]) -> None:
    """Refuse a `filter_groups` that names nothing, unless a user's function may yet log it."""
    names = [*(reward.name for reward in rewards), *others]
    if config.best_of_rewards:
        names.append(BEST_OF)
    may_be_logged = any(isinstance(reward, UserFunction) for reward in rewards)
    if config.filter_groups not in (None, TOTAL, *names) and not may_be_logged:
        raise unknown_filter(str(config.filter_groups), names)


def _require_mapped_columns(config: LongStrawConfig, sets: Sequence[Rows], inherited: Collection[str]) -> None:
    for column, users_name in mappings(config).items():
        is_used = any(column in rows.used_mappings for rows in sets)
        if not is_used and f"{column}_column" not in inherited:
            raise UserError(
                f"{column}_column is '{users_name}', which no row has. The columns are {', '.join(sets[0].columns)}."
            )


def _warnings(data: RewardData) -> Iterator[str]:
    for reward in data.scorer.rewards:
        yield from reward.warnings()
    if data.config.judge_base_url and not any(isinstance(reward, Judge) for reward in data.scorer.rewards):
        yield "judge_base_url is not used, as judge is not among the rewards."
    if data.stream and data.stream.warning:
        yield data.stream.warning
    for rows in data.sets:
        yield from rows.bad.warnings(rows.location)
        yield from rows.notices.warnings()
        if not data.config.runs_episodes:  # or else a column may reach the model through a tool
            yield from omissions(rows, data.config.prompt_template)
        yield from missing_truth(data.scorer.rewards, rows)
    if not data.train:
        return
    for rows in data.evals.values():
        if count := rows.fingerprints.shared_with(data.train.fingerprints):
            yield (
                f"{count:,} of {len(rows):,} rows of {rows.location} have a prompt or a document that is in "
                "train_data, so the score on them is not held out."
            )
    all_bring_rewards = data.train.num_supplied and not data.train.usual_rewards
    if all_bring_rewards and not data.reward_was_unset and not data.evals:
        yield f"Every row of {data.train.location} brings its own rewards, so the reward that is set is not used."


def _split(examples: Examples, share: float, seed: int) -> tuple[Examples, Examples]:
    """Hold out whole documents. The rows and the seed alone decide, so another tokenizer holds out the same ones."""
    is_held_out = held_out(examples.rows.fingerprints.documents(), share, seed)[examples.indices]
    if len(examples) and len(set(is_held_out)) < 2:
        raise UserError(
            f"eval_fraction cannot divide {examples.rows.location}: its usable rows seem to share one document. "
            "Give eval_data instead, or put each row's document in a 'context' column."
        )
    return examples.only(~is_held_out), examples.only(is_held_out)
