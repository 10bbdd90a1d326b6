"""AdamW in fp32, with clipping, loss scaling, a moving average and a guard against non-finite steps."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from longstraw.config.settings import LongStrawConfig
from longstraw.errors import UserError
from longstraw.parallel.groups import RankGroup
from longstraw.parallel.shards import as_shard, gather_on_rank0, is_shard, local_gradient, local_tensor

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
        master_weights: dict[str, Tensor] | None = None,
        world_group: RankGroup | None = None,
    ) -> None:
        """`master_weights` has the fp32 values to start from, by name, and gets the last ones on `close`."""
        self._config, self._master_weights = config, {} if master_weights is None else master_weights
        self._world_group, self._names = world_group or RankGroup(), {p: name for name, p in model.named_parameters()}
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
        tables: Any = (module.weight for module in model.modules() if isinstance(module, nn.Embedding))
        self._embeddings = {self._names[p] for p in tables if p.requires_grad}
        if config.embedding_epochs is not None and not self._embeddings:
            self.close()
            raise UserError(
                "embedding_epochs is set, but no embedding is trained here. Unset it, or set lora_rank to 0."
            )
        self._averages = {name: w.detach().clone() for name, w in self._trained.items()} if config.ema_decay else {}
        self._is_averaged = False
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
            weight.grad = local_gradient(self.shards[name]) if name in self.shards else torch.zeros_like(weight)
            alike = (flat.as_strided(weight.shape, weight.grad.stride()) for flat in self._moments[name])
            moments = dict(zip(_MOMENTS, alike, strict=True))
            self._adamw.state[weight] = {"step": torch.zeros((), device=weight.device), **moments}

    @property
    def loss_scale(self) -> float:
        return self._scaler.scale(torch.ones((), device=self._device)).item()

    def step(self, learning_rate: float, gradient_factor: float, epoch: float = 0) -> dict[str, float | None]:
        """Update the weights, unless the gradient is not finite, and clear it. So many passes came before this step."""
        metrics: dict[str, float | None] = {"loss_scale": self.loss_scale} if self._scaler.is_enabled() else {}
        for weight in self._weights:
            # A step with no backward pass has a gradient of zero, and momentum still moves the weights.
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            if gradient_factor != 1:
                weight.grad.mul_(gradient_factor)
        freezes = self._config.embedding_epochs is not None and epoch >= self._config.embedding_epochs
        frozen = {weight: weight.grad for name, weight in self._trained.items() if freezes and name in self._embeddings}
        for weight in frozen:  # so that neither momentum nor decay moves it
            weight.grad = None
        norm = self._summed_and_clipped()
        if math.isfinite(norm):
            self._update(learning_rate)
            self._skipped_in_a_row = 0
        else:
            self._skipped += 1
            self._skipped_in_a_row += 1
        for weight, gradient in frozen.items():
            weight.grad = gradient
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

    @torch.no_grad()
    def use_average(self, is_used: bool) -> None:
        """The weights and their averages change places, if need be."""
        if is_used != self._is_averaged:
            for name, average in self._averages.items():
                own = self._trained[name].clone()
                self._trained[name].copy_(average)
                average.copy_(own)
            self._is_averaged = is_used
            self._round_masters()

    def full_precision_state(self, model: nn.Module, is_averaged: bool = False) -> dict[str, Tensor]:
        """The model's state dict with each master in place of its rounded copy, and without the spread weights."""
        state, values = model.state_dict(keep_vars=True).items(), self._averages if is_averaged else self._trained
        return {name: values.get(self._names.get(p, ""), p).detach() for name, p in state if not is_shard(p)}

    def gathered(self, model: nn.Module, is_averaged: bool) -> dict[str, Tensor]:
        """The trained ones of those, whole and in host memory. All ranks call this, and only the leader gets them."""
        values = self._averages if is_averaged else self._trained
        whole = {p: gather_on_rank0(values[name], len(p), self._world_group) for name, p in self.shards.items()}
        return {name: whole[p] for name, p in model.named_parameters(remove_duplicate=False) if p in whole}

    def tensors(self, shards_only: bool = False) -> dict[str, dict[str, Tensor]]:
        """The trained weights in fp32, their moments and averages, by name and not copied. Only `step` changes them."""
        kinds: dict[str, Any] = {"weight": self._trained, "moments": self._moments, "average": self._averages}

        def whole(name: str, own: Tensor) -> Tensor:
            if (shard := self.shards.get(name)) is None:
                return own.detach()
            axis = own.ndim - shard.ndim
            return as_shard(own.detach(), shard.device_mesh, (*own.shape[:axis], *shard.shape), axis)

        names = self.shards if shards_only else self._trained
        return {kind: {name: whole(name, own[name]) for name in names} for kind, own in kinds.items() if own}

    @torch.no_grad()
    def align(self) -> None:
        """All ranks take the leader's values of what is not spread."""
        if self._world_group.size > 1:
            self._world_group.broadcast([t for own in self.tensors().values() for t in own.values() if not is_shard(t)])
        self._round_masters()

    def state(self) -> dict[str, Any]:
        """All but `tensors`, as JSON."""
        return {
            "updates": int(torch.stack([own["step"] for own in self._adamw.state.values()]).max()),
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
        for weight in self._weights:
            weight.grad = None
        self._master_weights |= {
            self._names[p]: master.detach().cpu() for p, master in self._masters.items() if not is_shard(p)
        }

    def _first_value(self, parameter: nn.Parameter) -> Tensor:
        known, own = self._master_weights.pop(self._names[parameter], None), local_tensor(parameter)
        if known is not None and known.to(own).equal(own):  # its owner may have changed it since
            return known.to(own.device, copy=True)
        return own.detach().float()

    def _summed_and_clipped(self) -> float:
        """Returns the norm before clipping. The gradient of a spread weight has been summed as it was made."""
        gradients: dict[str, Any] = {name: w.grad for name, w in self._trained.items() if w.grad is not None}
        own = [gradients.pop(name) for name in self.shards if name in gradients]
        self._world_group.all_reduce(list(gradients.values()))
        if own:  # the loss scale must fall on all ranks if it does on one
            is_finite = self._world_group.all_gather(nn.utils.get_total_norm(own, math.inf).isfinite().float()).all()
            own[0].mul_(torch.where(is_finite, 1.0, math.nan))
        self._scaler.unscale_(self._adamw)
        norm = nn.utils.get_total_norm(gradients.values())
        if own:
            norm = torch.hypot(norm.to(self._device), self._world_group.all_gather(nn.utils.get_total_norm(own)).norm())
        nn.utils.clip_grads_with_norm_(self._weights, self._config.max_grad_norm or math.inf, norm)
        found = norm.item()
        self._world_group.check()
        return found

    @torch.no_grad()
    def _update(self, learning_rate: float) -> None:
        for group in self._adamw.param_groups:
            group["lr"] = learning_rate
        self._adamw.step()
        for name, average in self._averages.items():
            average.lerp_(self._trained[name], 1 - (self._config.ema_decay or 0))
        self._round_masters()

    def _round_masters(self) -> None:
        for parameter, master in self._masters.items():
            local_tensor(parameter).copy_(master)


def _move_gradient(master: nn.Parameter, parameter: Tensor) -> None:
    if parameter.grad is None:  # a long response's sweep has moved it already
        return
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None
