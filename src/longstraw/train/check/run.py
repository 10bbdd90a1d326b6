"""`check_run`: all that `train` checks before it loads weights, as a report."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from longstraw.agents.loading import split_harness, with_implied_rows
from longstraw.budget.fitting import require_room
from longstraw.budget.planning import plan_of_fit
from longstraw.config.settings import LongStrawConfig, config_or_default
from longstraw.errors import UserError
from longstraw.models.devices import choose_device, choose_dtype, device_name, dtype_name
from longstraw.monitor.terminal import Terminal
from longstraw.objectives.inputs import Inputs, UserInputs, split_datasets
from longstraw.objectives.model_specs.causal import CausalLMSpec
from longstraw.plan.report import Plan
from longstraw.records.output_dir import check_output_dir
from longstraw.rewards.conventions import RewardFunction
from longstraw.state.gauges import free_bytes
from longstraw.state.tiers.storage import scratch_folder
from longstraw.train.check.findings import Check
from longstraw.train.setup.checks import check_settings


def check_run(
    config: LongStrawConfig | None = None, reward_funcs: Sequence[str | RewardFunction] = (), **settings: Any
) -> Check:
    """Check a run without loading weights.

    A fault in a setting, a row or a reward raises. Prompts that are too long, a run that does not fit and a server
    that will not do are listed in the result's `problems`.
    """
    settings, harness = split_harness(settings)
    settings, datasets = split_datasets(settings)
    config = config_or_default(config).updated(settings)
    config, datasets = with_implied_rows(config, datasets)
    terminal = Terminal()
    if config.train_data or not config.eval_data:
        check_settings(config)
        check_output_dir(config)
    machine = _describe_machine(config)
    inspection = config.objective_spec.inputs_class.inspect(
        config, UserInputs(reward_funcs, rows=datasets, harness=harness), terminal
    )
    plan = None
    problems: list[str] = []
    if inspection.inputs and config.objective_spec.model.uses_engine:
        plan, problems = _plan(inspection.inputs, machine["dtype"])
    servers: list[str] = []
    if inspection.inputs:
        try:
            servers = inspection.inputs.try_servers(None, terminal, is_check=True)
        except UserError as error:
            problems.append(str(error))
    elif config.vllm_server_base_url:
        terminal.warn("Give model_name to have the servers tried.")
    first_set = next(iter(inspection.sets.values()))
    return Check(
        examples=first_set["examples"],
        layout=first_set["layout"],
        reward=inspection.reward,
        machine=machine,
        data=inspection.sets,
        prompt=inspection.first_example,
        trials=inspection.trials,
        plan=plan,
        warnings=terminal.warnings,
        problems=problems,
        objective=config.objective,
        response=inspection.response,
        episodes=inspection.episodes,
        servers=servers,
    )


def _describe_machine(config: LongStrawConfig) -> dict[str, Any]:
    device = choose_device(config.device)
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    folder = scratch_folder(config.offload_dir).absolute()
    nearest_folder = next((path for path in (folder, *folder.parents) if path.is_dir()), tempfile.gettempdir())
    return {
        "devices": [device_name(each) for each in (*gpus, torch.device("cpu"))],
        "device": device.type,
        "dtype": dtype_name(choose_dtype(config.dtype, device)),
        "free_bytes": free_bytes(device),
        "folder": str(folder),
        "disk_bytes": shutil.disk_usage(nearest_folder).free,
    }


def _plan(inputs: Inputs, dtype: str) -> tuple[Plan, list[str]]:
    """Return the plan for the longest prompt that fits the context, and the problems that would stop the run."""
    config = inputs.config.updated({"dtype": dtype})
    source = inputs.model_spec.source
    workload = inputs.workload
    longest = min(max(1, workload.longest), source.prompt_limit(config))
    sizing = CausalLMSpec(source).size(config, None, replace(workload, longest=longest))
    problems = []
    for require in (inputs.require_room, lambda: require_room(sizing)):
        try:
            require()
        except UserError as error:
            problems.append(str(error))
    return plan_of_fit(sizing, source), problems
