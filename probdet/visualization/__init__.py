"""Plots, the HTML report, drawn images and FiftyOne.

Everything here asks a `BoxDistribution` what to show, and so works for any family.
"""
