"""DETR, written on Detectron2's backbones."""
