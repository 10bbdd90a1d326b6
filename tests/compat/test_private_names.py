"""No module outside `longstraw.compat` uses a private name of torch, transformers or PEFT."""

import ast
from functools import cache
from pathlib import Path

import pytest
from peft import LoraConfig, get_peft_model
from torch.distributed.tensor import DTensor

import longstraw
from tests.tiny import tiny_model

SOURCE = Path(longstraw.__file__).parent
LIBRARIES = {"torch", "transformers", "peft"}
OF_THE_STANDARD_LIBRARY = {"_asdict", "_exit", "_fields", "_option_string_actions", "_replace"}
LOOKS_UP_BY_NAME = {"getattr", "hasattr", "setattr", "delattr", "replaced"}


def is_private(name):
    return name.startswith("_") and name != "_" and not name.endswith("__") and name.isidentifier()


def is_private_path(path):
    top, *rest = path.split(".")
    return top in LIBRARIES and all(map(str.isidentifier, rest)) and any(map(is_private, rest))


def is_on_self(node):
    return isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")


@cache
def library_names():
    """Return the private attributes of tensors, modules, models and configs, which longstraw may define too."""
    model = get_peft_model(tiny_model(), LoraConfig())
    objects = [DTensor, model.config, *model.modules()]
    return {name for one in objects for name in dir(one) if is_private(name)}


def defined_names(tree):
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_on_self(node):
            names.add(node.attr)
    return names


def private_uses(tree, package_names):
    """Yield the line and the name of each use. `package_names` are all that longstraw defines."""
    file_names = defined_names(tree)

    def is_foreign(name):
        is_ours = name in package_names or name in OF_THE_STANDARD_LIBRARY or name.startswith("_longstraw")
        return is_private(name) and (name in library_names() or not is_ours)

    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                names = [alias.name for alias in aliases if is_private_path(alias.name)]
            case ast.ImportFrom(module=module, names=aliases):
                names = [alias.name for alias in aliases if is_private_path(f"{module}.{alias.name}")]
            case ast.Attribute(attr=name) if is_on_self(node) and name in file_names:
                names = []
            case ast.Attribute(attr=name) if is_foreign(name) or is_private_path(ast.unparse(node)):
                names = [name]
            case ast.keyword(arg=str(name)) if is_foreign(name):
                names = [name]
            case ast.Constant(value=str(name)) if name in library_names() or is_private_path(name):
                names = [name]
            case ast.Call(func=ast.Name(id=function), args=[_, ast.Constant(value=str(name)), *_]):
                names = [name] if function in LOOKS_UP_BY_NAME and is_foreign(name) else []
            case _:
                names = []
        for name in names:
            yield node.lineno, name


def test_private_names_are_used_only_in_compat():
    trees = {}
    for path in sorted(SOURCE.rglob("*.py")):
        if not path.is_relative_to(SOURCE / "compat"):
            trees[path.relative_to(SOURCE)] = ast.parse(path.read_text(encoding="utf-8"))
    package_names = set().union(*map(defined_names, trees.values()))
    found = []
    for path, tree in trees.items():
        found += [f"{path}:{line} {name}" for line, name in private_uses(tree, package_names)]
    assert not found, "Put these behind a function in longstraw/compat, with a contract test:\n" + "\n".join(found)


@pytest.mark.parametrize(
    ("code", "is_found"),
    [
        ("import torch._dynamo", True),
        ("from torch.utils._pytree import tree_map", True),
        ("from peft.utils import _freeze_adapter", True),
        ("importlib.import_module('torch._C')", True),
        ("torch.ops.aten._softmax(x)", True),
        ("torch.autograd._ours()", True),
        ("self._modules = model._modules", True),
        ("self._inherited()", True),
        ("getattr(model, '_unheard_of', None)", True),
        ("vars(config)['_attn_implementation_internal']", True),
        ("Writer(_extensions=[])", True),
        ("self._modules = []; print(self._modules)", False),
        ("other._ours, os._exit(1), model.__class__", False),
        ("getattr(config, f'{name}_column'), vars(model)['_longstraw_sharding']", False),
    ],
)
def test_the_scan_tells_private_uses_from_others(code, is_found):
    assert bool(list(private_uses(ast.parse(code), {"_ours", "_modules"}))) == is_found
