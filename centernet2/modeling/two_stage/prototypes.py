"""A nearest-class-mean classifier on a frozen ViT's tokens, fitted in closed form.

With few images per class it is more accurate than the trained classifiers, whose input is narrow.
Shapes: R boxes, K classes, D token channels, h x w tokens.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_SHRINKAGE = 0.2
_FOLD_COUNT = 5
_SCALES = (0.0, 2.5, 5.0, 7.5, 10.0, 15.0, 20.0)


def average_in_boxes(tokens: Tensor, boxes: Tensor, image_shape: tuple[int, int]) -> Tensor:
    """Return the mean token [R, D] in each box, weighting tokens by their overlap with it.

    Args:
        tokens: [D, h, w], which cover `image_shape`.
        boxes: [R, 4], XYXY in pixels.
        image_shape: the padded input's (height, width).
    """

    def compute_overlaps(axis: int) -> Tensor:
        count, length = tokens.shape[2 - axis], image_shape[1 - axis]
        starts = torch.arange(count, device=boxes.device, dtype=boxes.dtype)
        low, high = (boxes[:, index, None] * count / length for index in (axis, axis + 2))
        return (torch.minimum(high, starts + 1) - torch.maximum(low, starts)).clamp(min=0)

    weights = (compute_overlaps(1)[:, :, None] * compute_overlaps(0)[:, None]).flatten(1)
    return weights / weights.sum(1, keepdim=True).clamp(min=1e-6) @ tokens.flatten(1).T.float()


class PrototypeClassifier(nn.Module):
    """Scores boxes by cosine similarity to class means, in a space that whitens each class.

    It changes nothing until `fit` is called, nor for a class that had no example then.
    """

    mean: Tensor
    whitening: Tensor
    class_prototypes: Tensor

    def __init__(self, num_classes: int, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("whitening", torch.eye(channels))
        self.register_buffer("class_prototypes", torch.zeros(num_classes, channels))

    def forward(self, features: Tensor) -> Tensor:
        """Return the logits [R, K] of `features` [R, D]."""
        return F.normalize((features - self.mean) @ self.whitening) @ self.class_prototypes.T

    def rescore(self, probabilities: Tensor, features: Tensor) -> Tensor:
        """Multiply class `probabilities` [R, K + 1] by this classifier's, and keep their sum."""
        has_prototype = self.class_prototypes.abs().sum(1) > 0
        classes, background = probabilities[:, :-1], probabilities[:, -1:]
        prior = classes * has_prototype
        product = ((prior + 1e-30).log() + self(features).float()).softmax(1)
        posterior = (product * prior.sum(1, keepdim=True)).clamp(max=1)
        return torch.cat([posterior.where(has_prototype, classes), background], 1)

    def fit(self, features: Tensor, labels: Tensor, image_indices: Tensor) -> None:
        """Fit to `features` [R, D] and `labels` [R]. Cross-validation sets the logits' scale.

        Args:
            image_indices: [R]. All boxes of an image, in all its views, share a fold.
        """
        losses = features.new_zeros(len(_SCALES))
        for fold in range(_FOLD_COUNT):
            is_held_out = image_indices % _FOLD_COUNT == fold
            self._solve(features[~is_held_out], labels[~is_held_out])
            is_known = self.class_prototypes.any(1)
            is_held_out &= is_known[labels]
            logits, targets = self(features[is_held_out]), labels[is_held_out]
            for index, scale in enumerate(_SCALES):
                scaled = (scale * logits).masked_fill(~is_known, -1e4)
                losses[index] += F.cross_entropy(scaled, targets, reduction="sum")
        self._solve(features, labels)
        self.class_prototypes *= _SCALES[int(losses.argmin())]

    def _solve(self, features: Tensor, labels: Tensor) -> None:
        """Linear discriminant analysis, with the covariance shrunk toward its mean variance."""
        self.class_prototypes.zero_()
        if len(features) < 2:
            return
        self.mean.copy_(features.mean(0))
        features = F.normalize(features - self.mean)
        counts = labels.bincount(minlength=len(self.class_prototypes)).clamp(min=1)
        means = self.class_prototypes.index_add(0, labels, features) / counts[:, None]
        residuals = features - means[labels]
        variances, axes = torch.linalg.eigh(residuals.T @ residuals / len(residuals))
        variances = variances.lerp(variances.mean(), _SHRINKAGE).clamp(min=1e-8)
        self.whitening.copy_(axes * (variances.mean() / variances).sqrt())
        self.class_prototypes.copy_(F.normalize(means @ self.whitening))
