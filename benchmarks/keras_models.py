"""Four of the networks in Keras 3, as a Keras user would write them. Inputs are [rows, time]."""

import math
from typing import Any

import keras
from keras import layers, ops


def tcn_gru(frames: Any) -> Any:
    x = layers.Permute((2, 1))(frames)
    for dilation in 1, 2, 4, 8:
        skip = layers.Conv1D(64, 1)(x) if dilation == 1 else x
        for _ in range(2):
            x = layers.Conv1D(64, 7, padding="causal", dilation_rate=dilation, activation="relu")(x)
        x = layers.ReLU()(layers.BatchNormalization()(x + skip))
    for _ in range(2):
        x = layers.GRU(64, return_sequences=True)(x)
    return layers.GlobalAveragePooling1D()(x)


def mcldnn(frames: Any) -> Any:
    image = ops.expand_dims(frames, -1)
    joint = layers.Conv2D(50, (2, 8), padding="same", activation="relu")(image)
    rows = [layers.Conv1D(50, 8, padding="causal", activation="relu")(image[:, r]) for r in (0, 1)]
    separate = layers.Conv2D(50, (1, 8), padding="same", activation="relu")(ops.stack(rows, 1))
    x = layers.Conv2D(100, (2, 5), activation="relu")(layers.concatenate([joint, separate]))
    x = layers.LSTM(128)(layers.LSTM(128, return_sequences=True)(ops.squeeze(x, 1)))
    for _ in range(2):
        x = layers.Dropout(0.5)(layers.Dense(128, activation="selu")(x))
    return x


def lstm2(frames: Any) -> Any:
    x = layers.Permute((2, 1))(frames)
    return layers.LSTM(128)(layers.LSTM(128, return_sequences=True)(x))


def cnn2(frames: Any) -> Any:
    x = layers.Conv2D(50, (1, 8), padding="same", activation="relu")(ops.expand_dims(frames, -1))
    x = layers.Conv2D(50, (2, 8), activation="relu")(layers.Dropout(0.5)(x))
    x = layers.Flatten()(layers.Dropout(0.5)(x))
    return layers.Dropout(0.5)(layers.Dense(256, activation="relu")(x))


def build_keras_model(name: str, shape: tuple[int, ...], num_classes: int) -> Any:
    frames = keras.Input(shape)
    build_backbone = {"tcn_gru": tcn_gru, "mcldnn": mcldnn, "lstm2": lstm2, "cnn2": cnn2}[name]
    return keras.Model(frames, layers.Dense(num_classes)(build_backbone(frames)))


def count_torch_parameters(model: Any) -> int:
    """Count trainable parameters, plus the second LSTM bias vector that only torch has."""
    lstms = [layer for layer in model.layers if isinstance(layer, layers.LSTM)]
    num_trainable = sum(math.prod(weight.shape) for weight in model.trainable_weights)
    return num_trainable + sum(4 * layer.units for layer in lstms)
