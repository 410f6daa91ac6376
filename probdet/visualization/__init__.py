"""Plots, the HTML report, drawn images and FiftyOne."""
