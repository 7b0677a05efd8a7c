import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from amcbench_recipes.augmentations import rotate_phase
from networks import get_results, make_network, make_trainer

RECIPES = "paper", "strong:augmentations=rotate:plain_share=0.4", "short:optimiser=sgd"


def add_noise_from_every_generator(network, x):
    if not network.training:
        return x
    return x + 0.1 * (torch.randn_like(x) + random.random() + np.random.rand())


def make_trainers(directory):
    return [
        make_trainer(
            directory / str(seed),
            make_network(add_noise_from_every_generator, dropout=0.2),
            recipe,
            seed,
            augmentations=[rotate_phase] * ("rotate" in recipe),
        )
        for seed, recipe in enumerate(RECIPES)
    ]


@pytest.fixture(scope="module")
def expected_results(tmp_path_factory):
    trainers = make_trainers(tmp_path_factory.mktemp("alone"))
    assert all(trainer.fit() for trainer in trainers)
    return list(map(get_results, trainers))


@settings(max_examples=3)
@given(step_counts=st.lists(st.integers(1, 11), min_size=3, max_size=3, unique=True))
def test_interleaved_runs_equal_runs_alone(tmp_path_factory, expected_results, step_counts):
    trainers = make_trainers(tmp_path_factory.mktemp("interleaved"))
    active = dict(zip(trainers, step_counts, strict=True))
    while active:
        active = {trainer: count for trainer, count in active.items() if not trainer.fit(count)}
        random.random(), np.random.rand(), torch.rand(1)
    torch.testing.assert_close(list(map(get_results, trainers)), expected_results, atol=0, rtol=0)


def test_fit_takes_max_steps_and_keeps_the_callers_random_state(tmp_path):
    trainer = make_trainers(tmp_path)[0]
    random_state = torch.get_rng_state()
    assert not trainer.fit(11)
    assert trainer.objective.network.stem[1].num_batches_tracked == 11
    assert len(trainer.history) == 1
    assert torch.equal(torch.get_rng_state(), random_state)
