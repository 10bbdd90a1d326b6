"""Nothing outside the objective table asks which objective is running."""

import ast
from pathlib import Path

import pytest

import longstraw
from longstraw.objectives import registry
from longstraw.objectives.registry import OBJECTIVES

PACKAGE = Path(longstraw.__file__).parent

# These are the registry's constants that hold an objective's name, such as DEFAULT_OBJECTIVE.
NAME_CONSTANTS = {name for name, value in vars(registry).items() if isinstance(value, str) and value in OBJECTIVES}
OBJECTIVE_CLASSES = {row.objective.partition(":")[2] for row in OBJECTIVES.values()}
# The config keeps `is_supervised` and `is_causal` for users, since they were released. The package must not read them.
FLAGS = {"is_supervised", *(f"is_{name}" for name in OBJECTIVES)}


def identifier(node):
    """Return the last part of a name such as `a` or `a.b`, or None for any other expression."""
    if isinstance(node, ast.Name):
        return node.id
    return node.attr if isinstance(node, ast.Attribute) else None


def objectives_named(node):
    """Count the objectives' names in an expression that is one name, or a literal collection of them."""
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return sum(objectives_named(element) for element in node.elts)
    if isinstance(node, ast.Dict):
        return sum(objectives_named(key) for key in node.keys)
    if isinstance(node, ast.Constant):
        return int(node.value in OBJECTIVES)
    return int(identifier(node) in NAME_CONSTANTS)


def asks_which_objective(node):
    match node:
        case ast.Compare():
            return any(objectives_named(operand) for operand in (node.left, *node.comparators))
        case ast.MatchValue():
            return objectives_named(node.value) > 0
        case ast.Tuple() | ast.List() | ast.Set() | ast.Dict():  # a second table; one name alone may be a loss type's
            return objectives_named(node) > 1
        case ast.Call() if identifier(node.func) in ("startswith", "endswith"):
            return any(objectives_named(argument) for argument in node.args)
        case ast.Call() if identifier(node.func) in ("isinstance", "issubclass"):
            return any(identifier(part) in OBJECTIVE_CLASSES for part in ast.walk(node.args[1]))
        case ast.Attribute(attr="is_causal"):  # attention modules have an attribute of that name too
            return identifier(node.value) in ("config", "_config")
    return identifier(node) in FLAGS


def offending_lines(source):
    return sorted({node.lineno for node in ast.walk(ast.parse(source)) if asks_which_objective(node)})


def test_no_module_outside_the_table_asks_which_objective_is_running():
    modules = sorted(PACKAGE.rglob("*.py"))
    modules.remove(Path(registry.__file__))
    offences = []
    for module in modules:
        lines = offending_lines(module.read_text(encoding="utf-8"))
        offences += [f"{module.relative_to(PACKAGE)}:{line}" for line in lines]
    assert not offences, "Add a field to ObjectiveSpec, or a trait to the setting, and ask that instead."


@pytest.mark.parametrize(
    "source",
    [
        'size = 1 if settings["objective"] == "grpo" else None',
        'packs = "pretrain" != name',
        'config.objective in ("mlm",)',
        "config.objective == DEFAULT_OBJECTIVE",
        "config.objective == registry.ANSWERING_OBJECTIVE",
        'match config.objective:\n    case "sft": pass',
        'PACKED = ["pretrain", "mlm"]',
        'LOSSES = {"sft": a, "diffusion": b}',
        'config.objective.startswith("sft")',
        "isinstance(objective, Sft | Pretrain)",
        "config.is_supervised",
        "self._config.is_causal",
        "is_grpo = f()",
    ],
)
def test_the_scan_finds_each_way_to_ask(source):
    assert offending_lines(source)


@pytest.mark.parametrize(
    "source",
    [
        "config.objective_spec.samples_responses",
        "OBJECTIVES[config.objective].model.uses_engine",
        'LOSS_TYPES = {"grpo": a, "dapo": b}',
        'f"{config.objective} would ignore it"',
        "attention.is_causal",
    ],
)
def test_the_scan_allows_a_field_of_the_row(source):
    assert not offending_lines(source)
