"""Running trained detectors: prediction, merging and export.

`torch_backend` runs PyTorch models, with `loading`, `preprocessing`, `roi_align` and `merging`.
`onnx_backend` runs the graphs that `export` writes. The other modules work with either back end,
and import neither PyTorch nor Detectron2.
"""
