"""`longstraw plan` predicts a run's memory and time from its settings and its model's config."""

from collections.abc import Sequence

from longstraw.cli.output import print_result
from longstraw.cli.settings import SettingsParser, settings_from

SUMMARY = "Predict a run's memory and time, without loading weights."

_HELP_TEXTS = {
    "max_context_length": "The tokens in a prompt and its response together, to plan for. Unset: the model's own limit."
}


def run(argv: Sequence[str]) -> None:
    parser = SettingsParser("plan", SUMMARY, help_texts=_HELP_TEXTS)
    parser.add_json_flag()
    arguments = parser.parse(argv)
    config = settings_from(arguments)

    from longstraw.budget.planning import plan_run

    plan = plan_run(config)
    print_result(plan, arguments.json)
