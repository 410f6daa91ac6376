"""DETR's transformer. Shapes: B images, S feature cells, Q queries, C channels, L layers."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention


def sine_positions(valid: Tensor, channels: int) -> Tensor:
    """(B, H, W) mask of cells inside the image -> (B, HW, C) position codes."""
    y, x = valid.float().cumsum(1), valid.float().cumsum(2)
    place = torch.stack([y / (y[:, -1:] + 1e-6), x / (x[:, :, -1:] + 1e-6)], -1)
    period = 10000 ** (torch.arange(channels // 4, device=valid.device) * (4 / channels))
    angle = 2 * math.pi * place[..., None] / period
    return torch.stack([angle.sin(), angle.cos()], -1).flatten(3).flatten(1, 2)


class Attention(nn.Module):
    def __init__(self, channels: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.width, self.rate = heads, channels // heads, dropout
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            nn.Linear(channels, channels) for _ in range(4)
        )

    def forward(self, query: Tensor, key: Tensor, value: Tensor, valid: Tensor | None) -> Tensor:
        """`valid` is (B, S), or None if there is no padding."""
        q, k, v = (
            x.reshape(x.shape[0], -1, self.heads, self.width).transpose(1, 2)
            for x in (self.q_proj(query), self.k_proj(key), self.v_proj(value))
        )
        mask = None if valid is None else valid[:, None, None]
        mixed = scaled_dot_product_attention(q, k, v, mask, self.rate if self.training else 0.0)
        return self.out_proj(mixed.transpose(1, 2).flatten(2))


class EncoderLayer(nn.Module):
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
    def __init__(self, channels: int, heads: int, hidden: int, dropout: float) -> None:
        super().__init__(channels, heads, hidden, dropout)
        self.encoder_attn = Attention(channels, heads, dropout)
        self.encoder_attn_layer_norm = nn.LayerNorm(channels)

    def attend_to_image(self, x: Tensor, queries: Tensor, memory: "Memory") -> Tensor:
        mixed = self.encoder_attn(x + queries, memory.keys, memory.values, memory.valid)
        return self.encoder_attn_layer_norm(x + self.dropout(mixed))


class Memory(NamedTuple):
    keys: Tensor  # (B, S, C), the values plus their positions
    values: Tensor  # (B, S, C)
    valid: Tensor | None  # (B, S)


class Encoder(nn.Module):
    def __init__(self, layers: list[EncoderLayer]) -> None:
        super().__init__()
        self.layers: Any = nn.ModuleList(layers)

    def forward(self, x: Tensor, position: Tensor, valid: Tensor | None) -> Memory:
        for layer in self.layers:
            x = layer.feed_forward(layer.attend_to_self(x, position, valid))
        return Memory(x + position, x, valid)


class Decoder(nn.Module):
    def __init__(self, layers: list[DecoderLayer], channels: int) -> None:
        super().__init__()
        self.layers: Any = nn.ModuleList(layers)
        self.layernorm = nn.LayerNorm(channels)

    def forward(self, queries: Tensor, memory: Memory) -> Tensor:
        """(Q, C) query positions -> (L, B, Q, C), the state after each layer."""
        x, states = queries.new_zeros(memory.values.shape[0], *queries.shape), []
        for layer in self.layers:
            x = layer.attend_to_self(x, queries, None)
            x = layer.feed_forward(layer.attend_to_image(x, queries, memory))
            states.append(x)
        return self.layernorm(torch.stack(states))
