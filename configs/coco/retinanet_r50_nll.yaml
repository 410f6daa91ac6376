_BASE_: retinanet_r50_energy.yaml
PROBDET:
  LOSS: nll
