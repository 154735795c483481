"""The closed-form classifier on pooled tokens."""

import torch

from centernet2.modeling.two_stage.prototypes import PrototypeClassifier, average_in_boxes


def test_box_average_equals_the_mean_over_pixels():
    torch.manual_seed(0)
    tokens = torch.randn(3, 4, 5)
    pixels = tokens.repeat_interleave(10, 1).repeat_interleave(12, 2)
    boxes = [(0, 0, 60, 40), (7, 3, 9, 4), (13, 11, 50, 33)]
    expected = torch.stack([pixels[:, y1:y2, x1:x2].mean((1, 2)) for x1, y1, x2, y2 in boxes])
    torch.testing.assert_close(
        average_in_boxes(tokens, torch.tensor(boxes) * 1.0, (40, 60)), expected
    )


def sample_features(labels, separation):
    """The classes differ along axes of low variance, which only whitening reveals."""
    noise = torch.randn(len(labels), 16) * torch.tensor([0.1] * 12 + [1.0] * 4)
    return 5 + noise + separation * torch.nn.functional.one_hot(labels, 16)


def test_rescoring_classifies_and_keeps_the_background_and_unseen_classes():
    torch.manual_seed(0)
    labels = torch.arange(90) % 3
    classifier = PrototypeClassifier(4, 16)
    probabilities = torch.tensor([0.2, 0.2, 0.2, 0.1, 0.3]).expand(90, -1)
    features = sample_features(labels, 1.0)
    assert torch.equal(classifier.rescore(probabilities, features), probabilities)

    classifier.fit(sample_features(labels, 1.0), labels, torch.arange(90))
    rescored = classifier.rescore(probabilities, features)
    assert (rescored[:, :3].argmax(1) == labels).float().mean() > 0.95
    assert torch.equal(rescored[:, 3:], probabilities[:, 3:])
    torch.testing.assert_close(rescored.sum(1), torch.ones(90))


def test_uninformative_features_leave_the_probabilities_unchanged():
    torch.manual_seed(0)
    labels = torch.arange(200) % 2
    classifier = PrototypeClassifier(2, 16)
    # Repeated views of an image must not count as held-out evidence.
    features = sample_features(labels, 0.0).repeat(3, 1)
    classifier.fit(features, labels.repeat(3), torch.arange(200).repeat(3))
    probabilities = torch.tensor([[0.5, 0.3, 0.2]])
    assert torch.equal(classifier.rescore(probabilities, features[:1]), probabilities)
