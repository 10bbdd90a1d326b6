import gc
import os
from contextlib import suppress

import pytest
import torch
from huggingface_hub.constants import HF_HOME
from hypothesis import settings
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import PreTrainedModel

from longstraw import LongStrawConfig, LongStrawTrainer
from longstraw.models import rates
from tests.tiny import tiny_model, tiny_tokenizer, varied, write_rows

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_configure():
    """Keep a thread that wakes from interrupting one that runs, here and in every process that a test starts.

    Ranks that outnumber the free cores then spend much less time in their collectives.
    """
    if hasattr(os, "SCHED_BATCH"):
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Apply `default_cases` here, where a test still has all its cases, whichever ones the command line selects."""
    collected = yield
    if isinstance(collected, list) and collected:
        _apply_default_cases(collected)
    return collected


def _apply_default_cases(cases):
    """Mark the cases that `default_cases` does not name as exhaustive. CUDA cases run wherever there is a GPU."""
    mark = cases[0].get_closest_marker("default_cases")
    if mark is None:
        return
    by_id = {case.callspec.id: case for case in cases if hasattr(case, "callspec")}
    unknown = [name for name in mark.args if name not in by_id]
    if unknown or not mark.args:
        message = f"default_cases{mark.args} of {cases[0].originalname} must name some of its cases: {list(by_id)}."
        pytest.fail(message, pytrace=False)
    for name, case in by_id.items():
        if name not in mark.args and not case.get_closest_marker("cuda"):
            case.add_marker(pytest.mark.exhaustive)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA GPU")


@pytest.fixture(autouse=True, scope="module")
def _with_fast_garbage_collection():
    """Freeze the objects that exist so far, or each garbage collection would walk all that has been imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", HF_HOME)  # or it would follow XDG_CACHE_HOME
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def _leaving_weights_tied(monkeypatch):
    """Name the test in which two threads load at once. That leaves transformers unable to tie any later model."""
    tie_weights = PreTrainedModel.tie_weights
    monkeypatch.setattr(PreTrainedModel, "tie_weights", tie_weights)
    yield
    assert PreTrainedModel.tie_weights is tie_weights


@pytest.fixture(autouse=True)
def _with_short_timings(monkeypatch):
    monkeypatch.setattr(rates, "_ROUNDS", 1)
    monkeypatch.setattr(rates, "_SECONDS_PER_TRIAL", 0.005)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """Save a tiny Llama with many end tokens, so that its responses differ in length."""
    folder = tmp_path_factory.mktemp("model")
    model = tiny_model()
    model.generation_config.eos_token_id = list(range(1, 40))
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def settings_for_tiny(model_folder, tmp_path):
    rows = [{"prompt": f"Row {i} says {'word ' * (2 + 3 * i)}", "answer": "x"} for i in range(4)]
    return {
        "model_name": str(model_folder),
        "train_data": str(write_rows(tmp_path / "rows.jsonl", rows)),
        "device": "cpu",
        "dtype": "float32",
        "num_steps": 2,
        "num_generations": 4,
        "max_completion_length": 8,
        "chunk_size": 16,
        "learning_rate": 1e-2,
        "check_reward": False,
    }


@pytest.fixture
def train(settings_for_tiny):
    """Return a function that trains the tiny model, and returns the trainer and its result."""

    def run(reward_funcs=varied, model=None, **changes):
        trainer = LongStrawTrainer(LongStrawConfig(**{**settings_for_tiny, **changes}), reward_funcs, model)
        return trainer, trainer.train()

    return run


@pytest.fixture
def step_gradients():
    """Collect the gradient that each step of any torch optimizer is given."""
    found = []

    def record(optimizer, *_):
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        found.append(torch.cat([weight.grad.flatten().double().cpu() for weight in weights]))

    handle = register_optimizer_step_pre_hook(record)
    yield found
    handle.remove()
