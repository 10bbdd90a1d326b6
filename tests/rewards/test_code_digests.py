import json
import os
import subprocess
import sys

import pytest

from longstraw.rewards.code_digests import changed_rewards
from longstraw.rewards.loading import load_rewards, reward_code

FILES = {
    "own_reward.py": '''
import dataclasses, functools, os, re
import numpy
import own_helpers

WORDS = {"north", "south", "east", "west"}
WEIGHTS = {word: 2 for word in WORDS}
PATTERN = re.compile("pier")
CACHE = {}

@functools.cache
def length(text):
    return len(text) * 3 + (text in {"a", "b", "c"})

def base(completions, bonus=4):
    """Score by length."""
    CACHE[1] = numpy.zeros(1)
    return [length(c) + WEIGHTS.get(c, 0) + bool(PATTERN.match(c)) + own_helpers.extra(c) for c in completions]

class Parent:
    def scaled(self, value):
        return value * 6

@dataclasses.dataclass(slots=True)
class Judge(Parent):
    sign: int
    lock: object = dataclasses.field(default_factory=object)

    def __call__(self, completions):
        return [self.sign * self.scaled(value) for value in base(completions)]

def made(factor):
    return lambda completions: [factor * value for value in base(completions)]

def late(completions):
    from own_package.inner import offset
    return [offset + value for value in base(completions)]

judge = Judge(-7)
method = judge.__call__
bound = functools.partial(base, bonus=-8)
closure = made(-9)
UNUSED = os.getpid()
''',
    "own_helpers.py": "def extra(text): return 5\n",
    "own_package/__init__.py": "",
    "own_package/inner.py": "from .deep import offset\n",
    "own_package/deep.py": "offset = 10\n",
}
CALLABLES = ["base", "judge", "method", "bound", "closure"]
NAMED = ["own_reward.py:late", "own_reward:late"]
SCRIPT = f"""
import json, own_reward
from longstraw.rewards.loading import load_rewards
entries = {{name: getattr(own_reward, name) for name in {CALLABLES}}} | {{name: name for name in {NAMED}}}
print(json.dumps({{name: load_rewards([entry])[0].code for name, entry in entries.items()}}))
"""


def write_files(folder, old, new):
    """Write the files, with one edit."""
    assert not old or sum(text.count(old) for text in FILES.values()) == 1
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.replace(old, new))


def digests(folder, old="", new="", hash_seed=0):
    """Return the digests that another process finds."""
    write_files(folder, old, new)
    environment = {**os.environ, "PYTHONHASHSEED": str(hash_seed)}
    return json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=folder, env=environment))


def test_another_process_folder_or_docstring_is_no_change(tmp_path):
    moved = digests(tmp_path / "moved", '    """Score by length."""', "\n    # A comment.", hash_seed=1)
    assert digests(tmp_path / "first") == moved


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Return a function that edits the files, and returns the digests of each reward."""

    def edited(old, new):
        folder = tmp_path / ("edited" if old else "first")
        write_files(folder, old, new)
        with monkeypatch.context() as patch:
            patch.syspath_prepend(folder)
            patch.chdir(folder)
            module = __import__("own_reward")
            entries = {name: getattr(module, name) for name in CALLABLES} | {name: name for name in NAMED}
            found = {name: load_rewards([entry])[0].code for name, entry in entries.items()}
        del sys.modules["own_reward"], sys.modules["own_helpers"]
        return found

    return edited


@pytest.mark.parametrize(
    ("old", "new", "callables"),
    [
        ("length(c) + W", "length(c) - W", CALLABLES),
        ("* 3", "* -3", CALLABLES),
        ("word: 2", "word: -2", CALLABLES),
        ('"pier"', '"quay"', CALLABLES),
        ("bonus=4", "bonus=-4", CALLABLES),
        ("return 5", "return -5", CALLABLES),
        ("* 6", "* -6", ["judge", "method"]),
        ("Judge(-7)", "Judge(7)", ["judge", "method"]),
        ("bonus=-8", "bonus=8", ["bound"]),
        ("made(-9)", "made(9)", ["closure"]),
        ("offset = 10", "offset = -10", []),
        ("os.getpid()", "None", []),
    ],
)
def test_an_edit_changes_the_rewards_that_it_can_affect(load, old, new, callables):
    assert changed_rewards(load("", ""), load(old, new)) == [*callables, *NAMED]


def test_a_log_that_a_reward_fills_is_no_change():
    calls = []

    def reward(completions):
        calls.append(calls)

    before = reward_code(load_rewards([reward]))
    reward([])
    assert changed_rewards(before, reward_code(load_rewards([reward]))) == []


def test_a_function_without_a_file_has_digests():
    def from_a_notebook(sign):
        namespace = {"__name__": "__main__"}
        exec(
            f"def helper(text): return {sign}len(text)\ndef f(completions): return map(helper, completions)", namespace
        )
        return reward_code(load_rewards([namespace["f"]]))

    assert changed_rewards(from_a_notebook("-"), from_a_notebook("+")) == ["f"]
    assert changed_rewards(None, from_a_notebook("+")) == []
