"""`centernet2 average`."""

import pytest
import torch

import centernet2
from centernet2 import model_zoo
from centernet2.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from centernet2.classes import Classes
from centernet2.cli import main
from centernet2.data.partition import encode_image_set
from centernet2.errors import ConfigError, WeightsError


def write_model(path, value, names=("cat",), size=2):
    config = model_zoo.get_config("CenterNet2_demo", ["MODEL.ROI_HEADS.NUM_CLASSES", 1]).dump()
    weights = {"weight": torch.full((size,), float(value)), "count": torch.tensor(value)}
    images = encode_image_set([{"content_hash": f"{value:012x}"}])
    classes = Classes(names, (7,))
    write_checkpoint(
        Checkpoint(path, weights, config, classes, thresholds=[0.3], training_images=images)
    )
    return str(path)


def test_average_has_mean_weights_and_all_training_images(tmp_path):
    paths = [write_model(tmp_path / f"{value}.pth", value) for value in (1, 2, 6)]
    main(["average", *paths, "--output", str(tmp_path / "new/mean.pth")])
    actual = read_checkpoint(tmp_path / "new/mean.pth")
    expected = {"weight": torch.tensor([3.0, 3.0]), "count": torch.tensor(6)}
    torch.testing.assert_close(actual.weights, expected)
    assert (actual.classes, actual.thresholds) == (Classes(("cat",), (7,)), None)
    records = [{"content_hash": f"{value:012x}"} for value in (1, 2, 6)]
    assert actual.training_images == encode_image_set(records)
    assert str(tmp_path) not in actual.config
    with pytest.raises(ConfigError, match="exists"):
        centernet2.average(paths, output=paths[0])


@pytest.mark.parametrize(
    ("kwargs", "message"), [({"size": 3}, "differ in weight"), ({"names": ("dog",)}, "classes")]
)
def test_different_models_are_rejected(tmp_path, kwargs, message):
    paths = [write_model(tmp_path / "a.pth", 1), write_model(tmp_path / "b.pth", 2, **kwargs)]
    with pytest.raises(WeightsError, match=message):
        centernet2.average(paths, output=tmp_path / "mean.pth")
    assert not (tmp_path / "mean.pth").exists()
