# What `probdet train --data` starts from when it is asked for Faster R-CNN.
_BASE_: ../bccd/faster_rcnn.yaml
SOLVER:
  AMP: {ENABLED: true}
