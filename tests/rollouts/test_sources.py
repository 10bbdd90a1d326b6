"""A new rollout source is one class and one row of the table."""

import pytest
import torch

from longstraw.data.trajectory import Trajectory
from longstraw.rollouts import registry
from longstraw.rollouts.source import RolloutSource
from tests.tiny import read_rows, relative_error, stock_logprobs, tiny_model, tiny_tokenizer, write_rows

RESPONSES = [[5, 6, 7], [9, 10], [11, 12, 13, 14], [15]]
MASKS = [[1, 0, 1], [1, 1], [0, 1, 1, 1], [1]]
LOGPROB_GAP = 0.4  # by which the sampler finds each token less likely than the trainer does


def length(completion_ids):
    return [float(len(ids)) for ids in completion_ids]


@pytest.mark.parametrize(("weights_version", "importance_weight"), [(0, 1.0), (None, torch.e**LOGPROB_GAP)])
def test_a_new_source_is_scored_masked_and_corrected_if_its_weights_are_not_the_trainers(
    train, step_gradients, tmp_path, monkeypatch, weights_version, importance_weight
):
    model = tiny_model()
    prompt = torch.tensor(tiny_tokenizer()("Go on").input_ids)
    logprobs = [stock_logprobs(model, prompt, torch.tensor(ids)) for ids in RESPONSES]

    class Scripted(RolloutSource):
        needs_pages = False
        is_journalled = True

        @staticmethod
        def accepts(config, example):
            return True

        def begin(self, step, examples):
            self.weights_version = weights_version

        def generate(self, requests):
            group = []
            for ids, mask, own in zip(RESPONSES, MASKS, logprobs, strict=True):
                group.append(Trajectory(ids, (own - LOGPROB_GAP).tolist(), False, mask, self.weights_version))
            return dict.fromkeys(requests, group)

    rewards = torch.tensor(length(RESPONSES))
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    trained_tokens = sum(map(sum, MASKS))
    for own, mask, advantage in zip(logprobs, MASKS, advantages, strict=True):
        (-importance_weight * advantage * (own * torch.tensor(mask)).sum() / trained_tokens).backward()
    weights = sorted(model.parameters(), key=lambda weight: weight.ndim < 2)
    wanted = torch.cat([weight.grad.flatten().double() for weight in weights])
    model.zero_grad()

    monkeypatch.setitem(registry.SOURCES, "local", Scripted)
    rows = write_rows(tmp_path / "one.jsonl", [{"prompt": "Go on"}])
    _, result = train(length, model, train_data=rows, lora_rank=0, num_steps=1, max_grad_norm=0)
    assert relative_error(step_gradients[0], wanted) < 1e-4
    assert [sample["completion_ids"] for sample in read_rows(result.output_dir / "samples.jsonl")] == RESPONSES
