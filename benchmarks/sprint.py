"""sprint's ablation, on validation frames only.

    python -m benchmarks.sprint OUT DATASET SEEDS [VARIANT ...]

Each variant trains for one epoch on the whole training split.
"""

import statistics
import sys
from pathlib import Path

import torch
from torch import Tensor, nn

from amcbench import Model, api
from amcbench.nn import Complex
from amcbench.records.store import Store
from amcbench_sprint.features import compute_products
from amcbench_sprint.network import WIDTH, ChannelsLastBatchNorm, Sprint, create_dense

Shape = tuple[int, int]


class SprintWithoutProducts(Sprint):
    """Omits the products whose names start with any of the space-separated `prefixes`."""

    def __init__(self, shape: Shape, classes: int, prefixes: str) -> None:
        super().__init__(shape, classes)
        self.prefixes = tuple(prefixes.split())
        channels = self.compute_features(torch.zeros(1, *shape)).shape[-1]
        self.stem = nn.Sequential(ChannelsLastBatchNorm(channels), create_dense(channels, WIDTH))

    def compute_features(self, frames: Tensor) -> Tensor:
        named_products = compute_products(self.filters(frames)).items()
        return torch.cat(
            [x for name, x in named_products if not name.startswith(self.prefixes)], -1
        )


class UnfoldedSprint(Sprint):
    """Treats all 64 outputs of a filter as one timing, as it must for another symbol rate."""

    def compute_features(self, frames: Tensor) -> Tensor:
        z = self.filters(frames)
        merged = compute_products(
            Complex(*(component.flatten(1, 2).unsqueeze(2) for component in z))
        )
        return torch.cat(list(merged.values()), -1)


class SprintWithoutContext(Sprint):
    """Zeroes and freezes the weights through which the blocks read the mean over symbols."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__(shape, classes)
        for name, parameter in self.blocks.named_parameters():
            if name.endswith("context.weight"):
                parameter.requires_grad_(False).zero_()


class RandomFilterSprint(Sprint):
    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__(shape, classes)
        taps = self.filters.taps
        nn.init.normal_(taps, std=taps.detach().square().mean().sqrt().item())


class PlainBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(*create_conv_norm(128, 1), nn.ReLU(), *create_conv_norm(64, 3))

    def forward(self, x: Tensor) -> Tensor:
        joined = torch.cat([x, x.mean(2, keepdim=True).expand_as(x)], 1)
        return (x + self.layers(joined)).relu()


def create_conv_norm(
    in_channels: int, kernel_size: int, stride: int = 1
) -> tuple[nn.Module, nn.Module]:
    return nn.Conv1d(
        in_channels, 64, kernel_size, stride, kernel_size // 2, bias=False
    ), nn.BatchNorm1d(64)


class PlainCnn(nn.Module):
    """Real filters, their magnitudes, and residual convolutions that see the mean over time."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.filters = nn.Conv1d(1, 12, 17, stride=2, padding=8, bias=False)
        blocks = (PlainBlock() for _ in range(3))
        self.trunk = nn.Sequential(*create_conv_norm(36, 5, stride=2), nn.ReLU(), *blocks)
        self.head = nn.Sequential(nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, classes))

    def forward(self, frames: Tensor) -> Tensor:
        i, q = self.filters(frames[:, :1]), self.filters(frames[:, 1:])
        x = self.trunk(torch.cat([i, q, (i * i + q * q + 1e-6).sqrt()], 1))
        return self.head(torch.cat([x.mean(2), x.amax(2)], 1))


RECIPE = (
    "strong:optimiser=muon:lr=5e-3:batch=256:curriculum=0"
    ":augmentations=rotate+roll+noise:plain_share=0.25"
)
VIEW = ("unit_rms",)
VARIANTS = {
    model.name: model
    for model in (
        Model("whole", Sprint, preprocessors=VIEW),
        Model("unfolded", UnfoldedSprint, preprocessors=VIEW),
        Model(
            "no_coherence",
            SprintWithoutProducts,
            preprocessors=VIEW,
            options={"prefixes": "coherence"},
        ),
        Model(
            "no_phase_differences",
            SprintWithoutProducts,
            preprocessors=VIEW,
            options={"prefixes": "phase_diff"},
        ),
        Model("no_context", SprintWithoutContext, preprocessors=VIEW),
        Model("random_filters", RandomFilterSprint, preprocessors=VIEW),
        Model("plain", PlainCnn, preprocessors=VIEW),
    )
}


def main(output_directory: str, dataset: str, num_seeds: str, *names: str) -> None:
    for name in names or VARIANTS:
        variant_directory = Path(output_directory, dataset, name)
        api.run(
            [VARIANTS[name]],
            dataset,
            recipe=RECIPE,
            epochs=1,
            seeds=int(num_seeds),
            out=variant_directory,
            timing=False,
            figures=False,
        )
        records = sorted(
            Store(variant_directory).read_results().records, key=lambda record: record.spec.seed
        )
        accuracies = ", ".join(f"{100 * record.validation.accuracy:.1f}" for record in records)
        loss = statistics.mean(record.validation_loss or float("nan") for record in records)
        cost = records[0].cost
        print(f"| `{name}` | {cost.parameters:,} | {cost.macs:,} | {accuracies} | {loss:.3f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
