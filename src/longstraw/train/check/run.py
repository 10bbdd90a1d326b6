"""`check_run`: all that `train` checks before it loads weights, as a report."""

import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from itertools import islice
from typing import Any

import numpy as np
import torch

from longstraw.budget.fitting import fit_job, require_room
from longstraw.budget.planning import plan_of_fit
from longstraw.config.settings import LongStrawConfig
from longstraw.data.examples import Examples
from longstraw.data.rows import Rows
from longstraw.data.supervised.arrays import ArraySet
from longstraw.errors import UserError
from longstraw.models.devices import choose_device, choose_dtype, device_name, dtype_name
from longstraw.monitor.terminal import Terminal
from longstraw.objectives.grpo.data import check_answers, read_data, try_on_made_up_responses
from longstraw.plan.report import Plan
from longstraw.records.output_dir import check_output_dir
from longstraw.rewards.conventions import RewardFunction
from longstraw.state.gauges import free_bytes
from longstraw.state.tiers.storage import scratch_folder
from longstraw.train.check.findings import Check
from longstraw.train.setup.inputs import (
    Inputs,
    RewardInputs,
    UserInputs,
    check_inputs,
    check_settings,
    describe_rewards,
)

_SHOWN_TOKENS = 100  # from each end of the prompt
_SHOWN_RUNS = 8  # of trained and untrained tokens


def check_run(
    config: LongStrawConfig | None = None, reward_funcs: Sequence[str | RewardFunction] = (), **settings: Any
) -> Check:
    """A fault in a setting, a row or a reward raises. Prompts that are too long, and a bad fit, are `problems`."""
    config, terminal = (config or LongStrawConfig()).updated(settings), Terminal()
    if config.train_data or not config.eval_data:
        check_settings(config)
        check_output_dir(config)
    machine, plan, problems = _machine(config), None, list[str]()
    tried, reward = {}, f"none, as {config.objective} has a loss"
    if config.is_supervised:
        inputs = check_inputs(config, UserInputs(reward_funcs), terminal)
        described = {name: _describe_arrays(examples) for name, examples in _named(inputs.train, inputs.evals).items()}
        plan, prompt = _plan(inputs, machine["dtype"], problems) if config.is_causal else None, _first_row(inputs)
    else:
        if config.model_name or config.init_from or config.init == "random":
            inputs = RewardInputs.read(config, UserInputs(reward_funcs), terminal)
            data, trials, sets = inputs.data, inputs.trials, _named(inputs.train, inputs.evals)
            described = {name: _describe_examples(examples) for name, examples in sets.items()}
            plan, prompt = _plan(inputs, machine["dtype"], problems), _rendered(inputs)
        else:
            data = read_data(config, reward_funcs, terminal)
            sets = _named(data.train, data.evals)
            described = {name: _describe(one, check_answers(data, one, terminal).count) for name, one in sets.items()}
            trials, prompt = try_on_made_up_responses(data, None, terminal), _unrendered(data.sets[0])
        data.scorer.close()
        tried = {place: {name: asdict(trial) for name, trial in found.items()} for place, found in trials.items()}
        reward = describe_rewards(data)
    first = next(iter(described.values()))
    return Check(
        first["examples"],
        first["layout"],
        reward,
        machine,
        described,
        prompt,
        tried,
        plan,
        terminal.warnings,
        problems,
        config.objective,
    )


def _named(train: Any, evals: Mapping[str, Any]) -> dict[str, Any]:
    return {**({} if train is None else {"train_data": train}), **evals}


def _machine(config: LongStrawConfig) -> dict[str, Any]:
    device, folder = choose_device(config.device), scratch_folder(config.offload_dir).absolute()
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    nearest = next((path for path in (folder, *folder.parents) if path.is_dir()), tempfile.gettempdir())
    return {
        "devices": [device_name(each) for each in (*gpus, torch.device("cpu"))],
        "device": device.type,
        "dtype": dtype_name(choose_dtype(config.dtype, device)),
        "free_bytes": free_bytes(device),
        "folder": str(folder),
        "disk_bytes": shutil.disk_usage(nearest).free,
    }


def _plan(inputs: Inputs, dtype: str, problems: list[str]) -> Plan:
    config = inputs.config.updated({"dtype": dtype})
    source, workload = inputs.model_spec.source, inputs.workload
    longest = min(max(1, workload.longest), source.prompt_limit(config))
    fit = fit_job(config, source, None, longest, True, workload.recurring_tokens)
    for require in (inputs.require_room, lambda: require_room(fit)):
        try:
            require()
        except UserError as error:
            problems.append(str(error))
    return plan_of_fit(fit, source)


def _rendered(inputs: Inputs) -> str:
    """The ids that the model would get, decoded again."""
    examples = inputs.sets[0]
    fitting = np.flatnonzero(examples.lengths <= inputs.model_spec.source.prompt_limit(inputs.config))
    if not len(fitting):
        return _unrendered(examples.rows)
    return _decoded(examples[int(fitting[0])].prompt_ids.tolist(), inputs.tokenizer.decode)


def _first_row(inputs: Inputs) -> str:
    """With what is trained marked, where that is not all."""
    example = inputs.sets[0][0]
    if "ids" not in example:
        return ", ".join(f"{name} {list(own.shape)}" for name, own in example.items() if name != "index")
    trained = example.get("trained", np.zeros(len(example["ids"]), bool))
    starts = np.flatnonzero(np.diff(trained)) + 1
    runs = (_decoded(ids.tolist(), inputs.tokenizer.decode) for ids in np.split(example["ids"], starts))
    return "".join(f"[[{text}]]" if number % 2 else text for number, text in enumerate(islice(runs, _SHOWN_RUNS)))


def _decoded(ids: list[int], decode: Callable[[list[int]], str]) -> str:
    if len(ids) <= 3 * _SHOWN_TOKENS:
        return decode(ids)
    start, end = decode(ids[:_SHOWN_TOKENS]), decode(ids[-_SHOWN_TOKENS:])
    return f"{start} [... {len(ids) - 2 * _SHOWN_TOKENS:,} tokens ...] {end}"


def _unrendered(rows: Rows) -> str:
    text, count = "\n".join(rows[0].texts), 4 * _SHOWN_TOKENS
    return text if len(text) <= 3 * count else f"{text[:count]} [...] {text[-count:]}"


def _describe(rows: Rows, unusable: int) -> dict[str, Any]:
    return {
        "location": rows.location,
        "layout": ", ".join(name for name, _ in rows.layouts.most_common()),
        "examples": len(rows) - unusable,
        "documents": len(np.unique(rows.fingerprints.documents())),
        "duplicates": rows.fingerprints.repeats(),
        "bad_rows": rows.bad.count + unusable,
        "with_responses": rows.rollouts,
    }


def _describe_examples(found: Examples) -> dict[str, Any]:
    documents = len(np.unique(found.documents()))
    described = {**_describe(found.rows, found.bad.count), "examples": len(found), "documents": documents}
    return {**described, "overlong": found.overlong, **_lengths(found)}


def _describe_arrays(found: ArraySet) -> dict[str, Any]:
    described = {"location": found.location, "layout": found.layout, "examples": len(found)}
    repeats = {"documents": len(np.unique(found.documents())), "duplicates": len(found) - len(np.unique(found.digests))}
    return {**described, **repeats, **(_lengths(found) if found.longest > 1 else {})}


def _lengths(found: Examples | ArraySet) -> dict[str, Any]:
    powers, counts = np.unique(np.ceil(np.log2(found.lengths)).astype(int), return_counts=True)
    histogram = {str(2 ** int(power)): int(count) for power, count in zip(powers, counts, strict=True)}
    return {"longest": found.longest, "histogram": histogram}
