"""BayesOD (Harakeh, Smart and Waslander 2020): fuse what NMS would have thrown away."""

from dataclasses import replace

import torch
from torch import Tensor
from torchvision.ops import box_iou

from probdet.modeling import Candidates

CLUSTER_IOU = 0.9


def fuse(candidates: Candidates, survivors: Tensor, independent: bool) -> Candidates:
    """Fuse each box that NMS keeps with the candidates of its class that nearly coincide with it.

    Args:
        candidates: one image's R candidates, before NMS.
        survivors: (N,) the rows that NMS keeps.
        independent: add up the precisions. Neighbouring anchors see the same pixels, so this
            is overconfident; otherwise they are averaged, which is covariance intersection.

    Returns:
        N detections, best first.
    """
    assert candidates.covariance is not None
    kept = candidates[survivors]
    member = box_iou(kept.mean, candidates.mean) >= CLUSTER_IOU
    member &= kept.label[:, None] == candidates.label
    member[torch.arange(len(kept)), survivors] = True  # an empty box has no IoU with itself
    used = member.any(0)
    member, cluster = member[:, used].double(), candidates[used]
    share = member / member.sum(1, keepdim=True)
    weight = member if independent else share

    precision = torch.linalg.inv(candidates.covariance[used].double())
    covariance = torch.linalg.inv(torch.einsum("kr,rij->kij", weight, precision))
    information = weight @ (precision @ cluster.mean.double()[..., None])[..., 0]
    mean = (covariance @ information[..., None])[..., 0]
    # Correlated Gaussians can fuse into a box that is inside out.
    mean[:, 2:] = torch.maximum(mean[:, 2:], mean[:, :2])
    probs = (share @ cluster.probs.double()).float()
    score = probs.gather(1, kept.label[:, None])[:, 0]
    covariance = ((covariance + covariance.mT) / 2).float()
    fused = replace(kept, score=score, probs=probs, mean=mean.float(), covariance=covariance)
    return fused[score.argsort(descending=True)]
