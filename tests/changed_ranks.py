"""A program for two ranks under torchrun. It attaches to a sharded model after each of several changes to its code."""

import json
import os
from pathlib import Path

import pytest
from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import Qwen3_5MoeGatedDeltaNet, Qwen3_5MoeMLP

from longstraw import LongStrawConfig, UserError
from longstraw.engine.verify.admission import attach_on_all_ranks
from longstraw.models.load.prepare import prepare_model
from longstraw.models.load.source import find_source
from longstraw.parallel.launch.rendezvous import Rendezvous
from longstraw.specs.parallel_layout import ParallelLayout
from longstraw.train.stopping import Stopper
from tests.layouts import train


def scale(patch, owner):
    stock = owner.forward
    patch.setattr(owner, "forward", lambda *args, **kwargs: 0.9 * stock(*args, **kwargs))


def verdict(work, *arguments):
    try:
        work(*arguments)
    except UserError as error:
        return str(error)
    return "accepted"


def main():
    settings, rank = json.loads(Path("job.json").read_text()), int(os.environ["RANK"])
    config, verdicts = LongStrawConfig(**settings, num_gpus=2), {}
    with Stopper() as stopper, Rendezvous(config, stopper) as rendezvous:
        world = rendezvous.world
        world.set_layout(ParallelLayout.of(config))
        model, _ = prepare_model(config, find_source(config, None), None, world=world)
        cases = {  # what is scaled, and on which ranks
            "nothing": (None, ()),
            "delta net on rank 1": (Qwen3_5MoeGatedDeltaNet, (1,)),
            "mlp on both": (Qwen3_5MoeMLP, (0, 1)),
            "one layer's experts": (model.model.layers[3].mlp.experts, (0, 1)),
        }
        for name, (owner, ranks) in cases.items():
            with pytest.MonkeyPatch.context() as patch:
                if rank in ranks:
                    scale(patch, owner)
                verdicts[name] = verdict(attach_on_all_ranks, model, world.world_group)
    with pytest.MonkeyPatch.context() as patch:
        if rank == 0:
            scale(patch, Qwen3_5MoeMLP)
        verdicts["training with the mlp on rank 0"] = verdict(train, settings)
    Path(f"verdicts-{rank}.json").write_text(json.dumps(verdicts))
