"""Keras's He-normal and LeCun-uniform weight initializers."""

import math

import torch
from torch import nn

_TRUNCATED_STD = 0.879626  # Of a standard normal distribution truncated at ±2.


@torch.no_grad()
def init_he_normal(*layers: nn.Linear) -> None:
    """Sample truncated normal weights by rejection.

    `trunc_normal_` is not used, since its output for a given seed differs in torch 2.11.
    """
    for layer in layers:
        std = math.sqrt(2 / layer.in_features) / _TRUNCATED_STD
        weight = layer.weight.normal_(std=std)
        while (out_of_range := weight.abs() > 2 * std).any():
            weight[out_of_range] = torch.empty_like(weight).normal_(std=std)[out_of_range]


def init_lecun_uniform(layer: nn.Conv2d) -> None:
    nn.init.kaiming_uniform_(layer.weight, nonlinearity="linear")
