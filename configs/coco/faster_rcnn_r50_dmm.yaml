_BASE_: faster_rcnn_r50_energy.yaml
PROBDET:
  LOSS: dmm
