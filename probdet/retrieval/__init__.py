"""Objects across images: features, embeddings, search and label audits."""

from typing import Any

from probdet.retrieval.embedding import Embedding
from probdet.retrieval.search import Index

__all__ = ["Embedding", "Index", "triplet_center_loss"]


def __getattr__(name: str) -> Any:
    if name != "triplet_center_loss":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from probdet.retrieval.loss import triplet_center_loss  # searching needs no torch

    return triplet_center_loss
