"""Planning for distillation, which is planned as GRPO is, with the teacher in the reference model's place."""

from longstraw.plan.objectives.groups import GroupPlanning


class DistillPlanning(GroupPlanning):
    freezes_first_weights = False
    models_with_logits = 2

    @property
    def batch_sequences(self) -> int:
        return self.job.config.num_generations

    @property
    def uses_reference(self) -> bool:
        return True

    @property
    def replays(self) -> bool:
        return True

    @property
    def held_in_replay_bytes(self) -> int:
        """The input of the teacher's LM head for all responses, and a copy while it is gathered."""
        job = self.job
        return 2 * self.batch_sequences * job.response_tokens * job.reference.layers.hidden * job.item_bytes
