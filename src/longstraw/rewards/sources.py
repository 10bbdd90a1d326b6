"""Reading the source of a reward's module, and of the user's other files that it imports."""

import ast
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

_INSTALL_FOLDERS = {"site-packages", "dist-packages"}
_WITH_DOCSTRING = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def is_installed(module: ModuleType | None) -> bool:
    """Return whether a module belongs to an installed package, as against being a file of the user's."""
    return not _INSTALL_FOLDERS.isdisjoint(Path(getattr(module, "__file__", None) or "").parts)


def source_trees(module: ModuleType) -> list[str]:
    """Return the syntax tree, as text, of a module and of each file beside or below it that it leads to by imports.

    The files are read and not run, so an import inside a function counts too.
    """
    if not getattr(module, "__file__", None):
        return []
    first = Path(str(module.__file__))
    package = module.__package__ or ""
    root = first.parents[len(package.split(".")) if package else 0]  # where absolute imports are looked for
    scope = root / package.partition(".")[0] if is_installed(module) else root
    if is_installed(module) and not package:
        scope = first

    trees = []
    paths = [first]
    for path in paths:  # it grows
        try:
            tree = ast.parse(path.read_bytes())
            trees.append(_without_docstrings(tree))
            for imported in _imported_files(tree, path, root):
                if imported not in paths and imported.is_relative_to(scope) and imported.is_file():
                    paths.append(imported)
        except (OSError, SyntaxError, ValueError, RecursionError):  # a compiled module, or a file that is never run
            continue
    return trees


def _imported_files(tree: ast.Module, path: Path, root: Path) -> Iterator[Path]:
    """Yield every path that an import in the file at `path` could mean."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(root, alias.name)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(path.parents):
            folder = path.parents[node.level - 1] if node.level else root
            for alias in node.names:
                yield from _module_files(folder, f"{node.module or ''}.{alias.name}")


def _module_files(folder: Path, dotted_name: str) -> Iterator[Path]:
    for part in filter(None, dotted_name.split(".")):
        yield folder / "__init__.py"
        yield folder / f"{part}.py"
        folder = folder / part
    yield folder / "__init__.py"


def _without_docstrings(tree: ast.Module) -> str:
    for node in ast.walk(tree):
        if isinstance(node, _WITH_DOCSTRING) and ast.get_docstring(node) is not None:
            del node.body[0]
    return ast.dump(tree)
