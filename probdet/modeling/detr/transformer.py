"""DETR's transformer. Shapes: B images, S feature cells, Q queries, C channels, L layers."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from probdet.errors import InputError

_LEARNED_CELLS = 50  # rows and columns that have a learned position, as in the original DETR


def sine_positions(valid: Tensor, channels: int) -> Tensor:
    """Return (B, HW, C) position codes, given the (B, H, W) mask of cells inside each image."""
    y, x = valid.float().cumsum(1), valid.float().cumsum(2)
    place = torch.stack([y / (y[:, -1:] + 1e-6), x / (x[:, :, -1:] + 1e-6)], -1)
    period = 10000 ** (torch.arange(channels // 4, device=valid.device) * (4 / channels))
    angle = 2 * math.pi * place[..., None] / period
    return torch.stack([angle.sin(), angle.cos()], -1).flatten(3).flatten(1, 2)


class LearnedPositions(nn.Module):
    """A learned code for each column and row of the feature map, in place of the sines."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.row_embeddings = nn.Embedding(_LEARNED_CELLS, channels // 2)
        self.column_embeddings = nn.Embedding(_LEARNED_CELLS, channels // 2)

    def forward(self, valid: Tensor) -> Tensor:
        """Return (B, HW, C) position codes for a map of the shape of `valid`, (B, H, W)."""
        if max(valid.shape[1:]) > _LEARNED_CELLS:
            raise InputError(
                f"This DETR has learned positions for {_LEARNED_CELLS} cells a side, but the image "
                f"has {max(valid.shape[1:])}. Lower INPUT.MAX_SIZE_TEST, or INPUT.MAX_SIZE_TRAIN."
            )
        ones = torch.ones_like(valid, dtype=torch.int64)
        columns = self.column_embeddings(ones.cumsum(2) - 1)
        rows = self.row_embeddings(ones.cumsum(1) - 1)
        return torch.cat([columns, rows], 3).flatten(1, 2)


class Attention(nn.Module):
    """Multi-head attention, under the parameter names of transformers' DETR."""

    def __init__(self, channels: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.width, self.rate = heads, channels // heads, dropout
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            nn.Linear(channels, channels) for _ in range(4)
        )

    def forward(self, query: Tensor, key: Tensor, value: Tensor, valid: Tensor | None) -> Tensor:
        """Attend to the keys where `valid`, (B, S), is true. It is None if nothing is padded."""
        q, k, v = (
            x.reshape(x.shape[0], -1, self.heads, self.width).transpose(1, 2)
            for x in (self.q_proj(query), self.k_proj(key), self.v_proj(value))
        )
        mask = None if valid is None else valid[:, None, None]
        mixed = scaled_dot_product_attention(q, k, v, mask, self.rate if self.training else 0.0)
        return self.out_proj(mixed.transpose(1, 2).flatten(2))


class EncoderLayer(nn.Module):
    """Self-attention and a feed-forward network, each followed by a layer norm."""

    def __init__(self, channels: int, heads: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.self_attn = Attention(channels, heads, dropout)
        self.self_attn_layer_norm = nn.LayerNorm(channels)
        self.fc1, self.fc2 = nn.Linear(channels, hidden), nn.Linear(hidden, channels)
        self.final_layer_norm = nn.LayerNorm(channels)
        self.dropout = nn.Dropout(dropout)

    def attend_to_self(self, x: Tensor, position: Tensor, valid: Tensor | None) -> Tensor:
        placed = x + position
        return self.self_attn_layer_norm(x + self.dropout(self.self_attn(placed, placed, x, valid)))

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.final_layer_norm(x + self.dropout(self.fc2(self.dropout(self.fc1(x).relu_()))))


class DecoderLayer(EncoderLayer):
    """An encoder layer for the queries, which also attends to the image."""

    def __init__(self, channels: int, heads: int, hidden: int, dropout: float) -> None:
        super().__init__(channels, heads, hidden, dropout)
        self.encoder_attn = Attention(channels, heads, dropout)
        self.encoder_attn_layer_norm = nn.LayerNorm(channels)

    def attend_to_image(self, x: Tensor, queries: Tensor, memory: "Memory") -> Tensor:
        mixed = self.encoder_attn(x + queries, memory.keys, memory.values, memory.valid)
        return self.encoder_attn_layer_norm(x + self.dropout(mixed))


class Memory(NamedTuple):
    """The encoder's output, which the decoder attends to."""

    keys: Tensor  # (B, S, C), the values plus their positions
    values: Tensor  # (B, S, C)
    valid: Tensor | None  # (B, S)


class Encoder(nn.Module):
    def __init__(self, layers: list[EncoderLayer]) -> None:
        super().__init__()
        self.layers: Any = nn.ModuleList(layers)

    def forward(self, x: Tensor, position: Tensor, valid: Tensor | None) -> Memory:
        """Encode (B, S, C) cells, given their (B, S, C) position codes and (B, S) mask."""
        for layer in self.layers:
            x = layer.feed_forward(layer.attend_to_self(x, position, valid))
        return Memory(x + position, x, valid)


class Decoder(nn.Module):
    def __init__(self, layers: list[DecoderLayer], channels: int) -> None:
        super().__init__()
        self.layers: Any = nn.ModuleList(layers)
        self.layernorm = nn.LayerNorm(channels)

    def forward(self, queries: Tensor, memory: Memory) -> Tensor:
        """Return the (L, B, Q, C) states after each layer, given (Q, C) query positions."""
        x, states = queries.new_zeros(memory.values.shape[0], *queries.shape), []
        for layer in self.layers:
            x = layer.attend_to_self(x, queries, None)
            x = layer.feed_forward(layer.attend_to_image(x, queries, memory))
            states.append(x)
        return self.layernorm(torch.stack(states))
