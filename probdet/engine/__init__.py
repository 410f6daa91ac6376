"""Configs, weights, checkpoints, datasets and training."""
