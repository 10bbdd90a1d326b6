"""`check_run`: all that `train` checks before it loads weights, as a report."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

from longstraw.config.settings import LongStrawConfig
from longstraw.config.units import size, table
from longstraw.data.examples import Examples
from longstraw.data.rows import Rows
from longstraw.errors import UserError
from longstraw.models.devices import choose_device, choose_dtype, device_name, dtype_name
from longstraw.plan.report import Plan
from longstraw.records.place import check_output_dir
from longstraw.rewards.conventions import RewardFunction
from longstraw.runtime.data import check_answers, read_data, try_on_made_up_responses
from longstraw.runtime.fitting import fit_job, require_room
from longstraw.runtime.planning import plan_of_fit
from longstraw.runtime.terminal import Terminal, number
from longstraw.state.gauges import free_bytes
from longstraw.state.tiers import scratch_folder
from longstraw.train.description import describe_rewards
from longstraw.train.inputs import Inputs, check_inputs, check_settings

_SHOWN_TOKENS = 100  # from each end of the prompt
_BAR_WIDTH = 30


@dataclass(frozen=True)
class Check:
    """`docs/check.md` describes the fields."""

    examples: int
    layout: str
    reward: str
    machine: dict[str, Any]
    data: dict[str, dict[str, Any]]
    prompt: str
    trials: dict[str, dict[str, dict[str, float | None]]]
    plan: Plan | None
    warnings: list[str]
    problems: list[str]

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        machine = self.machine
        parts = [
            [
                f"Machine: {', '.join(machine['devices'])}; computes in {machine['dtype']} on {machine['device']}",
                f"Free: {size(machine['free_bytes'])} of memory, {size(machine['disk_bytes'])} in {machine['folder']}",
            ],
            *(list(_data_lines(name, found)) for name, found in self.data.items()),
            ["The first prompt:", *(f"  | {line}" for line in self.prompt.splitlines())],
            [f"Reward: {self.reward}", *self._trial_lines()],
            [str(self.plan) if self.plan else "Give model_name to have the prompts measured and the run planned."],
            [f"Problem: {problem}" for problem in self.problems]
            or [f"No problems, and {len(self.warnings)} warnings."],
        ]
        return "\n\n".join("\n".join(lines) for lines in parts)

    def _trial_lines(self) -> list[str]:
        rows = [
            [f"  {reward} on {location}", *(number(score, ".2f") for score in scores.values())]
            for location, found in self.trials.items()
            for reward, scores in found.items()
        ]
        return (
            table([["  Its score for a response that is", "right", "wrong", "empty"], *rows])
            if rows
            else ["  It was not tried."]
        )


def check_run(
    config: LongStrawConfig | None = None, reward_funcs: Sequence[str | RewardFunction] = (), **settings: Any
) -> Check:
    """A fault in a setting, a row or a reward raises. Prompts that are too long, and a bad fit, are `problems`."""
    config, terminal = (config or LongStrawConfig()).updated(settings), Terminal()
    if config.train_data or not config.eval_data:
        check_settings(config)
        check_output_dir(config)
    machine, plan, problems = _machine(config), None, list[str]()
    if config.model_name or config.init_from:
        inputs = check_inputs(config, reward_funcs, None, None, terminal)
        data, trials, measured = inputs.data, inputs.trials, inputs.tokenized
        sets = {**({} if measured.train is None else {"train_data": measured.train}), **measured.evals}
        described = {name: _describe_examples(examples) for name, examples in sets.items()}
        plan, prompt = _plan(inputs, machine["dtype"], problems), _rendered(inputs)
    else:
        data = read_data(config, reward_funcs, terminal)
        named = {**({"train_data": data.train} if data.train else {}), **data.evals}
        described = {name: _describe(rows, check_answers(data, rows, terminal).count) for name, rows in named.items()}
        trials = try_on_made_up_responses(data, None, terminal)
        prompt = _unrendered(data.sets[0])
    data.scorer.close()
    first = next(iter(described.values()))
    tried = {location: {name: asdict(trial) for name, trial in found.items()} for location, found in trials.items()}
    return Check(
        first["examples"],
        first["layout"],
        describe_rewards(data),
        machine,
        described,
        prompt,
        tried,
        plan,
        terminal.warnings,
        problems,
    )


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
    longest = min(max(1, inputs.tokenized.longest_prompt), inputs.source.prompt_limit(config))
    fit = fit_job(config, inputs.source, None, longest, True, inputs.recurring_tokens)
    for require in (inputs.require_room, lambda: require_room(fit)):
        try:
            require()
        except UserError as error:
            problems.append(str(error))
    return plan_of_fit(fit, inputs.source)


def _rendered(inputs: Inputs) -> str:
    """The ids that the model would get, decoded again."""
    examples = inputs.tokenized.sets[0]
    fitting = np.flatnonzero(examples.lengths <= inputs.source.prompt_limit(inputs.config))
    if not len(fitting):
        return _unrendered(examples.rows)
    ids, decode = examples[int(fitting[0])].prompt_ids.tolist(), inputs.tokenizer.decode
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
    powers, counts = np.unique(np.ceil(np.log2(found.lengths)).astype(int), return_counts=True)
    histogram = {str(2 ** int(power)): int(count) for power, count in zip(powers, counts, strict=True)}
    return {**described, "overlong": found.overlong, "longest": found.longest, "histogram": histogram}


def _data_lines(name: str, found: dict[str, Any]) -> Iterator[str]:
    yield f"{name}: {found['location']}"
    counts = {
        "duplicates": "repeat a prompt",
        "overlong": "are too long",
        "bad_rows": "bad rows are skipped",
        "with_responses": "bring responses",
    }
    always = {"duplicates", "overlong"} & found.keys()
    said = "".join(f"; {found[key]:,} {words}" for key, words in counts.items() if found.get(key) or key in always)
    yield f"  {found['examples']:,} examples in the {found['layout']} layout, on {found['documents']:,} documents{said}"
    if histogram := found.get("histogram"):
        lines = table([[f"  up to {int(most):,} tokens", f"{count:,}"] for most, count in histogram.items()])
        for line, count in zip(lines, histogram.values(), strict=True):
            yield f"{line}  {'#' * -(-_BAR_WIDTH * count // max(histogram.values()))}"
