"""Confidence intervals from resampling images."""
