"""Print a constraints file that pins every requirement in pyproject.toml to its lower bound."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
requirements = list(project["dependencies"])
for name, extra in project["optional-dependencies"].items():
    if name != "cuda":  # the tests do not install it, and its Triton needs a later torch than the lowest
        requirements += extra

for requirement in requirements:
    if requirement.startswith(f"{project['name']}["):
        continue
    match = re.match(r"([\w.-]+)>=([\w.]+)", requirement)
    if match is None:
        sys.exit(f"{requirement} has no lower bound. Give it one with >=.")
    print(f"{match[1]}=={match[2]}")
