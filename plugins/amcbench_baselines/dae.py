"""DAE: an LSTM autoencoder whose last state is classified.

Two versions of Ke and Vikalo's model, both from Zhang et al.,
"Deep Learning Based Automatic Modulation Recognition: Models, Datasets, and Challenges".
"""

from torch import Tensor, nn
from torch.nn import functional

from amcbench.nn import create_keras_batch_norm, init_keras_defaults

CROSS_ENTROPY_WEIGHT = 0.1


class Autoencoder(nn.Module):
    """An LSTM encoder with a classifier, and a decoder that runs only in the training loss."""

    def __init__(self, num_rows: int, classifier: nn.Module, decoder: nn.Module) -> None:
        super().__init__()
        self.encoder = nn.LSTM(num_rows, 32, num_layers=2, batch_first=True)
        self.classifier = classifier
        self.decoder = decoder
        init_keras_defaults(self)

    def forward(self, frames: Tensor) -> Tensor:
        hidden_states, _ = self.encoder(frames.transpose(1, 2))  # [L, 32]
        return self.classifier(hidden_states[:, -1])


def compute_reconstruction_loss(network: Autoencoder, frames: Tensor) -> tuple[Tensor, Tensor]:
    samples = frames.transpose(1, 2)
    hidden_states, _ = network.encoder(samples)
    error = functional.mse_loss(network.decoder(hidden_states).float(), samples)
    return network.classifier(hidden_states[:, -1]), (1 - CROSS_ENTROPY_WEIGHT) * error


def dae(shape: tuple[int, int], classes: int) -> Autoencoder:
    """Build the first version, with a linear classifier and one decoder for the whole frame."""
    num_rows, length = shape
    classifier = nn.Sequential(
        nn.Linear(32, 32),
        nn.Dropout(0.2),
        nn.Linear(32, 16),
        nn.Dropout(0.2),
        nn.Linear(16, classes),
    )
    decoder = nn.Sequential(
        nn.Flatten(), nn.Linear(length * 32, length * num_rows), nn.Unflatten(1, (length, num_rows))
    )
    return Autoencoder(num_rows, classifier, decoder)


def dae_td(shape: tuple[int, int], classes: int) -> Autoencoder:
    """Build Ke and Vikalo's version, in which all time steps share a linear decoder."""
    classifier = nn.Sequential(
        nn.Linear(32, 32),
        nn.ReLU(),
        create_keras_batch_norm(32),
        nn.Linear(32, 16),
        nn.ReLU(),
        create_keras_batch_norm(16),
        nn.Linear(16, classes),
    )
    return Autoencoder(shape[0], classifier, nn.Linear(32, shape[0]))
