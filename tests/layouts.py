"""Jobs on several ranks, beside the same jobs on one. As a program under torchrun, it trains a file of jobs."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import load_file

from longstraw import LongStrawConfig, LongStrawTrainer
from longstraw.engine.decode.decoder import Decoder
from longstraw.parallel.groups import RankGroup
from longstraw.parallel.scheduler import CollectiveScheduler
from longstraw.train.checkpoint.tensor_files import load_tensors
from tests.tiny import EVERY_LAYER, read_rows, relative_error, saved, tiny_model, varied, write_rows

ROOT = str(Path(__file__).parents[1])
PROGRAM = """
import sys
sys.path.append({root!r})
from longstraw.cli.imports import permanent_imports
with permanent_imports():
    from {module} import main
main()
"""
MODELS = {
    "llama": ("llama", {"num_hidden_layers": 2, "tie_word_embeddings": True}),
    "qwen": ("qwen3_5_text", {}),
    "qwen-moe": ("qwen3_5_moe_text", {"num_experts": 12}),
    "glm": ("glm_moe_dsa", {"n_routed_experts": 12}),
    "uneven": ("qwen3_moe", {"num_experts": 5}),
    "gpt-oss": ("gpt_oss", {"num_local_experts": 12}),
}
DOCUMENT = "".join(f"{i * 7919 % 1000} " for i in range(19))
# Several pages, two questions on one document, fewer tokens than ranks, and a prompt that is its last token alone.
PROMPTS = [DOCUMENT + "first?", DOCUMENT + "and the second?", "a", "", "Some words that fill one page"]
JOB = {
    "train_data": "rows.jsonl",
    "device": "cpu",
    "dtype": "float32",
    "num_steps": 3,
    "prompts_per_step": 4,
    "data_parallel_size": 1,  # or the planner would choose it
    "shuffle_dataset": False,
    "num_generations": 3,
    "max_completion_length": 5,
    "chunk_size": 16,
    "kept_tokens": 20,
    "lora_rank": 4,
    "learning_rate": 1e-3,
    "adam_epsilon": 1e-4,  # or Adam would blow the rounding of a gradient near 0 up to a whole step
    "max_grad_norm": 0,
    "save_steps": 1,
    "check_reward": False,
}


def job(model, **changes):
    """Writes its model and rows, once."""
    if not Path(model).exists():
        family, shape = MODELS.get(model, (model, {}))
        built = tiny_model(family, **shape)
        built.generation_config.eos_token_id = list(range(1, 30))
        saved(built, model)
        write_rows(Path("rows.jsonl"), [{"prompt": prompt or "<s>"} for prompt in PROMPTS])
    targets = {"lora_target_modules": EVERY_LAYER} if model == "glm" else {}
    return {**JOB, "model_name": model, **targets, **changes}


def train(settings, reward=varied):
    return LongStrawTrainer(LongStrawConfig(**settings), None if "objective" in settings else reward).train().output_dir


def torchrun(*arguments, **options):
    command = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def run_on_ranks(ranks, module):
    """Run a module's `main` under torchrun."""
    Path("program.py").write_text(PROGRAM.format(root=ROOT, module=module))
    launcher = torchrun(f"--nproc-per-node={ranks}", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "program.py")
    output, _ = launcher.communicate()
    assert launcher.returncode == 0, output[-8000:]


def train_on_ranks(ranks, jobs, module="tests.layouts"):
    Path("jobs.json").write_text(json.dumps(jobs))
    run_on_ranks(ranks, module)


def main():
    for settings in json.loads(Path("jobs.json").read_text()):
        with counting_traffic() as tokens:
            run = train({"rank_timeout": "2m", **settings})
        (run / f"tokens-{os.environ['RANK']}.json").write_text(json.dumps(tokens))


@contextmanager
def counting_traffic():
    """Yield a list that gets, for each decoded token, its count of gathered weights and of the hosts' rounds."""
    tokens, step = [], Decoder.step
    with (
        patch.object(RankGroup, "start_all_gather", autospec=True, side_effect=RankGroup.start_all_gather) as gather,
        patch.object(CollectiveScheduler, "_round", autospec=True, side_effect=CollectiveScheduler._round) as agree,
    ):

        def counted_step(decoder):
            gather.reset_mock(), agree.reset_mock()
            draws = step(decoder)
            tokens.append((gather.call_count, agree.call_count))
            return draws

        with patch.object(Decoder, "step", counted_step):
            yield tokens


def gradient(run, step=1):
    """Adam's first moment, which after one step is a tenth of the gradient."""
    state = Path(run) / f"checkpoints/step-{step:06d}/state"
    index, tensors = json.loads((state / "index.json").read_text()), {"weight": {}, "moments": {}}
    for key, entry in sorted(index.items()):
        kind, _, name = key.partition(".")
        tensors.setdefault(kind, {})[name] = torch.full(entry["size"], torch.nan)
    load_tensors(state, tensors)
    return torch.cat([moments[0].flatten() for moments in tensors["moments"].values()]).double()


def final_weights(run):
    (path,) = *Path(run).glob("final/*.safetensors"), *Path(run).glob("final/unet/*.safetensors")
    return torch.cat([weight.flatten() for _, weight in sorted(load_file(path).items())]).double()


def require_same_run(found, wanted, tolerance=1e-4):
    """Returns the largest error of a gradient."""
    found, wanted = Path(found), Path(wanted)
    assert read_rows(found / "samples.jsonl") == read_rows(wanted / "samples.jsonl")
    lines = [read_rows(run / "metrics.jsonl") for run in (found, wanted)]
    for ours, theirs in zip(*lines, strict=True):
        assert ours.keys() == theirs.keys()
        for name in ("step", "reward", "num_tokens", "prompt_tokens", "loss", "grad_norm", "entropy", "kl", "aux_loss"):
            assert abs(ours.get(name, 0) - theirs.get(name, 0)) <= 1e-5 + tolerance * abs(theirs.get(name, 0)), name
    steps = [int(path.name.removeprefix("step-")) for path in found.glob("checkpoints/*")]
    error = max(relative_error(gradient(found, step), gradient(wanted, step)) for step in steps)
    assert error < tolerance
    assert relative_error(final_weights(found), final_weights(wanted)) < tolerance / 10
    return error
