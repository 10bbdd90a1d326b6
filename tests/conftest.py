import gc
from collections import defaultdict

import pytest
import torch
from huggingface_hub.constants import HF_HOME
from hypothesis import settings
from torch.optim.optimizer import register_optimizer_step_pre_hook

from longstraw import LongStrawConfig, LongStrawTrainer
from tests.tiny import tiny_model, tiny_tokenizer, varied, write_rows

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test that is `thinned(n)`, n cases from the first to the last run on every change."""
    cases = defaultdict(list)
    for item in items:
        if (mark := item.get_closest_marker("thinned")) and not item.get_closest_marker("cuda"):
            cases[item.function, mark.args[0]].append(item)
    for (_, count), own in cases.items():
        kept = {round(i * (len(own) - 1) / max(1, count - 1)) for i in range(count)}
        for item in (item for place, item in enumerate(own) if place not in kept):
            item.add_marker(pytest.mark.exhaustive)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA GPU")


@pytest.fixture(autouse=True, scope="module")
def _with_quick_collections():
    """Or each collection would walk everything that has been imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", HF_HOME)  # which would follow the next
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A tiny Llama with many end tokens, so that its responses differ in length."""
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
    """Trains the tiny model; returns the trainer and its result."""

    def run(reward_funcs=varied, model=None, **changes):
        trainer = LongStrawTrainer(LongStrawConfig(**{**settings_for_tiny, **changes}), reward_funcs, model)
        return trainer, trainer.train()

    return run


@pytest.fixture
def step_gradients():
    """Collects the gradient that each step of any torch optimizer is given."""
    found = []

    def record(optimizer, *_):
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        found.append(torch.cat([weight.grad.flatten().double().cpu() for weight in weights]))

    handle = register_optimizer_step_pre_hook(record)
    yield found
    handle.remove()
