"""Making sure that the servers sample from the trainer's weights, before a step on their responses is applied."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch

from longstraw.context import RunContext
from longstraw.data.trajectory import Trajectory
from longstraw.engine.decode.sampling import noise_key
from longstraw.errors import UserError
from longstraw.rewards.conventions import Scores
from longstraw.rollouts.ahead import Lookahead
from longstraw.rollouts.group import Group
from longstraw.rollouts.prompt_specs import PromptSpec, broadcast_specs
from longstraw.rollouts.vllm.pool import ServersAway
from longstraw.rollouts.vllm.protocol import Completion
from longstraw.rollouts.vllm.publishing import SaveWeights

_PROBED_RESPONSES = 16
_PROBED_TOKENS = 32


class ServerCheck:
    """Compares each server's log-probabilities with those of the first replay.

    Older weights, or log-probabilities from after top-p and the like, rightly make a gap too. A server is then given a
    probe: a few short responses from the present weights, with no filter.
    """

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._config = context.config
        self._explained: dict[int, float] = {}  # by server, a gap that was found to have such a cause

    def require_our_weights(self, step: int, groups: Sequence[Group], lookahead: Lookahead, save: SaveWeights) -> None:
        """Raise `UserError` unless these groups, whose first replay was with the weights before `step`, are sound."""
        config = self._config
        urls = config.vllm_server_base_url or []
        is_filtered = config.top_p < 1 or config.top_k or config.min_p or config.min_completion_length
        for server, (gap, group) in _mean_gaps(groups).items():
            server %= len(urls)  # its responses may be from the journal of a start that had more servers
            if gap <= config.max_logprob_gap:
                continue
            if is_filtered or any(each.weights_version != step - 1 for each in group.trajectories):
                if gap <= 2 * self._explained.get(server, 0.0):
                    continue
                try:
                    probed = self._probe(step, group, server, lookahead, save)
                except ServersAway as error:
                    if len(urls) == 1:
                        raise
                    self._context.monitor.warn(f"{error} Its gap of {gap:.3g} at step {step} is left unexplained.")
                    continue
                self._explained[server], gap = gap, probed
            if not gap <= config.max_logprob_gap:
                raise WrongWeights(
                    f"{urls[server]} is not sampling from this run's weights: its "
                    f"log-probabilities differ from the trainer's by {gap:.3g} on average, and max_logprob_gap is "
                    f"{config.max_logprob_gap:g}. Step {step} was not applied. Check its model, its quantization and "
                    "its RoPE scaling, and that no other run gives it weights."
                )

    def replay_probe(self, records: list[dict[str, object]], spec: PromptSpec | None = None) -> float:
        """Return the mean gap of a probe's responses. All ranks call it, and rank 0 has the `spec` of its prompt."""
        context, temperature = self._context, self._config.temperature
        with context.world.command("replay_probe", records):
            specs = broadcast_specs({0: spec} if spec else {}, context.world)
            trajectories = [Trajectory.from_record(record) for record in records]
            group = Group(specs[0], trajectories, Scores([]), list(range(len(records))), len(records))
            with torch.no_grad(), closing(context.inference_batch({0: specs[0].path})) as batch:
                (prompt,) = batch.read([0]).values()
                for block in group.blocks(context.sizes):
                    group.note_replay(block, prompt.replay(group.ids(block), temperature), temperature)
        return torch.cat(list(group.logprob_gaps().values())).mean().item()

    def _probe(self, step: int, group: Group, server: int, lookahead: Lookahead, save: SaveWeights) -> float:
        config = self._config
        episodes = [episode for episode in group.episodes if episode.branches]
        ids = episodes[0].branches.first_prompt if episodes else group.spec.path.ids
        tokens = min(_PROBED_TOKENS, config.max_completion_length, (config.max_context_length or 0) - len(ids))
        unfiltered = replace(
            self._context.sampling(), max_new_tokens=tokens, min_new_tokens=0, top_p=1.0, top_k=0, min_p=None
        )
        completion = Completion(ids, _PROBED_RESPONSES, noise_key(config.seed, step), unfiltered)
        responses = lookahead.sample_now(completion, server, step, save)
        (path,) = self._context.prefix_trie([np.array(ids)]).paths().values()
        return self.replay_probe([each.as_record() for each in responses], PromptSpec(path, group.spec.row))


class WrongWeights(UserError):
    """A server has sampled from other weights than it was given."""


def _mean_gaps(groups: Sequence[Group]) -> dict[int, tuple[float, Group]]:
    """Return each server's mean gap, with the group of its responses that has the shortest prompt."""
    gaps = defaultdict(list)
    sampled = defaultdict(list)
    for group in groups:
        for index, gap in group.logprob_gaps().items():
            server = group.trajectories[index].server
            if server is not None:
                gaps[server].append(gap)
                sampled[server].append(group)
    return {
        server: (torch.cat(own).mean().item(), min(sampled[server], key=lambda group: group.prompt_tokens))
        for server, own in gaps.items()
    }
