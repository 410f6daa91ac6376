"""This package scores predictions against ground truth, with no deep-learning library."""

from probdet.evaluation.evaluator import evaluate
from probdet.evaluation.report import Report

__all__ = ["Report", "evaluate"]
