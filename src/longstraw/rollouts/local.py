"""The default rollout source: the model that is being trained samples from its prompts' pages."""

from collections.abc import Mapping

from longstraw.config.settings import LongStrawConfig
from longstraw.data.examples import Example
from longstraw.data.trajectory import Trajectory
from longstraw.engine.decode.sampling import noise_key
from longstraw.engine.prompt import sample_together
from longstraw.rollouts.source import RolloutRequest, RolloutSource


class LocalSampler(RolloutSource):
    """Samples on-policy. A response's noise depends only on the seed, the step, the row and its place in the group."""

    needs_pages = True
    is_journalled = True
    _step = 0

    @staticmethod
    def accepts(config: LongStrawConfig, example: Example) -> bool:
        return True

    def begin(self, step: int, examples: Mapping[int, Example]) -> None:
        self._step = step

    def generate(self, requests: Mapping[int, RolloutRequest]) -> dict[int, list[Trajectory]]:
        """Sample for all requests as one batch."""
        context = self.context
        prompts_and_keys = []
        for request in requests.values():
            assert request.prompt is not None
            indices = self._next_indices(request.drawn)
            keys = [noise_key(context.config.seed, self._step, request.spec.key, index) for index in indices]
            prompts_and_keys.append((request.prompt, keys))
        callbacks = [request.on_ready for request in requests.values()]
        sampled = sample_together(
            prompts_and_keys,
            context.sampling(),
            context.sizes.sample_batch_size,
            on_ready=lambda index, trajectories: callbacks[index](trajectories),
        )
        for trajectories in sampled:
            for trajectory in trajectories:
                trajectory.weights_version = self._step - 1
        return dict(zip(requests, sampled, strict=True))

    def can_draw_more(self, drawn: int) -> bool:
        return bool(self._next_indices(drawn))

    def _next_indices(self, drawn: int) -> range:
        """Return the indices in the group of the next responses to sample.

        A group grows by `num_generations` at a time, until it has `max_extra_generations` more than at first.
        """
        config = self.context.config
        return range(drawn, config.num_generations + min(drawn, config.max_extra_generations))
