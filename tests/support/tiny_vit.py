"""Replaces timm's pretrained transformers by tiny random ones."""

import timm

# On top of CenterNet2_S, for the four blocks that `shrink_transformers` leaves.
TINY_FROZEN_VIT = [
    *("MODEL.DEVICE", "cpu", "MODEL.VIT.OUT_BLOCKS", (1, 3), "MODEL.VIT.MIXER_CHANNELS", 32),
    *("MODEL.VIT.OUT_CHANNELS", 32, "MODEL.ROI_BOX_HEAD.FC_DIM", 32),
    *("MODEL.VIT.DETAIL_NAME", "test_resnet"),
]


def shrink_transformers(monkeypatch):
    """Shrink every ViT. Return a list that records the names of the models that would download."""
    create_model, names = timm.create_model, []

    def create_tiny_model(name, pretrained=False, **kwargs):
        if pretrained:
            names.append(name)
        if "dynamic_img_size" in kwargs:
            kwargs |= {"embed_dim": 32, "depth": 4, "num_heads": 2}
        return create_model(name, **kwargs)

    monkeypatch.setattr(timm, "create_model", create_tiny_model)
    return names
