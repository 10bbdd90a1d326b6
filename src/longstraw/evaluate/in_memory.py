"""Scoring a model that is in memory, on one device and with nothing written."""

from contextlib import closing
from typing import Any

from longstraw.config.settings import LongStrawConfig
from longstraw.data.tables.find import FROM_PYTHON
from longstraw.evaluate.frozen import load_frozen
from longstraw.monitor.terminal import Terminal
from longstraw.objectives.inputs import UserInputs
from longstraw.objectives.model_specs.base import find_model_spec

_ALONE = {"num_gpus": 1, "data_parallel_size": 1, "shard_weights": False, "expert_parallel": False}


def score_in_memory(config: LongStrawConfig, given: UserInputs) -> dict[str, Any]:
    """Return the summary of the model of `given` on its rows for "eval_data"."""
    terminal = Terminal()
    model_spec = find_model_spec(config, given.model)
    config = model_spec.source.settled(config).updated(_ALONE | {"eval_data": FROM_PYTHON, "eval_fraction": None})
    with closing(config.objective_spec.inputs_class.eval_data(config, given, config.seed, (), terminal)) as data:
        sets = data.examples(config, model_spec.source, given.tokenizer)
        workload = data.workload(config, sets)
        context, guard = load_frozen(config, model_spec, given.tokenizer, workload, terminal, given.model)
        evaluator = config.objective_spec.evaluator_class(context, guard, scorer=data.scorer)
        (examples,) = sets.values()
        return evaluator.summarize(evaluator.score(examples, record=lambda generations: None))
