import dataclasses

import pytest

from longstraw import LongStrawConfig

GIVEN = {
    "loss": {"loss_type": "sapo", "epsilon": 0.3, "epsilon_high": 0.4, "max_completion_length": 7},
    "optimizer": {"learning_rate": 0.5, "adam_beta1": 0.1, "adam_beta2": 0.2, "dtype": "float16"},
    "parallel": {"num_gpus": 4, "data_parallel_size": 2, "shard_weights": True, "rank_timeout": "1m"},
    "checkpoint": {"save_steps": 5, "save_total_limit": 9, "mtbf": "2h"},
}


@pytest.mark.parametrize("name", GIVEN)
def test_a_view_holds_the_settings_of_its_fields_names_and_is_frozen(name):
    config = LongStrawConfig(**GIVEN[name])
    view = getattr(config, name)
    assert GIVEN[name].items() <= dataclasses.asdict(view).items() <= config.model_dump().items()
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(view, next(iter(GIVEN[name])), None)


def test_a_view_is_a_snapshot():
    config = LongStrawConfig(beta=0.1)
    before = config.loss
    config.beta = 0.2
    assert (before.beta, config.loss.beta) == (0.1, 0.2)


@pytest.mark.parametrize(("given", "steps"), [(0, 0), (0.25, 3), (1, 1), (4, 4)])
def test_a_number_of_steps_under_one_is_a_share_of_the_run(given, steps):
    config = LongStrawConfig(num_steps=10, warmup_steps=given, save_steps=given)
    assert config.optimizer.num_warmup_steps == config.checkpoint.save_interval == steps


def test_automatic_saving_has_no_interval_in_steps():
    assert LongStrawConfig().checkpoint.save_interval is None
