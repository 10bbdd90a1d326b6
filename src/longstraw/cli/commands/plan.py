"""`longstraw plan`."""

import json
from collections.abc import Sequence

from longstraw.cli.settings import SettingsParser, settings_from
from longstraw.errors import printable

SUMMARY = "Predict a run's memory and time, without loading weights."


def run(argv: Sequence[str]) -> None:
    parser = SettingsParser("plan", SUMMARY)
    parser.add_json_flag()
    arguments = parser.parse(argv)
    config = settings_from(arguments)

    from longstraw.budget.planning import plan_run

    plan = plan_run(config)
    print(json.dumps(plan.as_dict()) if arguments.json else printable(str(plan)))
