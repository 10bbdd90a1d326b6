"""Describe the public interface of whichever longstraw is on the path: names, signatures, flags, settings and keys.

Each release has a snapshot in this folder, which is never written again. To write one from the source tree TREE:

    PYTHONPATH=TREE/src:TREE python tests/release/snapshot.py
"""

import argparse
import contextlib
import csv
import inspect
import io
import json
import os
import re
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Literal, get_args, get_origin
from unittest import mock

import pydantic

import longstraw
from longstraw import LongStrawConfig, LongStrawTrainer
from longstraw.cli.main import main
from tests import supervised
from tests.tiny import read_rows, saved, tiny_model, varied, write_rows

# What the docs offer by its path for adding a layer kind, and what the methods of those classes take and return.
LAYER_INTERFACE = {
    "longstraw.models.layers.kind": ["Layer"],
    "longstraw.models.layers.find": ["KINDS"],
    "longstraw.state.memory": ["Memory", "Past", "by_branch"],
    "longstraw.state.pages": ["Page"],
    "longstraw.plan.layers": ["LayerSpec", "Pairs"],
}
# The other names that the docs give by their path. They describe no members, so only the names are held.
MENTIONED = {
    "longstraw.attention.paged": ["paged_attention"],
    "longstraw.attention.sparse": ["sparse_attention"],
    "longstraw.config.settings": ["LongStrawConfig"],
    "longstraw.objectives.supervised.batched": ["Batched"],
    "longstraw.objectives.supervised.next_token": ["NextToken"],
    "longstraw.objectives.supervised.objective": ["Supervised"],
}
# Members that no page of the docs offers and that only longstraw itself uses, by class.
INTERNAL = {
    "LayerPlan": ["as_observed", "has_lean_norms"],
    "Memory": ["__init__"],
    "Page": ["__init__", "places"],
    "Past": ["__init__"],
    "Plan": ["__init__", "of"],
    "Prompt": ["__init__"],
    "Usage": ["give_back", "held_bytes", "restart", "take"],
}
# Each command, with the least arguments that it parses.
COMMANDS = {
    "check": [],
    "eval": ["RUN"],
    "export": ["RUN", "--to", "DIR"],
    "generate": ["RUN"],
    "goodput": [],
    "needles": ["DIR", "--model_name", "MODEL"],
    "plan": [],
    "report": ["RUN"],
    "status": ["RUN"],
    "stop": ["RUN"],
    "train": [],
    "verify": [],
}
BUILTIN_REWARDS = "exact_match contains choice choices f1 rouge_l number gsm8k recall recall_any format".split()
# The keys under these come from the model or other libraries, or are described elsewhere here.
OPEN_MAPPINGS = ("model_config", "rope_parameters", "files", "random", "settings", "plan")


def describe_function(function):
    """Return the parameters. A keyword-only one has no position, and a required one no default."""
    parameters, required = {}, []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name == "self":
            continue
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            parameters[parameter.kind.description] = {}
            continue
        facts = parameters[parameter.name] = {}
        if parameter.kind != parameter.KEYWORD_ONLY:
            facts["position"] = position
        if parameter.default is parameter.empty:
            required.append(parameter.name)
        elif inspect.isfunction(parameter.default):
            facts["default"] = "a function"
        else:
            facts["default"] = repr(parameter.default)
    return {"parameters": parameters, "required": required}


def describe_members(owner):
    """Return the members of a class or an instance. Fields and properties are alike to their user."""
    cls = owner if inspect.isclass(owner) else type(owner)
    names = {*dir(owner), *getattr(cls, "__dataclass_fields__", ())} - {*dir(pydantic.BaseModel), *dir(Exception)}
    names = {name for name in names if not name.startswith("_") or name in ("__enter__", "__exit__")}
    if inspect.isclass(owner) and inspect.isfunction(cls.__init__):
        names.add("__init__")
    members = {}
    for name in sorted(names.difference(INTERNAL.get(cls.__name__, ()))):
        member = getattr(cls, name, None)
        members[name] = describe_function(member) if inspect.isroutine(member) and callable(member) else "attribute"
    return members


def describe(value):
    if inspect.isclass(value):
        bases = [base.__name__ for base in value.__mro__[1:] if issubclass(base, BaseException)]
        return {"members": describe_members(value), "caught_as": bases, "required": _abstract_methods(value)}
    if callable(value):
        return describe_function(value)
    return {}


def _abstract_methods(cls):
    return sorted(getattr(cls, "__abstractmethods__", ()))


def names():
    found = {"longstraw": {name: describe(getattr(longstraw, name)) for name in longstraw.__all__}}
    found["longstraw"]["__version__"] = type(longstraw.__version__).__name__
    for path, own in LAYER_INTERFACE.items():
        found[path] = {name: describe(getattr(import_module(path), name)) for name in own}
    for path, own in MENTIONED.items():
        module = import_module(path)
        found[path] = [name for name in own if hasattr(module, name)]
    return found


def _choices(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    choices = []
    for part in get_args(annotation):
        choices += _choices(part)
    return choices


def settings():
    """Return each setting's default and choices, and the defaults that differ for other objectives."""
    defaults = LongStrawConfig().model_dump(mode="json")
    found = {}
    for name, field in LongStrawConfig.model_fields.items():
        found[name] = {"default": repr(defaults[name])}
        if choices := _choices(field.annotation):
            found[name]["choices"] = choices
    for objective in ("sft", "pretrain", "mlm", "diffusion"):
        for name, value in LongStrawConfig(objective=objective).model_dump(mode="json").items():
            if value != defaults[name]:
                found[name][f"default for {objective}"] = repr(value)
    return found


class _Parsed(BaseException):
    pass


def parse(*argv):
    """Run a command until it has parsed its arguments. Return its parser and what that found."""
    parse_args = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, *arguments):
        raise _Parsed(parser, parse_args(parser, *arguments))

    with mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop):
        try:
            main(argv)
        except _Parsed as parsed:
            return parsed.args
    raise AssertionError(f"longstraw {argv[0]} refused its arguments.")


def commands():
    """Return each command's own arguments. Those that set a setting are the same wherever they are taken."""
    found = {"setting flags": {}}
    for command, least in COMMANDS.items():
        parser, _ = parse(command, *least)
        flags, positionals, required, takes_settings = {}, {}, [], False
        for action in parser._actions:
            name = action.option_strings[-1] if action.option_strings else str(len(positionals))
            if action.default == argparse.SUPPRESS and action.dest in LongStrawConfig.model_fields:
                found["setting flags"][name] = action.nargs
                takes_settings = True
                continue
            facts = {"nargs": action.nargs, "default": str(action.default)}
            if action.choices:
                facts["choices"] = list(action.choices)
            if action.option_strings:
                flags[name] = facts
            else:
                positionals[name] = facts
            if action.required:
                required.append(name)
        found[command] = {"positionals": positionals, "flags": flags, "required": required}
        if takes_settings:
            found[command]["takes_settings"] = True
    return found


def key_paths(value, prefix=""):
    """Return the dotted path of every key in a JSON value. The entries of a list share one path."""
    paths = set()
    if isinstance(value, list):
        for entry in value:
            paths.update(key_paths(entry, prefix))
    elif isinstance(value, dict):
        for key, entry in value.items():
            paths.add(prefix + key)
            if key not in OPEN_MAPPINGS:
                paths.update(key_paths(entry, f"{prefix}{key}."))
    return sorted(paths)


def file_keys(folder, *patterns):
    """Return the keys of the JSON and CSV files in a folder that match each pattern."""
    found = {}
    for pattern in patterns:
        contents = []
        for path in Path(folder).glob(pattern):
            if path.suffix == ".jsonl":
                contents += read_rows(path)
            elif path.suffix == ".csv":
                contents += csv.DictReader(path.read_text().splitlines())
            else:
                contents.append(json.loads(path.read_text()))
        found[pattern] = key_paths(contents)
    return found


def printed_keys(*argv):
    """Return the keys of what a command prints with --json. Those that are paths are made relative."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([*argv, "--json"]) == 0
    return key_paths(json.loads(printed.getvalue().replace(f"{Path.cwd()}/", "")))


def _grpo_job(**changes):
    rows = [{"prompt": f"Row {i} says a word", "answer": "A"} for i in range(2)]
    job = {
        "model_name": saved(tiny_model(num_hidden_layers=1)),
        "train_data": str(write_rows(Path("rows.jsonl"), rows)),
        "device": "cpu",
        "dtype": "float32",
        "num_steps": 1,
        "num_generations": 3,
        "max_completion_length": 3,
        "check_reward": False,
        "peak_tflops": 1,
    }
    return LongStrawConfig(**job | changes)


def grpo_run():
    """Return the keys and members of all that a GRPO run leaves, and of the commands that use it."""
    found = {}

    def looks_at_the_run(completion_ids, trainer_state, log_metric, log_extra):
        log_metric("own", trainer_state.global_step / trainer_state.max_steps + trainer_state.epoch)
        log_extra("length", [len(ids) for ids in completion_ids])
        if Path("run/journal/000001.jsonl").exists() and "while running" not in found:
            found["while running"] = file_keys("run", "journal/*.jsonl", "process.json")
        return varied(completion_ids)

    config = _grpo_job(output_dir="run", eval_data="rows.jsonl", eval_responses=2, beta=0.1, num_iterations=2)
    trainer = LongStrawTrainer(config, [looks_at_the_run, "contains"])
    trainer.train()
    trainer.train(resume=True, num_steps=2)
    found["trainer"] = describe_members(trainer)
    found["run_status"] = describe_members(longstraw.run_status("run"))
    found["export_run"] = describe_members(longstraw.export_run("run", "exported"))
    found["evaluate_run"] = describe_members(longstraw.evaluate_run("run", reward="contains", base=False))
    found["eval --json"] = printed_keys("eval", "run", "--checkpoint", "all", "--reward", "contains")
    found["status --json"] = printed_keys("status", "run")
    longstraw.write_report("run")
    found["entries"] = sorted(path.name for path in Path("run").iterdir())
    own_files = ["run.json", "identity.json", "best.json", "status.json", "ledger.jsonl", "samples.jsonl"]
    own_files += ["metrics.jsonl", "metrics.csv", "evals.jsonl", "generations.jsonl", "metrics_summary.csv"]
    own_files += ["evals/*/results.json", "evals/*/generations.jsonl", "checkpoints/*/checkpoint.json"]
    found["files"] = file_keys("run", *own_files)
    index = json.loads(Path("run/checkpoints/step-000002/state/index.json").read_text())
    found["files"]["checkpoints/*/state/index.json"] = key_paths(list(index.values()))
    return found


def other_grpo_metrics():
    """Return the metrics that only some loss types, float16 and the built-in rewards have."""
    rewards = [varied, *BUILTIN_REWARDS]
    cispo = LongStrawTrainer(_grpo_job(loss_type="cispo", dtype="float16"), varied).train()
    vespo = LongStrawTrainer(_grpo_job(loss_type="vespo"), rewards).train()
    return {
        "cispo in float16": file_keys(cispo.output_dir, "metrics.jsonl"),
        "vespo with the built-in rewards": file_keys(vespo.output_dir, "metrics.jsonl"),
    }


def supervised_runs():
    own_settings = {
        "sft": {"max_completion_length": 2},
        "pretrain": {"max_completion_length": 2, "model_name": supervised.causal("qwen3_moe"), "balancing_weight": 0.1},
        "mlm": {"sample_prompts": "a [MASK]"},
        "diffusion": {"sample_prompts": "a box", "num_inference_steps": 1},
    }
    found = {}
    for objective, own in own_settings.items():
        run = supervised.train(supervised.job(objective, batch_size=2, eval_fraction=0.2, sample_steps=1, **own))
        found[objective] = file_keys(run, "run.json", "best.json", "metrics.jsonl", "evals.jsonl", "samples.jsonl")
        if objective == "sft":
            found[objective]["eval --json"] = printed_keys("eval", str(run))
    return found


def commands_without_a_run():
    """Return keys and members. Timing a CPU takes seconds, so plan gets a named GPU, and check_run no model."""
    config = _grpo_job(device="A100")
    model = ["--model_name", config.model_name]
    job = [*model, "--max_completion_length", "8", "--train_data", config.train_data, "--reward", "contains"]
    write_rows(Path("failures.jsonl"), [{"cause": "GPU", "count": 3}])
    failures = ["--failure_report", "failures.jsonl", "--days", "2", "--devices", "8", "--mfu", "0.4"]
    verified = [*model, "--device", "cpu", "--dtype", "bfloat16", "--gradient", "sampled", "--prompt_tokens", "16"]
    plan = longstraw.plan_run(config)
    assert main(["needles", "needles", *model, "--train_rows", "1", "--eval_rows", "1"]) == 0
    return {
        "check --json": printed_keys("check", *job, "--device", "cpu", "--dtype", "float32"),
        "check_run": describe_members(longstraw.check_run(train_data=config.train_data, reward="contains")),
        "plan --json": printed_keys("plan", *job, "--device", "A100", "--num_gpus", "2"),
        "plan_run.phases": describe_members(plan.phases["read"]),
        "goodput --json": printed_keys("goodput", *failures),
        "goodput --goodput --json": printed_keys("goodput", "--mfu", "0.4", "--goodput", "0.8"),
        "verify --json": printed_keys("verify", *verified),
        "needles": file_keys("needles", "train.jsonl", "eval.jsonl"),
    }


def engine_objects():
    model = tiny_model(num_hidden_layers=1)
    found = {"layer_plan": describe_members(longstraw.layer_plan(model))}
    found["Stopped"] = describe_members(longstraw.Stopped(2))
    with longstraw.read(model, [2, 3, 4]) as prompt:
        found["replay"] = describe_members(prompt.replay([[5, 6]]))
        found["usage"] = describe_members(prompt.usage)
        found["usage.peak_bytes"] = sorted(prompt.usage.peak_bytes)
    return found


# Each of these writes only into the working folder.
PARTS = {
    "names": names,
    "settings": settings,
    "commands": commands,
    "engine objects": engine_objects,
    "commands without a run": commands_without_a_run,
    "grpo run": grpo_run,
    "other grpo metrics": other_grpo_metrics,
    "supervised runs": supervised_runs,
}


def write_snapshot(path):
    snapshot = {}
    for name, part in PARTS.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            os.environ["XDG_CACHE_HOME"] = folder
            snapshot[name] = part()
    text = json.dumps(snapshot, indent=1)
    short_container = r"\{[^][{}]{0,100}\}|\[[^][{}]{0,100}\]"
    path.write_text(re.sub(short_container, lambda match: " ".join(match[0].split()), text) + "\n")


if __name__ == "__main__":
    write_snapshot(Path(__file__).resolve().with_name(f"{longstraw.__version__}.json"))
