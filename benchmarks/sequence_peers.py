"""The benchmarks' encoder, decoder, LSTM and GRU, in plain PyTorch."""

from collections.abc import Callable

import small_models
import torch
import transformer_models as sizes
from torch import Tensor, nn
from torch.nn import functional
from transformer_models import DEPTH, WIDTH


class _EncoderBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, 4, 0.1, batch_first=True)
        self.dense = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        self.norms, self.dropout = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in "ab"), nn.Dropout(0.1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norms[0](x + self.dropout(self.attention(x, x, x, need_weights=False)[0]))
        return self.norms[1](x + self.dropout(self.dense(x)))


class _DecoderBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH) for _ in "ab")
        shapes = (WIDTH, 2 * WIDTH), (WIDTH, WIDTH), (WIDTH, 6 * WIDTH), (3 * WIDTH, WIDTH)
        self.dense = nn.ModuleList(nn.Linear(*shape, bias=False) for shape in shapes)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.dense[0](self.norms[0](x)).unflatten(-1, (16, -1)).transpose(1, 2)
        q, k, v = heads.split([8, 4, 4], 1)
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.dense[1](y.transpose(1, 2).flatten(2))
        gate, up = self.dense[2](self.norms[1](x)).chunk(2, -1)
        return x + self.dense[3](functional.silu(gate) * up)


def step(name: str) -> Callable[[], float]:
    is_encoder = name == "encoder"
    words = sizes.ENCODER_WORDS if is_encoder else sizes.DECODER_WORDS
    blocks = [(_EncoderBlock if is_encoder else _DecoderBlock)() for _ in range(DEPTH)]
    body = nn.Sequential(
        nn.Embedding(words, WIDTH), *blocks, *[nn.RMSNorm(WIDTH)] * (not is_encoder)
    )
    head = nn.Linear(WIDTH, 2) if is_encoder else nn.Linear(WIDTH, words, bias=False)
    x, y = (torch.tensor(array).long() for array in getattr(sizes, name)()[1:])
    return _training(lambda: head(body(x).mean(1) if is_encoder else body(x)), y, body, head)


def recurrent_step(name: str) -> Callable[[], float]:
    x, y = map(torch.tensor, getattr(small_models, name)()[1:])
    if name == "lstm":
        first = nn.Embedding(small_models.WORDS, 128)
        body, directions = nn.LSTM(128, 64, 2, batch_first=True, bidirectional=True), 2
    else:
        first, body, directions = nn.Identity(), nn.GRU(14, 128, 2, batch_first=True), 1
    head = nn.Linear(128, 2)

    def logits() -> Tensor:
        last = body(first(x))[1]
        return head(torch.cat([*(last[0] if name == "lstm" else last)[-directions:]], 1))

    return _training(logits, y.long(), first, body, head)


def _training(logits: Callable[[], Tensor], y: Tensor, *parts: nn.Module) -> Callable[[], float]:
    optimizer = torch.optim.SGD(nn.ModuleList(parts).parameters(), 1e-4, 0.9, fused=True)

    def train() -> float:
        optimizer.zero_grad()
        loss = functional.cross_entropy(logits().flatten(0, -2), y.flatten())
        loss.backward()
        optimizer.step()
        return float(loss.detach())

    return train
