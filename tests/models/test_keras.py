"""Keras 3 models on the torch backend."""

import copy
import os

import numpy as np
import pytest
import torch
from torch import nn

from amcbench import api
from amcbench.inference.cost import count_cost
from amcbench.models.pipeline import make_probe_frames
from amcbench.models.resolve import resolve_model
from amcbench.training.objective import Objective
from toys import make_tones

os.environ["KERAS_BACKEND"] = "torch"
keras = pytest.importorskip("keras")
layers = keras.layers
FRAMES, LABELS = 100 * make_probe_frames(8, 32), torch.arange(8) % 3


@pytest.fixture
def keras_cpu():
    """Pin direct Keras calls to the CPU; by default they use a GPU if there is one."""
    with keras.device("cpu"):
        yield


def regularized_model(classes, input_shape=(32, 2), dropout=0.0):
    return keras.Sequential(
        [
            keras.Input(input_shape),
            layers.Conv1D(4, 5, kernel_regularizer=keras.regularizers.L2(0.1)),
            layers.BatchNormalization(),
            layers.Dropout(dropout),
            layers.GaussianNoise(dropout),
            layers.Flatten(),
            layers.Dense(6, activity_regularizer="l1", kernel_constraint="unit_norm"),
            layers.Dense(classes, activation="softmax"),
        ]
    )


def test_training_steps_match_keras(keras_cpu):
    model = resolve_model(regularized_model)
    network, reference = model.build(32, 3).network, regularized_model(3)
    reference.set_weights(network.model.get_weights())
    reference.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy")
    objective = Objective(nn.Identity(), network, model.model).train()
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    for _ in range(3):
        reference.train_on_batch(FRAMES.mT.numpy(), LABELS.numpy())
        optimizer.zero_grad()
        objective(FRAMES, LABELS)[0].backward()
        optimizer.step()
    actual = network.eval()(FRAMES).softmax(1).detach()
    np.testing.assert_allclose(actual, reference(FRAMES.mT).detach(), atol=1e-5)
    for actual_weight, expected_weight in zip(
        network.model.get_weights(), reference.get_weights(), strict=True
    ):
        np.testing.assert_allclose(actual_weight, expected_weight, atol=1e-5)


def test_deepcopy_registers_the_copied_variables():
    pipeline = resolve_model(regularized_model).build(32, 3)
    clone = copy.deepcopy(pipeline)
    assert torch.equal(clone(FRAMES), pipeline(FRAMES))
    clone.load_state_dict((other := resolve_model(regularized_model).build(32, 3)).state_dict())
    assert torch.equal(clone(FRAMES), other(FRAMES))


class Subclassed(keras.Model):
    def __init__(self, num_classes):
        super().__init__()
        self.drop, self.flat = layers.Dropout(0.5), layers.Flatten()
        self.dense = layers.Dense(num_classes)

    def call(self, x, training=False):
        return self.dense(self.drop(self.flat(x), training=training))


class TorchWrapper(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.inner = Subclassed(num_classes)

    def forward(self, x):
        return self.inner(x)


@pytest.mark.parametrize("builder", [Subclassed, TorchWrapper])
def test_dropout_follows_mode_and_state_dict_keys_are_stable(builder):
    pipeline, other = (resolve_model(builder).build(32, 3) for _ in range(2))
    other.load_state_dict(pipeline.state_dict())
    assert torch.equal(pipeline(FRAMES), other(FRAMES))
    assert not torch.equal(pipeline.train()(FRAMES), other(FRAMES))
    assert count_cost(pipeline).parameters == 65 * 3


def make_builder(layer):
    def build(classes, input_shape):
        frames = keras.Input(input_shape)
        features = layers.GlobalAveragePooling1D()(
            layer(layers.Conv1D(4, 3, padding="same")(frames))
        )
        return keras.Model(frames, layers.Softmax()(layers.Dense(classes)(features)))

    return build


@pytest.mark.parametrize(
    ("layer", "parameters", "macs"),
    [
        (lambda x: layers.BatchNormalization()(x), 8, 0),
        (lambda x: layers.Dense(4, trainable=False)(layers.Dropout(0.1)(x)), 20, 32 * 16),
        (lambda x: layers.LSTM(4, return_sequences=True)(x), 144, 32 * 128),
        (lambda x: layers.Bidirectional(layers.GRU(2, return_sequences=True))(x), 96, 32 * 72),
        (lambda x: layers.SeparableConv1D(4, 3, padding="same")(x), 32, 32 * 28),
        (lambda x: layers.MultiHeadAttention(2, 3)(x, x), 118, 32 * (96 + 2 * 32 * 6)),
    ],
)
def test_parameter_and_mac_counts_match_formulas(layer, parameters, macs):
    pipeline = resolve_model(make_builder(layer)).build(32, 3)
    cost = count_cost(pipeline)
    assert "[N, L, 2]" in pipeline.build_summary
    assert (cost.parameters, cost.macs) == (28 + 15 + parameters, 32 * 24 + 12 + macs)
    assert not cost.uncounted


def test_multiple_inputs_receive_the_frame_and_its_channels(keras_cpu):
    def three_input_model(classes, input_shape=[2, 32]):  # noqa: B006
        inputs = [keras.Input(input_shape + [1]), keras.Input((32, 1)), keras.Input((32,))]  # noqa: RUF005
        joined = layers.Concatenate()([layers.Flatten()(tensor) for tensor in inputs])
        return keras.Model(inputs, layers.Dense(classes)(joined))

    network = resolve_model(three_input_model).build(32, 3).network
    expected = network.model([FRAMES[..., None], FRAMES[:, 0, :, None], FRAMES[:, 1]])
    assert torch.equal(network(FRAMES), expected)


SOURCE = """
import glob, os, keras
from keras import layers

class Noise(layers.Layer):
    def call(self, x, training=False):
        if training and os.environ.get("STOP") and glob.glob("out/checkpoints/*.resume"):
            raise KeyboardInterrupt
        return x + keras.random.normal(keras.ops.shape(x), stddev=0.1) if training else x

def net(classes):
    return keras.Sequential([
        keras.Input((2, 32, 1)), layers.Conv2D(4, (2, 5), kernel_regularizer="l2"),
        layers.BatchNormalization(), layers.GaussianDropout(0.2), Noise(), layers.Flatten(),
        layers.Dense(classes, activation="softmax"),
    ])
"""


def test_run_resumes_to_the_same_result_and_loads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my.py").write_text(SOURCE)
    make_tones(20).save("tones.npz")
    run_options = {"recipe": "short", "epochs": 3, "figures": False, "timing": False}
    uninterrupted = api.run("my.py:net", "tones.npz", out="whole", **run_options)
    monkeypatch.setenv("STOP", "1")
    with pytest.raises(KeyboardInterrupt):
        api.run("my.py:net", "tones.npz", out="out", **run_options)
    monkeypatch.delenv("STOP")
    resumed = api.run("my.py:net", "tones.npz", out="out", **run_options)
    assert resumed["validation_loss"][0] == uninterrupted["validation_loss"][0]
    evaluation = api.evaluate("my.py:net", "tones.npz", out="out", impair="gain:db=0")
    assert evaluation["unimpaired"][0] == uninterrupted["accuracy"][0]


def test_recipe_disables_dropout(tmp_path):
    def get_validation_loss(rate, recipe):
        def build(classes):
            dropout_layers = layers.SpatialDropout1D(rate), layers.GaussianDropout(rate)
            gru = layers.GRU(2, dropout=rate, recurrent_dropout=rate)
            head = layers.Dense(classes, kernel_initializer="ones")
            model = keras.Sequential([keras.Input((32, 2)), *dropout_layers, gru, head])
            gru.set_weights(
                [
                    np.cos(np.arange(weight.size)).reshape(weight.shape)
                    for weight in gru.get_weights()
                ]
            )
            return model

        out = tmp_path / f"{rate}{len(recipe)}"
        run_options = {"epochs": 1, "timing": False, "figures": False, "fast_step": False}
        return api.run(build, data, recipe=recipe, out=out, **run_options).validation_loss[0]

    make_tones(10).save(data := tmp_path / "tones.npz")
    assert (
        get_validation_loss(0.5, "strong")
        == get_validation_loss(0.0, "strong")
        != get_validation_loss(0.5, "strong:dropout=true")
    )
