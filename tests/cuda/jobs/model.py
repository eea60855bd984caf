"""A small transformer."""

from torch import nn
from torch.nn import functional

VOCABULARY, WIDTH, LENGTH, BATCH = 256, 64, 32, 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.project = nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, hidden):
        heads = self.project(self.norm(hidden)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        hidden = hidden + attended.transpose(1, 2).flatten(2)
        return hidden + self.mlp(hidden)


def transformer():
    layers = nn.Embedding(VOCABULARY, WIDTH), Block(), Block(), nn.Linear(WIDTH, VOCABULARY)
    return nn.Sequential(*layers).cuda()


def loss_of(logits, tokens):
    return functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())
