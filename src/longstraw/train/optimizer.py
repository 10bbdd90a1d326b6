"""AdamW on fp32 weights and gradients, with clipping, loss scaling and a guard against non-finite steps."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from longstraw.config.settings import LongStrawConfig
from longstraw.errors import UserError
from longstraw.parallel.shards import as_shard, gradient_of, held, is_shard, on_leader
from longstraw.parallel.team import Team

# A skipped step can cost an hour, so the scale starts lower than torch's default and falls faster.
_LOSS_SCALING: dict[str, Any] = {"init_scale": 2.0**12, "backoff_factor": 1 / 8, "growth_interval": 200}
_MOMENTS = ("exp_avg", "exp_avg_sq")  # a weight has them in one tensor, as a checkpoint's time goes by the count


class Optimizer:
    """A trained 16-bit weight gets an fp32 master: in bf16, an update at a rate of 1e-6 would round away.

    Of a weight that is spread, each rank updates its own rows. All ranks update every other weight alike.
    """

    def __init__(
        self,
        model: nn.Module,
        config: LongStrawConfig,
        unrounded: dict[str, Tensor] | None = None,
        everyone: Team | None = None,
    ) -> None:
        """`unrounded` has fp32 values for masters to start from, by name, and gets their last values on `close`."""
        self._config, self._unrounded = config, {} if unrounded is None else unrounded
        self._everyone, self._names = everyone or Team(), {p: name for name, p in model.named_parameters()}
        trained = [p for p in model.parameters() if p.requires_grad]
        self.shards: dict[str, Any] = {self._names[p]: p for p in trained if is_shard(p)}
        self._masters = {p: nn.Parameter(self._first_value(p)) for p in trained if p.element_size() < 4 or is_shard(p)}
        self._hooks = [
            p.register_post_accumulate_grad_hook(partial(_move_gradient, m))
            for p, m in self._masters.items()
            if not is_shard(p)
        ]
        self._trained = {self._names[p]: self._masters.get(p, p) for p in trained}
        self._weights = list(self._trained.values())
        groups = [
            {"params": [w for w in self._weights if w.ndim >= 2], "weight_decay": config.weight_decay},
            {"params": [w for w in self._weights if w.ndim < 2], "weight_decay": 0.0},
        ]
        betas = (config.adam_beta1, config.adam_beta2)
        self._adamw = torch.optim.AdamW(groups, betas=betas, eps=config.adam_epsilon, fused=True)
        self._device = trained[0].device
        self._scaler = torch.amp.GradScaler(self._device.type, enabled=config.dtype == "float16", **_LOSS_SCALING)
        self._skipped = self._skipped_in_a_row = 0
        model.zero_grad()
        # All that later steps need is taken now: what fits in the first step fits in every one.
        self._moments = {name: weight.new_zeros(len(_MOMENTS), *weight.shape) for name, weight in self._trained.items()}
        for name, weight in self._trained.items():
            weight.grad = gradient_of(self.shards[name]) if name in self.shards else torch.zeros_like(weight)
            alike = (flat.as_strided(weight.shape, weight.grad.stride()) for flat in self._moments[name])
            moments = dict(zip(_MOMENTS, alike, strict=True))
            self._adamw.state[weight] = {"step": torch.zeros((), device=weight.device), **moments}

    @property
    def loss_scale(self) -> float:
        return self._scaler.scale(torch.ones((), device=self._device)).item()

    def step(self, learning_rate: float, gradient_factor: float) -> dict[str, float | None]:
        """Update the weights, unless the gradient is not finite, and clear it."""
        metrics: dict[str, float | None] = {"loss_scale": self.loss_scale} if self._scaler.is_enabled() else {}
        for weight in self._weights:
            # A step with no backward pass has a gradient of zero, and momentum still moves the weights.
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.mul_(gradient_factor)
        norm = self._summed_and_clipped()
        if math.isfinite(norm):
            self._update(learning_rate)
            self._skipped_in_a_row = 0
        else:
            self._skipped += 1
            self._skipped_in_a_row += 1
        self._scaler.update()
        self.clear_gradient()
        return {"grad_norm": norm, "learning_rate": learning_rate, "skipped_steps": self._skipped, **metrics}

    def clear_gradient(self) -> None:
        self._adamw.zero_grad(set_to_none=False)
        for parameter in self._masters:
            parameter.grad = None

    def require_progress(self) -> None:
        if self._skipped_in_a_row >= min(self._config.max_skipped_steps, self._config.num_steps or math.inf):
            raise UserError(
                f"The gradient was not finite {self._skipped_in_a_row} steps in a row, and none of them was applied. "
                "Try dtype bfloat16 or float32, a lower learning_rate, or smaller rewards."
            )

    def full_precision_state(self, model: nn.Module) -> dict[str, Tensor]:
        """The model's state dict with each master in place of its rounded copy, and without the spread weights."""
        state = model.state_dict(keep_vars=True).items()
        return {name: self._masters.get(tensor, tensor).detach() for name, tensor in state if not is_shard(tensor)}

    def gathered(self, model: nn.Module) -> dict[str, Tensor]:
        """The trained ones of those, whole and in host memory. All ranks call this, and only the leader gets them."""
        whole = {p: on_leader(self._masters[p], len(p), self._everyone) for p in self.shards.values()}
        return {name: whole[p] for name, p in model.named_parameters(remove_duplicate=False) if p in whole}

    def tensors(self, shards_only: bool = False) -> dict[str, dict[str, Tensor]]:
        """The trained weights in fp32 and their moments, by name and not copied. Only `step` changes them."""
        names = self.shards if shards_only else self._trained
        weights, moments = {n: self._trained[n].detach() for n in names}, {n: self._moments[n] for n in names}
        for name, shard in self.shards.items():
            weights[name] = as_shard(weights[name], shard.device_mesh, shard.shape)
            moments[name] = as_shard(moments[name], shard.device_mesh, (len(_MOMENTS), *shard.shape), axis=1)
        return {"weight": weights, "moments": moments}

    @torch.no_grad()
    def align(self) -> None:
        """All ranks take the leader's values of what is not spread."""
        if self._everyone.size > 1:
            self._everyone.copy_first([t for own in self.tensors().values() for t in own.values() if not is_shard(t)])
        self._round_masters()

    def state(self) -> dict[str, Any]:
        """All but `tensors`, as JSON."""
        return {
            "updates": int(self._adamw.state[self._weights[0]]["step"].item()),
            "skipped": self._skipped,
            "skipped_in_a_row": self._skipped_in_a_row,
            "loss_scaler": self._scaler.state_dict(),
        }

    @torch.no_grad()
    def restore(self, state: Mapping[str, Any]) -> None:
        """Once `tensors` have been filled."""
        for weight in self._weights:
            self._adamw.state[weight]["step"].fill_(state["updates"])
        self._skipped, self._skipped_in_a_row = state["skipped"], state["skipped_in_a_row"]
        self._scaler.load_state_dict(state["loss_scaler"])
        self.align()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._adamw.zero_grad()
        self._unrounded |= {
            self._names[p]: master.detach().cpu() for p, master in self._masters.items() if not is_shard(p)
        }

    def _first_value(self, parameter: nn.Parameter) -> Tensor:
        known, own = self._unrounded.pop(self._names[parameter], None), held(parameter)
        if known is not None and known.to(own).equal(own):  # its owner may have changed it since
            return known.to(own.device, copy=True)
        return own.detach().float()

    def _summed_and_clipped(self) -> float:
        """Returns the norm before clipping. The gradient of a spread weight has been summed as it was made."""
        gradients: dict[str, Any] = {name: weight.grad for name, weight in self._trained.items()}
        own = [gradients.pop(name) for name in self.shards]
        self._everyone.add_up(list(gradients.values()))
        if own:  # the loss scale must fall on all ranks if it does on one
            is_finite = self._everyone.stack(nn.utils.get_total_norm(own, math.inf).isfinite().float()).all()
            own[0].mul_(torch.where(is_finite, 1.0, math.nan))
        self._scaler.unscale_(self._adamw)
        norm = nn.utils.get_total_norm(gradients.values())
        if own:
            norm = torch.hypot(norm.to(self._device), self._everyone.stack(nn.utils.get_total_norm(own)).norm())
        nn.utils.clip_grads_with_norm_(self._weights, self._config.max_grad_norm or math.inf, norm)
        return norm.item()

    @torch.no_grad()
    def _update(self, learning_rate: float) -> None:
        for group in self._adamw.param_groups:
            group["lr"] = learning_rate
        self._adamw.step()
        self._round_masters()

    def _round_masters(self) -> None:
        for parameter, master in self._masters.items():
            held(parameter).copy_(master)


def _move_gradient(master: nn.Parameter, parameter: Tensor) -> None:
    if parameter.grad is None:  # a long response's sweep has moved it already
        return
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None
