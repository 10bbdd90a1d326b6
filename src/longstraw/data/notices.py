"""Notices: what rows hold that is not acted on. They are counted over a data set, and each kind gives one warning."""

from collections import Counter
from collections.abc import Collection, Iterator

from longstraw.data.conversation.messages import Notices
from longstraw.data.parsing.columns import look_up, plain_name
from longstraw.data.tables.table import Values
from longstraw.errors import brief

_MOST_KINDS = 50  # data with a field of its own in each row must not fill the memory or the screen
_NOT_IN_THE_PROMPT = "the model does not see it"
# The columns that TRL, verl, slime or LLaMA-Factory act on, each with what happens here instead.
_ACTED_ON_ELSEWHERE = {
    "advantages": "advantages are computed from the rewards",
    **dict.fromkeys(("agent_name", "environment"), "each response is one turn, with no agent loop"),
    **dict.fromkeys(("image", "images", "video", "videos", "audio", "audios"), "the model is given text alone"),
    **dict.fromkeys(("chosen", "rejected", "kto_tag"), "only the objective dpo learns from pairs"),
    **dict.fromkeys(("input_ids", "labels", "prompt_ids"), "the row's text is tokenized anew"),
    **dict.fromkeys(("assistant_masks", "loss_mask"), "the template and each message's weight say what is trained"),
    **dict.fromkeys(("weight", "sample_weight", "loss_scale"), "every row has the same weight"),
    **dict.fromkeys(
        ("old_per_token_logps", "ref_per_token_logps", "old_log_probs", "ref_log_prob"), "they are computed anew"
    ),
    **dict.fromkeys(("tools", "chat_template_kwargs", "enable_thinking"), "the chat template is not given it"),
    **dict.fromkeys(("system", "history", "functions", "messages", "conversations"), _NOT_IN_THE_PROMPT),
}
_VERL_AGENT_FIELDS = ("extra_info.tools_kwargs", "extra_info.interaction_kwargs")
# Where no reward function could be what they are for, these are meant for the model too.
_ALSO_WITHOUT_REWARDS = {
    "completion_mask": _ACTED_ON_ELSEWHERE["assistant_masks"],
    **dict.fromkeys(("instruction", "input", "context", "documents"), _NOT_IN_THE_PROMPT),
}


def ignored_columns(record: Values, used: Collection[str], has_rewards: bool) -> Notices:
    """Return a notice for each of a record's columns that another trainer would act on, unless it is `used`."""
    outcomes = _ACTED_ON_ELSEWHERE if has_rewards else _ACTED_ON_ELSEWHERE | _ALSO_WITHOUT_REWARDS
    fate = "goes to the rewards only" if has_rewards else "is ignored"
    notices = set()
    for column, value in record.items():
        name = plain_name(column)
        if name in outcomes and name not in used and value not in (None, "", [], {}, "[]"):
            notices.add(f"the column {brief(column)} {fate}: {outcomes[name]}")
    for name in _VERL_AGENT_FIELDS:
        if look_up(record, name):
            notices.add(f"the column {brief(name)} {fate}: {outcomes['agent_name']}")
    return notices


class NoticeCounts:
    """Counts the rows that have each notice, and remembers the first of them."""

    def __init__(self) -> None:
        self._rows: Counter[str] = Counter()
        self._first_source: dict[str, str] = {}

    def add(self, source: str, notices: Notices) -> None:
        for notice in sorted(notices):
            if notice in self._rows or len(self._rows) < _MOST_KINDS:
                self._rows[notice] += 1
                self._first_source.setdefault(notice, source)

    def warnings(self) -> Iterator[str]:
        for notice, rows in self._rows.items():
            others = f" and {rows - 1:,} more" if rows > 1 else ""
            yield f"{self._first_source[notice]}{others}: {notice}."
