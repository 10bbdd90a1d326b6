"""The rollout source for vLLM servers. It samples in a thread of rank 0, which `ahead.py` starts for each batch."""

from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, Future, as_completed, wait

from longstraw.agents.runner import EpisodeRunner, Outbox
from longstraw.config.settings import LongStrawConfig
from longstraw.context import RunContext
from longstraw.data.examples import Example
from longstraw.data.trajectory import Trajectory
from longstraw.engine.decode.sampling import noise_key
from longstraw.rollouts.episodes import Episodes, EpisodeTracker
from longstraw.rollouts.source import RolloutRequest
from longstraw.rollouts.vllm.pool import ServerPool
from longstraw.rollouts.vllm.protocol import Completion
from longstraw.rollouts.vllm.server import Published

SERVER = "server"

_SECONDS_BETWEEN_EXCHANGES = 0.01  # with the episodes, while no response comes


class ServerSampler(Episodes):
    """Samples from `weights`. The ranks' own collectors get its groups whole, so theirs needs no pool."""

    needs_pages = False

    def __init__(
        self,
        context: RunContext,
        runner: EpisodeRunner | None = None,
        pool: ServerPool | None = None,
        weights: Published | None = None,
    ) -> None:
        super().__init__(context, runner)
        self._pool = pool
        self._weights = weights
        self._under_way: dict[Future[list[Trajectory]], int] = {}  # with the number of its prompt or its call
        self.num_sampled = 0  # prompts

    @property
    def is_journalled(self) -> bool:  # type: ignore[override]
        return not self.context.config.runs_episodes  # the runner journals those

    @staticmethod
    def accepts(config: LongStrawConfig, example: Example) -> bool:
        return bool(config.vllm_server_base_url)

    def generate(self, requests: Mapping[int, RolloutRequest]) -> dict[int, list[Trajectory]]:
        try:
            return self._run_episodes(self.runner, requests) if self.runner else self._sample(requests)
        finally:
            while self._under_way:
                self._under_way.popitem()[0].cancel()
            if self.runner:
                self.runner.stop()

    def _sample(self, requests: Mapping[int, RolloutRequest]) -> dict[int, list[Trajectory]]:
        homes = self._homes(requests)
        for number, request in requests.items():
            seed = noise_key(self.context.config.seed, self._step, request.spec.key, request.drawn)
            count = len(self._next_indices(request.drawn))
            self._send(Completion(request.spec.path.ids, count, seed, self.context.sampling()), homes[number], number)
        sampled = {}
        for future in as_completed(self._under_way):
            number = self._under_way[future]
            sampled[number] = future.result()
            requests[number].on_ready(sampled[number])
            self.num_sampled += 1
        return sampled

    def _run_episodes(
        self, runner: EpisodeRunner, requests: Mapping[int, RolloutRequest]
    ) -> dict[int, list[Trajectory]]:
        homes, sampling = self._homes(requests), self.context.sampling()
        indices = {number: self._next_indices(request.drawn) for number, request in requests.items()}

        def on_ready(number: int, trajectories: list[Trajectory]) -> None:
            requests[number].on_ready(trajectories)
            self.num_sampled += 1

        tracker = EpisodeTracker(indices, on_ready)
        outbox = tracker.first_outbox()
        while True:
            (inbox,) = runner.serve([outbox])
            for (number, index), record in inbox["finished"]:
                tracker.finish((number, index), record)
            if inbox["is_over"]:
                return tracker.groups()
            for record in inbox["calls"]:
                call = tracker.call_of(record)
                completion = Completion(call.prompt, 1, call.key, call.sampling(sampling))
                self._send(completion, homes[record["place"][0]], call.number)
            ended, _ = wait(self._under_way, _SECONDS_BETWEEN_EXCHANGES, FIRST_COMPLETED)
            responses = [[self._under_way.pop(future), future.result()[0].as_record()] for future in ended]
            outbox = Outbox(start=[], responses=responses, is_busy=bool(self._under_way))

    def _homes(self, requests: Mapping[int, RolloutRequest]) -> dict[int, int]:
        """Divide the prompts evenly among the servers. Those that share a document are next to each other."""
        servers = len(self.context.config.vllm_server_base_url or ())
        return {number: self._step + index * servers // len(requests) for index, number in enumerate(requests)}

    def _send(self, completion: Completion, home: int, number: int) -> None:
        assert self._pool is not None and self._weights is not None
        self._under_way[self._pool.sample(completion, self._weights, home)] = number
