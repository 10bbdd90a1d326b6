"""The settings that say how many responses are sampled, and how."""

from longstraw.config.fields import MAX_COUNT, Number, SettingsGroup, Text, Texts, Whole, setting
from longstraw.config.traits import Command, Trait


class SamplingFields(SettingsGroup):
    num_generations: Whole = setting(
        8,
        "The number of responses to sample for each prompt, which form its group. For distill the default is 1.",
        ge=1,
        le=MAX_COUNT,
        scope="prompts",
        traits=Trait.OBJECTIVE_DATA,
        affects=Command.PLANNING,
        usual_in=Command.PLAN,
    )
    max_extra_generations: Whole = setting(
        0,
        "The most responses to add to a group for as long as its rewards are all equal.",
        ge=0,
        le=MAX_COUNT,
        scope="rollouts",
    )
    filter_groups: Text | None = setting(
        None,
        "Replace a group by a new prompt if all of its responses have the same value of this: a reward's name, a key "
        "that a reward logs, or 'reward' for the total.",
        scope="rollouts",
        traits=Trait.NOT_INHERITED,
        affects=Command.CHECK,
    )
    max_filtered_groups: Whole | None = setting(
        None,
        "The most groups that filter_groups replaces in one batch, after which it trains on those that it has. Unset: "
        "10 times the batch's.",
        ge=0,
        le=MAX_COUNT,
        scope="rollouts",
    )
    max_completion_length: Whole = setting(
        512,
        "The most tokens in a response.",
        ge=1,
        scope="engine",
        traits=Trait.GENERATION,
        affects=Command.PLANNING | Command.INFERENCE,
        usual_in=Command.TRAIN | Command.PLAN | Command.INFERENCE,
    )
    min_completion_length: Whole = setting(
        0,
        "The number of tokens that a response must have before it may end.",
        ge=0,
        scope="engine",
        traits=Trait.GENERATION,
        affects=Command.EVAL | Command.GENERATE,
    )
    temperature: Number = setting(
        1.0,
        "The temperature that divides the logits, both in sampling and in the loss.",
        gt=0,
        scope="engine",
        traits=Trait.GENERATION | Trait.SAMPLING,
        affects=Command.INFERENCE,
        usual_in=Command.GENERATE,
    )
    top_p: Number = setting(
        1.0,
        "Sample only from the likeliest tokens whose probabilities add up to this.",
        gt=0,
        le=1,
        scope="engine",
        traits=Trait.GENERATION | Trait.SAMPLING,
        affects=Command.PLANNING | Command.INFERENCE,
    )
    top_k: Whole = setting(
        0,
        "Sample only from this many of the likeliest tokens. 0 sets no limit.",
        ge=0,
        scope="engine",
        traits=Trait.GENERATION | Trait.SAMPLING,
        affects=Command.INFERENCE,
    )
    min_p: Number | None = setting(
        None,
        "Never sample a token whose probability is under this share of the likeliest token's.",
        ge=0,
        le=1,
        scope="engine",
        traits=Trait.GENERATION | Trait.SAMPLING,
        affects=Command.INFERENCE,
    )
    repetition_penalty: Number = setting(
        1.0,
        "While sampling, divide by this the logit of each token that the prompt or the response holds, or multiply it "
        "if it is negative.",
        gt=0,
        scope="engine",
        traits=Trait.GENERATION,
        affects=Command.INFERENCE,
    )
    stop_strings: Texts | None = setting(
        None, "Strings that end a response.", scope="engine", traits=Trait.GENERATION, affects=Command.INFERENCE
    )
    sparse_sampling_tokens: Whole | None = setting(
        None,
        "While sampling for training, attend to only this many of a prompt's tokens, at least 128. Unset: all of them.",
        ge=128,
        scope="rollouts",
        affects=Command.PLANNING,
    )
