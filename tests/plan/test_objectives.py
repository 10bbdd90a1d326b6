from dataclasses import replace

import pytest

from longstraw.config.units import GIB
from longstraw.objectives.registry import OBJECTIVES
from longstraw.plan.costs.work import step_work
from longstraw.plan.objectives.rows import SftPlanning
from tests.plan.test_budget import LAYERS, WEIGHTS, fit


class PairPlanning(SftPlanning):
    """Each row is two sequences, which a reference model reads too."""

    @property
    def batch_sequences(self):
        return 2 * super().batch_sequences

    def work_per_prompt(self, sizes):
        phases = super().work_per_prompt(sizes)
        return {"reference": phases["read"], **phases}


def test_exactly_the_objectives_that_run_on_the_engine_are_planned():
    for row in OBJECTIVES.values():
        assert (row.planning is not None) == row.model.uses_engine


def test_a_row_of_the_table_is_all_that_the_planner_needs(monkeypatch):
    plain = fit(20_000, 90 * GIB, objective="sft", chunk_size=512)
    assert plain.sizes.replay_batch_size == 8
    monkeypatch.setitem(OBJECTIVES, "sft", replace(OBJECTIVES["sft"], planning=f"{__name__}:PairPlanning"))
    paired = fit(20_000, 90 * GIB, objective="sft", chunk_size=512)
    assert paired.sizes.replay_batch_size == 16
    assert list(step_work(paired.job, paired.sizes)) == ["reference", "read", "sweep", "update"]


def test_sft_keeps_graphs_and_pretrain_sweeps_through_the_lm_head():
    tokens = 20_000
    sft, pretrain = (fit(tokens, 90 * GIB, objective=name, chunk_size=512) for name in ("sft", "pretrain"))
    assert (sft.sizes.kept_tokens, pretrain.sizes.kept_tokens) == (tokens - 1, 0)

    # With an adapter, a frozen matrix takes two products and a trained one three. A product is 2 FLOPs a parameter.
    frozen = WEIGHTS.per_token + LAYERS.vocabulary * LAYERS.hidden
    row_flops = tokens * 2 * (2 * frozen + 3 * WEIGHTS.adapter)
    sweep = step_work(pretrain.job, pretrain.sizes)["sweep"]
    assert sweep.matmul_flops == pytest.approx(pretrain.config.prompts_per_step * row_flops)
