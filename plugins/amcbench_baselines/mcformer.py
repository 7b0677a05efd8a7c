"""MCformer: one long convolution, then a transformer with a token for each sample.

The large variant of Hamidi-Rad and Jain, "MCformer: A Transformer Based Deep Neural Network for
Automatic Modulation Classification".
"""

from torch import Tensor, nn
from torch.nn import functional

from amcbench.nn import check_shape, init_keras_defaults

WIDTH, NUM_HEADS, NUM_OUTPUT_TOKENS = 32, 4, 4


class EncoderLayer(nn.Module):
    def __init__(self, num_output_tokens: int | None = None) -> None:
        super().__init__()
        self.tokens_read = num_output_tokens
        self.query, self.key, self.value, self.output = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.feed_forward = nn.Sequential(
            nn.Linear(WIDTH, 128), nn.GELU("tanh"), nn.Linear(128, WIDTH)
        )
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.dropout = nn.Dropout(0.1)

    def forward(self, tokens: Tensor) -> Tensor:
        # Training skips unused output tokens. Inference has the published model's cost.
        x = tokens[:, : self.tokens_read] if self.training else tokens
        query, key, value = (
            projection.unflatten(2, (NUM_HEADS, -1)).transpose(1, 2)
            for projection in (self.query(x), self.key(tokens), self.value(tokens))
        )
        dropout_p = self.dropout.p * self.dropout.training
        attended = functional.scaled_dot_product_attention(query, key, value, dropout_p=dropout_p)
        x = self.norm1(x + self.dropout(self.output(attended.transpose(1, 2).flatten(2))))
        return self.norm2(x + self.dropout(self.feed_forward(x)))


class McFormer(nn.Module):
    def __init__(self, shape: tuple[int, int], classes: int) -> None:
        super().__init__()
        check_shape(shape, min_length=NUM_OUTPUT_TOKENS)
        self.conv = nn.Conv1d(shape[0], WIDTH, 65, padding=32)
        self.encoder = nn.Sequential(
            *(EncoderLayer() for _ in range(3)), EncoderLayer(NUM_OUTPUT_TOKENS)
        )
        self.dense = nn.Linear(NUM_OUTPUT_TOKENS * WIDTH, 128)
        self.classifier = nn.Linear(128, classes)
        init_keras_defaults(self)

    def forward(self, frames: Tensor) -> Tensor:
        tokens = self.encoder(functional.selu(self.conv(frames)).transpose(1, 2))
        return self.classifier(
            functional.selu(self.dense(tokens[:, :NUM_OUTPUT_TOKENS].flatten(1)))
        )
