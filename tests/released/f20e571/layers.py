from torch import nn


def make_block(in_channels, width, kernel):
    return nn.Sequential(nn.Conv1d(in_channels, width, kernel), nn.BatchNorm1d(width), nn.ReLU())
