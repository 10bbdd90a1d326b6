"""Where GRPO's batches come from on rank 0: the feed's rows, or whole groups that the servers have sampled ahead."""

from collections.abc import Mapping
from typing import Any

from longstraw.context import RunContext
from longstraw.data.examples import Example
from longstraw.data.feeds.feed import BatchRows
from longstraw.monitor.interface import QuietMonitor
from longstraw.objectives.grpo.inputs import RewardInputs
from longstraw.records.journal import RunJournal
from longstraw.rollouts.ahead import CollectedBatch, Lookahead
from longstraw.rollouts.vllm.publishing import SaveWeights


class BatchSupply:
    """Holds the rows of the present batch. Close it when done."""

    def __init__(self, context: RunContext, inputs: RewardInputs, journal: RunJournal) -> None:
        self._monitor = context.monitor
        self._of_threads = QuietMonitor()  # only the main thread may show their warnings
        self._feed = inputs.open_feed(context.config, self._of_threads.warn)
        self._rows: BatchRows | None = None
        self.lookahead = None
        if context.config.vllm_server_base_url:
            self.lookahead = Lookahead(context, inputs.scorer, journal, self._feed, self._of_threads)
        self.collected: CollectedBatch | None = None  # the present batch, if the servers have sampled it

    def advance(self, step: int, next_batch_step: int, save_weights: SaveWeights) -> None:
        """Do what is due before `step`. A new batch begins if that is `next_batch_step`."""
        if self.lookahead:
            self.lookahead.start_due(step, next_batch_step, save_weights)
        if step != next_batch_step:
            return
        if self.lookahead:
            self.collected = self.lookahead.take()
            self._rows = self.collected.rows
        else:
            self._rows = BatchRows.take(self._feed, step)

    def examples(self, at_least: int = 0) -> list[Example]:
        """Return the batch's examples, after taking replacements until it has so many."""
        assert self._rows is not None
        self._rows.extend_to(at_least)
        self.attend()
        return self._rows.examples

    @property
    def tags(self) -> list[str]:
        """What tells whether a stream has given the batch the same rows again."""
        assert self._rows is not None
        return [example.tag for example in self._rows.examples]

    def attend(self) -> None:
        """Do what other threads need of the main one."""
        if self.lookahead:
            self.lookahead.attend()
        self._of_threads.pass_warnings_to(self._monitor)

    def position(self, is_batch_over: bool) -> Any:
        """Return where the feed stood after the present batch, or else before it."""
        assert self._rows is not None
        return self._rows.end if is_batch_over else self._rows.start

    def restore(self, state: Mapping[str, Any], first_step: int) -> bool:
        """Go on from a checkpoint, with its batch's rows if it has groups. Return whether the rows are as they were."""
        is_same = self._feed.seek(state.get("position"))
        if is_same and state["groups"]:
            self._rows = BatchRows.take(self._feed, first_step)
            self._rows.extend_to(len(state.get("rows", ())))
            is_same = self.tags == state.get("rows", self.tags)
            if not is_same:
                self._feed.note_change("the batch that was under way has other rows")
        if not is_same:
            self._monitor.warn("train_data has other rows than before the run was resumed, and goes on with those.")
        return is_same

    def close(self) -> None:
        if self.lookahead:
            self.lookahead.close()
        self._feed.close()
