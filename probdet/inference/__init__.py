"""Running trained detectors: prediction, merging and export."""
