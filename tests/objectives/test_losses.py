"""Every loss type against its formula, written out here one token at a time: the value and the gradient."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from longstraw import LongStrawConfig
from longstraw.objectives.grpo.losses import LOSS_TYPES, LossInputs, loss_divisor, summed_loss

# Each token's probability over its probability when it was sampled. For both signs of the advantage, tokens and whole
# responses (by their geometric mean) lie below, within and above the clipping range. None is an untrained token.
RATIOS = [
    [1.1, 0.5, 1.25, 6.0, 0.85],
    [0.6, 1.05, None, 1.8, 0.85, 1.4],
    [0.95, 1.15],
    [0.4, 0.9, 0.7],
    [0.3],
    [2.5, 1.3],
    [1.5, 0.7],
]
ADVANTAGES = [1.3, -0.7, 0.4, -1.1, 0.9, -0.5, 0.0]
TOKEN_LIMIT = 9  # more than any response has, so that it cannot be mistaken for the padded width

DEFAULTS = {
    "importance_sampling_level": "token",
    "epsilon": 0.2,
    "epsilon_high": None,
    "delta": None,
    "beta": 0.0,
    "use_bias_correction_kl": True,
    "importance_sampling_correction": False,
    "importance_sampling_clip_max": 3.0,
    "sapo_temperature_pos": 1.0,
    "sapo_temperature_neg": 1.05,
    "vespo_k_pos": 2.0,
    "vespo_lambda_pos": 3.0,
    "vespo_k_neg": 3.0,
    "vespo_lambda_neg": 2.0,
}
OPTIONS = {
    "defaults": {},
    "narrow clip": {"epsilon": 0.12},
    "asymmetric clip": {"epsilon": 0.12, "epsilon_high": 0.28},
    "high ceiling": {"epsilon_high": 1.2},
    "two-sided clip": {"delta": 1.6},
    "KL": {"beta": 0.3},
    "KL without bias correction": {"beta": 0.3, "use_bias_correction_kl": False},
    "sampler correction": {"importance_sampling_correction": True},
    "low sampler cap with KL": {"importance_sampling_correction": True, "importance_sampling_clip_max": 1.2, "beta": 1},
    "sapo temperatures": {"sapo_temperature_pos": 0.6, "sapo_temperature_neg": 2.0},
    "vespo shape": {"vespo_k_pos": 1.5, "vespo_lambda_pos": 0.5, "vespo_k_neg": 0.7, "vespo_lambda_neg": 1.1},
}


def loss_settings(**settings):
    """Return the settings in the form that `summed_loss` and `loss_divisor` take."""
    return LongStrawConfig(max_completion_length=TOKEN_LIMIT, **settings).loss


def make_responses():
    """Return the responses, with their log-probabilities under the policy, old policy, sampler and reference."""
    generator = torch.Generator().manual_seed(0)
    responses = []
    for ratios, advantage in zip(RATIOS, ADVANTAGES, strict=True):
        noise = torch.rand(3, len(ratios), generator=generator)
        old = -4 - noise[0]
        log_ratios = torch.tensor([math.log(ratio or 1) for ratio in ratios])
        response = SimpleNamespace(
            policy=(old + log_ratios).requires_grad_(),
            old=old,
            sampler=old + 1 - 2.5 * noise[1],
            reference=old + noise[2] - 0.5,
            trained=torch.tensor([ratio is not None for ratio in ratios]),
            advantage=advantage,
        )
        responses.append(response)
    return responses


def make_block(responses, settings):
    mask = pad_sequence([response.trained for response in responses], batch_first=True)

    def padded(name):
        return pad_sequence([getattr(response, name) for response in responses], batch_first=True) * mask

    return LossInputs(
        logprobs=padded("policy"),
        old_logprobs=padded("old"),
        sampler_logprobs=padded("sampler") if settings.get("importance_sampling_correction") else None,
        reference_logprobs=padded("reference") if settings.get("beta") else None,
        advantages=torch.tensor([[response.advantage] for response in responses]),
        mask=mask,
    )


def table_loss(responses, settings, block_size):
    """Return the step's loss as the trainer computes it: the blocks' sums over one divisor."""
    total = 0
    for start in range(0, len(responses), block_size):
        block = make_block(responses[start : start + block_size], settings)
        total = total + summed_loss(block, loss_settings(**settings))[0]
    tokens = sum(int(response.trained.sum()) for response in responses)
    return total / loss_divisor(loss_settings(**settings), len(responses), tokens)


def clipped_gain(ratio, advantage, settings):
    """Return PPO's objective, which is flat once the ratio has moved far enough the way the advantage asks."""
    if advantage > 0:
        return advantage * ratio.clamp(max=1 + (settings.epsilon_high or settings.epsilon))
    return advantage * ratio.clamp(min=1 - settings.epsilon, max=settings.delta)


def sapo_gain(ratio, advantage, settings):
    temperature = settings.sapo_temperature_pos if advantage > 0 else settings.sapo_temperature_neg
    return advantage * 4 / temperature / (1 + torch.exp(temperature * (1 - ratio)))


def vespo_weight(response_ratio, advantage, settings):
    if advantage >= 0:
        return response_ratio**settings.vespo_k_pos * math.exp(settings.vespo_lambda_pos * (1 - response_ratio))
    return response_ratio**settings.vespo_k_neg * math.exp(settings.vespo_lambda_neg * (1 - response_ratio))


def formula_token_losses(response, settings):
    """Return the loss of each trained token of one response, in float64."""
    logprobs = response.policy[response.trained].double()
    probability = logprobs.exp()
    old = response.old[response.trained].double().exp()
    advantage = response.advantage

    token_ratio = probability / old
    ratio = token_ratio
    if settings.importance_sampling_level == "sequence":
        ratio = (token_ratio.prod() ** (1 / len(old))).expand(len(old))
    correction = torch.ones_like(old)
    if settings.importance_sampling_correction:
        sampler = response.sampler[response.trained].double().exp()
        correction = (old / sampler).clamp(max=settings.importance_sampling_clip_max)

    if settings.loss_type == "cispo":
        gain = correction * ratio.detach().clamp(max=settings.epsilon_high or 5) * advantage * logprobs
    elif settings.loss_type == "sapo":
        gain = correction * sapo_gain(ratio, advantage, settings)
    elif settings.loss_type == "vespo":
        gain = vespo_weight((token_ratio * correction).prod().item(), advantage, settings) * advantage * logprobs
    else:
        gain = correction * clipped_gain(ratio, advantage, settings)

    to_reference = response.reference[response.trained].double().exp() / probability
    kl = to_reference - to_reference.log() - 1
    if settings.use_bias_correction_kl:
        kl = kl * token_ratio
    return settings.beta * kl - gain


def mean_of_tokens(losses):
    return torch.cat(losses).mean()


def mean_of_response_means(losses):
    return torch.stack([own.mean() for own in losses]).mean()


def mean_of_response_sums(losses):
    return torch.stack([own.sum() for own in losses]).mean()


def mean_over_the_token_limit(losses):
    return mean_of_response_sums(losses) / TOKEN_LIMIT


REDUCTIONS = {
    "dapo": mean_of_tokens,
    "bnpo": mean_of_tokens,
    "cispo": mean_of_tokens,
    "vespo": mean_of_tokens,
    "grpo": mean_of_response_means,
    "sapo": mean_of_response_means,
    "luspo": mean_of_response_sums,
    "dr_grpo": mean_over_the_token_limit,
}


def formula_loss(responses, settings):
    settings = SimpleNamespace(**{**DEFAULTS, **settings})
    return REDUCTIONS[settings.loss_type]([formula_token_losses(response, settings) for response in responses])


def value_and_gradient(loss, responses):
    gradients = torch.autograd.grad(loss, [response.policy for response in responses])
    return [loss.item(), *torch.cat(gradients).tolist()]


def test_every_loss_type_has_a_formula():
    assert REDUCTIONS.keys() == LOSS_TYPES.keys()


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("loss_type", REDUCTIONS)
def test_the_loss_and_its_gradient_equal_the_formula_for_any_blocks(loss_type, level, options):
    settings = {"loss_type": loss_type, "importance_sampling_level": level, **OPTIONS[options]}
    responses = make_responses()
    wanted = value_and_gradient(formula_loss(responses, settings), responses)
    for block_size in (len(responses), 3):
        found = value_and_gradient(table_loss(responses, settings, block_size), responses)
        assert found == pytest.approx(wanted, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize(
    ("loss_type", "divisor"),
    {"dapo": 20, "bnpo": 20, "cispo": 20, "vespo": 20, "grpo": 6, "sapo": 6, "luspo": 6, "dr_grpo": 54}.items(),
)
def test_the_divisor_for_six_responses_of_twenty_tokens_and_for_none(loss_type, divisor):
    settings = loss_settings(loss_type=loss_type)
    assert loss_divisor(settings, 6, 20) == divisor
    assert loss_divisor(settings, 0, 0) == 1


@pytest.mark.parametrize(
    ("loss_type", "metric", "ratios"),
    [
        ("dapo", "clip_ratio/low_mean", [0.6, 0.4, 0.7]),
        ("dapo", "clip_ratio/high_mean", [1.25, 6.0]),
        ("dapo", "clip_ratio/region_mean", [1.25, 6.0, 0.6, 0.4, 0.7]),
        ("cispo", "cispo_clip_ratio", [6.0]),
    ],
    ids=["low", "high", "region", "cispo"],
)
def test_a_token_counts_as_clipped_only_on_the_side_that_its_advantage_favours(loss_type, metric, ratios):
    block = make_block(make_responses(), {})
    _, statistics = summed_loss(block, loss_settings(loss_type=loss_type))
    clipped = (block.logprobs - block.old_logprobs).exp()[statistics[metric] & block.mask]
    assert clipped.tolist() == pytest.approx(ratios, rel=1e-5)
