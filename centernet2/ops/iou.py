"""Pairwise intersection over union (IoU)."""

import torch
from torch import Tensor

from centernet2.ops.chunks import split_into_chunks


def compute_pairwise_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return the IoU [R, C] of finite `boxes1` [R, 4] and `boxes2` [C, 4], without gradients.

    Boxes are (x1, y1, x2, y2). Detectron2 and torchvision allocate [R, C, 2] temporaries, which
    takes several times as long on a CPU.
    """
    iou, b = boxes1.new_empty(len(boxes1), len(boxes2)), boxes2.T.contiguous()
    areas = (b[2] - b[0]) * (b[3] - b[1])
    for chunk in split_into_chunks(iou):
        a = boxes1[chunk].T.contiguous()[:, :, None]
        width, height = (
            torch.minimum(a[axis + 2], b[axis + 2])
            .sub_(torch.maximum(a[axis], b[axis]))
            .clamp_(min=0)
            for axis in (0, 1)
        )
        intersection = width.mul_(height)
        union = ((a[2] - a[0]) * (a[3] - a[1]) + areas).sub_(intersection).clamp_(min=1e-12)
        torch.div(intersection, union, out=iou[chunk])
    return iou
