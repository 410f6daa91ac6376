"""Scores, box distributions and hardness, fitted from any detector's output without PyTorch.

| Module        | Concept                                                             |
|---------------|---------------------------------------------------------------------|
| `calibration` | `Calibration`: fitting the three parts together, and applying them  |
| `score_map`   | from a score to the chance of being correct                         |
| `box_model`   | from a detection to a distribution over its true box                |
| `hardness`    | from a detection to the chance of being wrong                       |
| `inputs`      | what those two models read: size, score, borders and neighbours     |
| `examples`    | the detections that they learn from                                 |
| `network`     | the small network in both, and how its capacity is chosen           |
| `version1`    | calibrations that were stored in format version 1                   |

`prior.json` holds the weights that both networks start from; tools/fit_prior.py makes it.
"""
