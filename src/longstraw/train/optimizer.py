"""AdamW in fp32, with clipping, loss scaling, a moving average and a guard against non-finite steps."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from longstraw.config.views import OptimizerSettings
from longstraw.errors import UserError
from longstraw.parallel.groups import RankGroup
from longstraw.parallel.shards import as_shard, gather_on_rank0, is_shard, local_gradient, local_tensor

# A skipped step can cost an hour, so the scale starts lower than torch's default and falls faster.
_LOSS_SCALING: dict[str, Any] = {"init_scale": 2.0**12, "backoff_factor": 1 / 8, "growth_interval": 200}
# A weight's moments share one tensor, because the time to write a checkpoint grows with the number of tensors.
_MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    """Updates a model's trained weights. Call `close` when the run ends.

    A 16-bit weight gets an fp32 master weight, because in bf16 an update at a rate of 1e-6 would round away. Each rank
    updates its own rows of a sharded weight. All ranks make the same update to every other weight.
    """

    def __init__(
        self,
        model: nn.Module,
        settings: OptimizerSettings,
        master_weights: dict[str, Tensor] | None = None,
        world_group: RankGroup | None = None,
    ) -> None:
        """`master_weights` has the fp32 values to start from, by name, and receives the last ones on `close`."""
        self._settings = settings
        self._stored_masters = {} if master_weights is None else master_weights
        self._world_group = world_group or RankGroup()
        self._names = {parameter: name for name, parameter in model.named_parameters()}
        self._embeddings = {self._names[parameter] for parameter in _trained_embeddings(model)}
        if settings.embedding_epochs is not None and not self._embeddings:
            raise UserError(
                "embedding_epochs is set, but no embedding is trained here. Unset it, or set lora_rank to 0."
            )

        self.shards: dict[str, Any] = {}  # the trained parameters that are sharded, by name
        self._masters: dict[nn.Parameter, nn.Parameter] = {}
        self._weights: dict[str, nn.Parameter] = {}  # what AdamW updates: a master weight, or the parameter itself
        self._hooks: list[Any] = []
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        for parameter in parameters:
            self._add_parameter(parameter)

        self._averages: dict[str, Tensor] = {}
        if settings.ema_decay:
            self._averages = {name: weight.detach().clone() for name, weight in self._weights.items()}
        self._uses_average = False
        self._references: dict[str, Tensor] = {}
        self._steps = 0  # those that were skipped too

        self._device = parameters[0].device
        self._adamw = _create_adamw(list(self._weights.values()), settings)
        self._scaler = torch.amp.GradScaler(self._device.type, enabled=settings.dtype == "float16", **_LOSS_SCALING)
        self._skipped = 0
        self._skipped_in_a_row = 0
        model.zero_grad()
        self._moments = self._allocate_state()

    @property
    def loss_scale(self) -> float:
        """Return the factor by which the loss must be multiplied before its backward pass."""
        return self._scaler.scale(torch.ones((), device=self._device)).item()

    def synchronize(self, reference: nn.Module) -> None:
        """From now on, move this copy of the model towards it as `sync_ref_model` says, and save it with the state."""
        copies = dict(reference.named_parameters())
        self._references = {name: local_tensor(copies[name]) for name in self._weights}

    def step(self, learning_rate: float, gradient_factor: float, epoch: float = 0) -> dict[str, float | None]:
        """Update the weights unless the gradient is not finite, clear the gradient, and return the metrics.

        The gradient is first multiplied by `gradient_factor`. `epoch` is the number of epochs before this step.
        """
        scaler_metrics = {"loss_scale": self.loss_scale} if self._scaler.is_enabled() else {}
        for weight in self._weights.values():
            if weight.grad is None:  # with no backward pass the gradient is zero, and momentum still moves the weights
                weight.grad = torch.zeros_like(weight)
            if gradient_factor != 1:
                weight.grad.mul_(gradient_factor)

        frozen_gradients = {weight: weight.grad for weight in self._frozen_weights(epoch)}
        for weight in frozen_gradients:
            weight.grad = None  # so that neither momentum nor weight decay moves it
        norm = self._reduce_and_clip_gradient()
        if math.isfinite(norm):
            self._update(learning_rate)
            self._skipped_in_a_row = 0
        else:
            self._skipped += 1
            self._skipped_in_a_row += 1
        for weight, gradient in frozen_gradients.items():
            weight.grad = gradient

        self._steps += 1
        if self._steps % self._settings.ref_model_sync_steps == 0:
            self._move_references()
        self._scaler.update()
        self.clear_gradient()
        return {"grad_norm": norm, "learning_rate": learning_rate, "skipped_steps": self._skipped, **scaler_metrics}

    def weights(self) -> list[Tensor]:
        """Return this rank's trained weights, in full precision."""
        return list(self._weights.values())

    def gradients(self) -> dict[str, Tensor]:
        """Return the live tensors in which this rank sums its part of the gradient, by the weight's name."""
        return {name: weight.grad for name, weight in self._weights.items() if weight.grad is not None}

    def clear_gradient(self) -> None:
        self._adamw.zero_grad(set_to_none=False)
        for parameter in self._masters:
            parameter.grad = None

    def require_progress(self) -> None:
        """Raise if too many steps in a row were skipped, or all of the run's steps were."""
        limit = min(self._settings.max_skipped_steps, self._settings.num_steps or math.inf)
        if self._skipped_in_a_row >= limit:
            raise UserError(
                f"The gradient was not finite {self._skipped_in_a_row} steps in a row, and none of them was applied. "
                "Try dtype bfloat16 or float32, a lower learning_rate, or smaller rewards."
            )

    @torch.no_grad()
    def use_average(self, is_used: bool) -> None:
        """Put the moving average in the model, or the weights back. The two change places, so no copy is kept."""
        if is_used == self._uses_average:
            return
        for name, average in self._averages.items():
            weight = self._weights[name].clone()
            self._weights[name].copy_(average)
            average.copy_(weight)
        self._uses_average = is_used
        self._copy_masters_to_model()

    def full_precision_state(self, model: nn.Module, is_averaged: bool = False) -> dict[str, Tensor]:
        """Return the model's state dict, with master weights in place of 16-bit ones and without sharded weights."""
        trained = self._averages if is_averaged else self._weights
        state = {}
        for key, tensor in model.state_dict(keep_vars=True).items():
            if not is_shard(tensor):
                name = self._names.get(tensor, "")  # tied weights have several keys, and one name
                state[key] = trained.get(name, tensor).detach()
        return state

    def gather_shards(self, model: nn.Module, is_averaged: bool) -> dict[str, Tensor]:
        """Gather the trained sharded weights into rank 0's host memory. All ranks must call this together."""
        trained = self._averages if is_averaged else self._weights
        gathered = {}
        for name, parameter in self.shards.items():
            gathered[parameter] = gather_on_rank0(trained[name], len(parameter), self._world_group)
        parameters = model.named_parameters(remove_duplicate=False)
        return {key: gathered[parameter] for key, parameter in parameters if parameter in gathered}

    def tensors(self, shards_only: bool = False) -> dict[str, dict[str, Tensor]]:
        """Return the fp32 weights, their moments and averages, and any moving reference, by kind and then by name.

        These are the live tensors and not copies. Only `step` and `use_average` change them.
        """
        kinds: dict[str, Mapping[str, Tensor]] = {"weight": self._weights, "moments": self._moments}
        if self._averages:
            kinds["average"] = self._averages
        if self._references:
            kinds["reference"] = self._references
        names = self.shards if shards_only else self._weights
        tensors = {}
        for kind, local in kinds.items():
            tensors[kind] = {name: self._as_global_tensor(name, local[name]) for name in names}
        return tensors

    @torch.no_grad()
    def broadcast_from_rank0(self) -> None:
        """Set every tensor that is not sharded to rank 0's value. All ranks must call this together."""
        if self._world_group.size > 1:
            replicated: list[Tensor] = []
            for tensors in self.tensors().values():
                replicated += [tensor for tensor in tensors.values() if not is_shard(tensor)]
            self._world_group.broadcast(replicated)
        self._copy_masters_to_model()

    def state(self) -> dict[str, Any]:
        """Return the state that is not in `tensors`, as JSON."""
        updates = torch.stack([state["step"] for state in self._adamw.state.values()]).max()
        return {
            "updates": int(updates),
            "skipped": self._skipped,
            "skipped_in_a_row": self._skipped_in_a_row,
            "loss_scaler": self._scaler.state_dict(),
        }

    @torch.no_grad()
    def restore(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved `state`. Load the saved values into `tensors` first."""
        for weight in self._weights.values():
            self._adamw.state[weight]["step"].fill_(state["updates"])
        self._skipped = state["skipped"]
        self._steps = state["updates"] + self._skipped
        self._skipped_in_a_row = state["skipped_in_a_row"]
        self._scaler.load_state_dict(state["loss_scaler"])
        self.broadcast_from_rank0()

    def close(self) -> None:
        """Remove the hooks and the gradients, and store the master weights for a later run."""
        for hook in self._hooks:
            hook.remove()
        for weight in self._weights.values():
            weight.grad = None
        for parameter, master in self._masters.items():
            if not is_shard(parameter):
                self._stored_masters[self._names[parameter]] = master.detach().cpu()

    def _add_parameter(self, parameter: nn.Parameter) -> None:
        name = self._names[parameter]
        if parameter.element_size() >= 4 and not is_shard(parameter):
            self._weights[name] = parameter
            return
        master = nn.Parameter(self._initial_master(parameter))
        self._masters[parameter] = master
        self._weights[name] = master
        if is_shard(parameter):
            self.shards[name] = parameter
        else:
            self._hooks.append(parameter.register_post_accumulate_grad_hook(partial(_move_gradient, master)))

    def _initial_master(self, parameter: nn.Parameter) -> Tensor:
        stored = self._stored_masters.pop(self._names[parameter], None)
        local = local_tensor(parameter)
        if stored is not None and stored.to(local).equal(local):  # the user may have changed the model since
            return stored.to(local.device, copy=True)
        return local.detach().float()

    def _allocate_state(self) -> dict[str, Tensor]:
        """Allocate the gradients and moments now, so that what fits in the first step fits in every step.

        Returns the tensor of moments of each weight.
        """
        moments = {name: weight.new_zeros(len(_MOMENTS), *weight.shape) for name, weight in self._weights.items()}
        for name, weight in self._weights.items():
            gradient = local_gradient(self.shards[name]) if name in self.shards else torch.zeros_like(weight)
            weight.grad = gradient
            state = {"step": torch.zeros((), device=weight.device)}
            for key, moment in zip(_MOMENTS, moments[name], strict=True):
                state[key] = moment.as_strided(weight.shape, gradient.stride())
            self._adamw.state[weight] = state
        return moments

    def _frozen_weights(self, epoch: float) -> list[nn.Parameter]:
        """Return the embeddings once `embedding_epochs` have passed."""
        if self._settings.embedding_epochs is None or epoch < self._settings.embedding_epochs:
            return []
        return [self._weights[name] for name in self._embeddings]

    def _as_global_tensor(self, name: str, local: Tensor) -> Tensor:
        """Wrap this rank's rows of a sharded weight, or of its moments, in a DTensor. Other tensors are whole."""
        shard = self.shards.get(name)
        if shard is None:
            return local.detach()
        axis = local.ndim - shard.ndim  # the moments have one more leading axis
        return as_shard(local.detach(), shard.device_mesh, (*local.shape[:axis], *shard.shape), axis)

    def _reduce_and_clip_gradient(self) -> float:
        """Sum the gradient over the ranks, unscale it and clip it. Returns its norm before clipping."""
        replicated: list[Tensor] = []
        sharded: list[Tensor] = []  # these were summed during the backward pass
        for name, weight in self._weights.items():
            if weight.grad is None:
                continue
            if name in self.shards:
                sharded.append(weight.grad)
            else:
                replicated.append(weight.grad)
        self._world_group.all_reduce(replicated)

        if sharded:  # if the loss scale falls on one rank, it must fall on all
            is_finite_here = nn.utils.get_total_norm(sharded, math.inf).isfinite().float()
            is_finite = self._world_group.all_gather(is_finite_here).all()
            sharded[0].mul_(torch.where(is_finite, 1.0, math.nan))
        self._scaler.unscale_(self._adamw)

        norm = nn.utils.get_total_norm(replicated)
        if sharded:
            sharded_norm = self._world_group.all_gather(nn.utils.get_total_norm(sharded)).norm()
            norm = torch.hypot(norm.to(self._device), sharded_norm)
        nn.utils.clip_grads_with_norm_(list(self._weights.values()), self._settings.max_grad_norm or math.inf, norm)
        norm_value = norm.item()
        self._world_group.check()
        return norm_value

    @torch.no_grad()
    def _update(self, learning_rate: float) -> None:
        for group in self._adamw.param_groups:
            group["lr"] = learning_rate
        self._adamw.step()
        for name, average in self._averages.items():
            average.lerp_(self._weights[name], 1 - (self._settings.ema_decay or 0))
        self._copy_masters_to_model()

    @torch.no_grad()
    def _move_references(self) -> None:
        for name, reference in self._references.items():
            reference.copy_(reference.float().lerp(self._weights[name], self._settings.ref_model_mixup_alpha))

    def _copy_masters_to_model(self) -> None:
        for parameter, master in self._masters.items():
            local_tensor(parameter).copy_(master)


def _create_adamw(weights: list[nn.Parameter], settings: OptimizerSettings) -> torch.optim.AdamW:
    """Return AdamW with weight decay on matrices only, and so not on biases and norms."""
    groups = [
        {"params": [weight for weight in weights if weight.ndim >= 2], "weight_decay": settings.weight_decay},
        {"params": [weight for weight in weights if weight.ndim < 2], "weight_decay": 0.0},
    ]
    betas = (settings.adam_beta1, settings.adam_beta2)
    return torch.optim.AdamW(groups, betas=betas, eps=settings.adam_epsilon, fused=True)


def _trained_embeddings(model: nn.Module) -> list[Any]:
    tables = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
    return [table for table in tables if table.requires_grad]


def _move_gradient(master: nn.Parameter, parameter: Tensor) -> None:
    """Add a 16-bit parameter's gradient to its master weight's, so that gradients accumulate in fp32."""
    if parameter.grad is None:  # a long response's sweep has moved it already
        return
    if master.grad is None:
        master.grad = parameter.grad.float()
    else:
        master.grad.add_(parameter.grad)
    parameter.grad = None
