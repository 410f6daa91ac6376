"""Recognising an object from several views, by pairs (Johns, Leutenegger and Davison 2016)."""

from probdet.multiview.model import PairModel
from probdet.multiview.observer import Observer
from probdet.multiview.quality import quality_weights

__all__ = ["Observer", "PairModel", "quality_weights"]
