"""The gradient at 262,144 tokens, where autograd cannot follow: in two chunk sizes and two tiers, and against a
finite difference of the loss along it."""

from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from transformers import AutoTokenizer

import longstraw
from benchmarks.harness.command import english, print_row, require
from benchmarks.harness.models import random_model
from benchmarks.harness.steps import MODEL
from longstraw.models.targets import add_lora

TOKENS, RESPONSES, RESPONSE_TOKENS = 262_144, 4, 8
CHUNK_SIZES, TIERS = (512, 1000), {"in memory": None, "on disk": 0.003}
STEP = 0.02  # the length of the move in the weights
MOST_GAP, MOST_SLOPE_ERROR = 1e-4, 1e-3


@torch.no_grad()
def lasting_model() -> Any:
    """With LoRA's B at 0 half of the gradient is 0, and at the stock decay a recurrent state is soon forgotten."""
    model = add_lora(random_model("hybrid-4"), 16, 32, False).eval()
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.normal_(std=0.02)
        elif name.endswith("A_log"):
            weight.uniform_(0.005, 0.05).log_()
    return model


class Problem:
    def __init__(self) -> None:
        self.model = lasting_model()
        self.weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        ids = AutoTokenizer.from_pretrained(MODEL)(english(TOKENS + 100), verbose=False).input_ids
        self.prompt = ids[:TOKENS]
        self.responses = torch.tensor(ids[TOKENS : TOKENS + RESPONSES * RESPONSE_TOKENS]).view(RESPONSES, -1)
        self.advantages = torch.linspace(-1, 1, RESPONSES, dtype=torch.float64)

    def gradient(self, **options: Any) -> Tensor:
        self.model.zero_grad()
        with longstraw.read(self.model, self.prompt, **options) as prompt:
            self._loss(prompt).backward()
            prompt.backward()
        assert (prompt.usage.peak_bytes["disk"] > 0) == bool(options.get("capsule_ratio"))
        return parameters_to_vector(weight.grad for weight in self.weights).double()

    def slope(self, direction: Tensor) -> float:
        """From forward passes only. A central difference errs as the square of its step, so two of them cancel that."""
        return (4 * self._difference(direction, STEP / 2) - self._difference(direction, STEP)) / 3

    @torch.no_grad()
    def _difference(self, direction: Tensor, step: float) -> float:
        start, losses = parameters_to_vector(self.weights), []
        for sign in (1, -1):
            vector_to_parameters(start + sign * step * direction.float(), self.weights)
            with longstraw.read(self.model, self.prompt, gradient="detached") as prompt:
                losses.append(self._loss(prompt).item())
        vector_to_parameters(start, self.weights)
        return (losses[0] - losses[1]) / (2 * step)

    def _loss(self, prompt: longstraw.Prompt) -> Tensor:
        return -prompt.replay(list(self.responses)).logprobs.double().sum(1) @ self.advantages


def main() -> None:
    problem = Problem()
    gradients = {
        f"Chunks of {chunk_size:,}, {tier}": problem.gradient(chunk_size=chunk_size, capsule_ratio=TIERS[tier])
        for chunk_size, tier in product(CHUNK_SIZES, TIERS)
    }
    first = next(iter(gradients.values()))
    gradients["`detached`, as a control"] = problem.gradient(gradient="detached")
    direction = first / first.norm()
    slope = problem.slope(direction)

    print_row("Gradient", "Relative gap to the first", "Its slope against the finite difference", header=True)
    errors = []
    for name, gradient in gradients.items():
        errors.append((float((gradient - first).norm() / first.norm()), abs(float(gradient @ direction) / slope - 1)))
        print_row(name, *(f"{error:.1e}" for error in errors[-1]))
    *exact, control = errors
    require(
        {
            "the exact gradients agree": all(gap <= MOST_GAP for gap, _ in exact),
            "the finite difference confirms them": all(error <= MOST_SLOPE_ERROR for _, error in exact),
            "the finite difference rejects the control": control[1] > 10 * MOST_SLOPE_ERROR,
        }
    )


if __name__ == "__main__":
    main()
