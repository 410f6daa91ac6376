"""Running trained detectors: prediction, merging and export.

`predictor`, `steps`, `outputs`, `streaming`, `resumable`, `processes` and `sweep` work with any
back end, and import neither PyTorch nor Detectron2. The other modules are the PyTorch back end.
"""
