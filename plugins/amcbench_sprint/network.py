"""sprint: pool the symbols at each candidate timing as a set, then combine the timings."""

import torch
from torch import Tensor, nn

from amcbench.nn import check_shape
from amcbench_sprint.features import NUM_FILTERS, FilterBank, compute_products, mean_over_symbols

NUM_PRODUCTS = 12
WIDTH = 48
NUM_BLOCKS = 2
HEAD_WIDTH = 96


class ChannelsLastBatchNorm(nn.BatchNorm1d):
    """Batch normalization with channels on the last axis."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(0, -2)).view_as(x)


def create_dense(in_features: int, out_features: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(in_features, out_features, bias=False),
        ChannelsLastBatchNorm(out_features),
        nn.ReLU(),
    )


class Block(nn.Module):
    """A residual layer, scaled and shifted by the mean of all symbols at the same timing."""

    def __init__(self) -> None:
        super().__init__()
        self.local = nn.Linear(WIDTH, WIDTH, bias=False)
        self.context = nn.Linear(WIDTH, 2 * WIDTH)
        self.output = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gain, shift = self.context(mean_over_symbols(x)).chunk(2, -1)
        return x + self.output((self.local(x) * (1 + gain) + shift).relu())


class Sprint(nn.Module):
    def __init__(self, shape: tuple[int, int], classes: int) -> None:
        super().__init__()
        check_shape(shape, num_rows=2)
        self.filters = FilterBank()
        self.stem = nn.Sequential(
            ChannelsLastBatchNorm(NUM_PRODUCTS * NUM_FILTERS),
            create_dense(NUM_PRODUCTS * NUM_FILTERS, WIDTH),
        )
        self.blocks = nn.Sequential(
            *(Block() for _ in range(NUM_BLOCKS)), ChannelsLastBatchNorm(WIDTH), nn.ReLU()
        )
        self.timings = create_dense(3 * WIDTH, HEAD_WIDTH)
        self.head = nn.Sequential(
            nn.Linear(2 * HEAD_WIDTH, HEAD_WIDTH), nn.ReLU(), nn.Linear(HEAD_WIDTH, classes)
        )

    def compute_features(self, frames: Tensor) -> Tensor:
        return torch.cat(list(compute_products(self.filters(frames)).values()), -1)

    def forward(self, frames: Tensor) -> Tensor:
        x = self.blocks(
            self.stem(self.compute_features(frames))
        )  # [batch, symbols, timings, WIDTH]
        x = mean_over_symbols(x).squeeze(1)
        # Concatenate each timing with the previous two, which exposes the eye opening.
        x = self.timings(torch.cat([x, x.roll(1, 1), x.roll(2, 1)], -1))
        return self.head(torch.cat([x.mean(1), x.amax(1)], -1))
