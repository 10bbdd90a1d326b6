"""A new rollout source is one class and one row of the table."""

import pytest
import torch

from longstraw.data.trajectory import Trajectory
from longstraw.rollouts import collector, registry
from longstraw.rollouts.source import RolloutSource
from tests.tiny import read_rows, relative_error, stock_logprobs, tiny_model, tiny_tokenizer, write_rows

RESPONSES = [[5, 6, 7], [9, 10], [11, 12, 13, 14], [15]]
MASKS = [[1, 0, 1], [1, 1], [0, 1, 1, 1], [1]]
LOGPROB_GAP = 0.4  # by which the sampler finds each token less likely than the trainer does


def length(completion_ids):
    return [float(len(ids)) for ids in completion_ids]


@pytest.mark.parametrize(
    ("versions", "importance_weight"),
    [([0, 0, 0, 0], 1.0), ([0, 0, None, 0], torch.e**LOGPROB_GAP)],
    ids=["on-policy", "one-unknown"],
)
def test_a_new_source_is_scored_masked_and_corrected_if_its_weights_are_not_the_trainers(
    train, step_gradients, tmp_path, monkeypatch, versions, importance_weight
):
    model = tiny_model()
    prompt = torch.tensor(tiny_tokenizer()("Go on").input_ids)
    logprobs = [stock_logprobs(model, prompt, torch.tensor(ids)) for ids in RESPONSES]

    class Scripted(RolloutSource):
        needs_pages = False
        is_journalled = True

        @staticmethod
        def accepts(config, example):
            return example.row.columns.get("agent") == "scripted"

        def begin(self, step, examples):
            assert step == 1

        def generate(self, requests):
            assert [request.spec.path.ids.tolist() for request in requests.values()] == [prompt.tolist()]
            group = []
            for ids, mask, own, version in zip(RESPONSES, MASKS, logprobs, versions, strict=True):
                group.append(Trajectory(ids, (own - LOGPROB_GAP).tolist(), mask=mask, weights_version=version))
            return dict.fromkeys(requests, group)

    rewards = torch.tensor(length(RESPONSES))
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    trained_tokens = sum(map(sum, MASKS))
    for own, mask, advantage in zip(logprobs, MASKS, advantages, strict=True):
        (-importance_weight * advantage * (own * torch.tensor(mask)).sum() / trained_tokens).backward()
    weights = sorted(model.parameters(), key=lambda weight: weight.ndim < 2)
    wanted = torch.cat([weight.grad.flatten().double() for weight in weights])
    model.zero_grad()

    sources = {"scripted": Scripted, **registry.SOURCES}
    monkeypatch.setattr(registry, "SOURCES", sources)
    monkeypatch.setattr(collector, "SOURCES", sources)
    rows = write_rows(tmp_path / "one.jsonl", [{"prompt": "Go on", "agent": "scripted"}])
    _, result = train(length, model, train_data=rows, lora_rank=0, num_steps=1, max_grad_norm=0)
    assert relative_error(step_gradients[0], wanted) < 1e-4
    assert [sample["completion_ids"] for sample in read_rows(result.output_dir / "samples.jsonl")] == RESPONSES


def test_a_record_keeps_its_version_and_an_older_one_gets_the_default():
    record = Trajectory([5, 6], [-1.0, -2.0], mask=[1, 0], weights_version=3).as_record()
    assert Trajectory.from_record(record, default_version=7).weights_version == 3
    del record["weights_version"]
    assert Trajectory.from_record(record, default_version=7).weights_version == 7
