"""Attaching the engine to a model, which must first be shown to give the same gradient with it as without it.

A model is checked when it is first attached, and again whenever its code has changed. Each fused forward is compared
with the module that it would replace, and is dropped if it differs (`models/fused/find.py`). Then the engine as a whole
is compared with plain autograd, and the model is refused if they differ (`agreement.py`).
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from longstraw.engine.verify.agreement import require_agreement
from longstraw.engine.verify.first_pass import observe
from longstraw.engine.verify.miniature import repeated_blocks
from longstraw.errors import UnsupportedModelError
from longstraw.models.attach import AttachedModel
from longstraw.models.code import CodeIndex
from longstraw.models.fused.find import FusedForwards
from longstraw.models.refusal import refuse, refusing_failures
from longstraw.models.support import causal_lm, require_real_weights
from longstraw.parallel.groups import RankGroup
from longstraw.specs.layers import LayerPlan


@dataclass
class _Admission:
    """What is known of a model that has passed the check."""

    fingerprint: list[Hashable]  # identifies the code that was checked
    fused: FusedForwards
    plan: LayerPlan | None = None  # once a real pass has corrected it


# A model is attached again for every prompt that it reads, and is checked only once.
_admissions: WeakKeyDictionary[nn.Module, _Admission] = WeakKeyDictionary()


def attach(model: nn.Module, cp_group: RankGroup | None = None) -> AttachedModel:
    """Return `model` as the engine runs it, or raise `UnsupportedModelError` if it cannot do so exactly.

    The ranks of `cp_group` share the model's spans.
    """
    lm = causal_lm(model)
    admission = _admit(model, lm)
    with refusing_failures("attaching to it"):
        attached = AttachedModel(model, admission.fused)
    admission.fused.warn_once(lm)
    if admission.plan is None:
        with refusing_failures("running it in chunks"), torch.inference_mode(False):
            admission.plan = observe(attached)
    attached.plan = admission.plan
    attached.num_states = len(admission.plan.layers)
    if cp_group is not None:
        attached.cp_group = cp_group
    return attached


def attach_on_all_ranks(model: nn.Module, world_group: RankGroup) -> AttachedModel:
    """Attach for the first time, on all ranks together. Either all accept the model, or all refuse it.

    Each rank checks its own copy alone, and the verdicts are exchanged before any pass that gathers sharded weights.
    """
    if world_group.size == 1:
        return attach(model)
    refusal, changed = None, []
    try:
        lm = causal_lm(model)
        changed = _admit(model, lm).fused.changed_modules(lm)
    except UnsupportedModelError as error:
        refusal = str(error)
    for rank, their_refusal in enumerate(world_group.all_gather_json(refusal)):
        if their_refusal:
            raise UnsupportedModelError(f"{their_refusal} (Found on rank {rank}.)")
    # A worker that longstraw starts does not import the user's script, and so lacks the patches that it makes.
    changed_by_rank = world_group.all_gather_json(changed)
    for rank, their_changed in enumerate(changed_by_rank):
        if differing := sorted(set(their_changed) ^ set(changed_by_rank[0])):
            refuse(
                f"ranks 0 and {rank} run different code in {differing[0]}. Apply a patch on every rank, for instance "
                "by starting your script with torchrun"
            )
    return attach(model)


def _admit(model: nn.Module, lm: Any) -> _Admission:
    """Check the model, unless it has passed with the code that it has now."""
    with refusing_failures("attaching to it"):
        index = CodeIndex()
        fingerprint = index.fingerprint(model, lm)
        admission = _admissions.get(lm)
        if admission is not None and admission.fingerprint == fingerprint:
            return admission
        require_real_weights(lm)
        fused = FusedForwards()
        fused.find(lm.modules(), index)  # all of them, of which the miniature has only some
    with refusing_failures("running it in chunks"):
        require_agreement(model, lm, fused, repeated_blocks(lm, index))
    admission = _admissions[lm] = _Admission(fingerprint, fused)
    return admission
