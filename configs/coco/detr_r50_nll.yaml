_BASE_: detr_r50_energy.yaml
PROBDET:
  LOSS: nll
