"""The checkpoints that the authors of CenterNet2 and Detic published, by zoo name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PublishedModel:
    """A checkpoint without a stored config.

    Attributes:
        url: the authors' download address.
        config: the zoo name of its config.
        metric, value: the authors' validation result.
        vocabulary: the default of `TEST.VOCABULARY`.
    """

    url: str
    config: str
    metric: str
    value: float
    vocabulary: str = ""


# The Google Drive file id and the box AP, by dataset and name.
_CENTERNET2_FILES = {
    "COCO": {
        "CenterNet-S4_DLA_8x": ("1AVfs9OoLePk_sqTPvqdRi1cXmO2cD0W_", 42.5),
        "CenterNet-FPN_R50_1x": ("1iYlmjsBt9YIcaI8NzEwiMoaDDMHRmcR9", 40.2),
        "CenterNet2_R50_1x": ("1Qn0E_F1cmXtKPEdyZ_lSt-bnM9NueQpq", 42.9),
        "CenterNet2_X101-DCN_2x": ("1yuJbIlUgMiXdaDWRWArcsRsSoHti9e1y", 49.9),
        "CenterNet2_DLA-BiFPN-P3_4x": ("1UGrnOE0W8Tgu6ffcCOQEbeUgThtDkbuQ", 43.8),
        "CenterNet2_DLA-BiFPN-P3_24x": ("17osgvr_Zhp9SS2uMa_YLiKwkKJIDtwPZ", 45.6),
        "CenterNet2_DLA-BiFPN-P5_640_24x_ST": ("1pGXpnHhvi66my_p5dASTnTjvaaj0FEvE", 49.2),
        "CenterNet2_R2-101-DCN_896_4x": ("1YiJm7UtMstl63E8I4qQ8owteYC5zRFuQ", 51.2),
        "CenterNet2_R2-101-DCN-BiFPN_1280_4x": ("1BIfEH04Lm3EvW9ov76yEPntUOJxaVoKd", 52.9),
        "CenterNet2_R2-101-DCN-BiFPN_4x+4x_1560_ST": ("1GZyzJLB3FTcs8C7MpZRQWw44liYPyOMD", 56.1),
    },
    "LVIS": {
        "LVIS_CenterNet2_R50_1x": ("1oOOKEDQIWW19AHhfnTb7HYZ3Z9gkZn_K", 26.5),
        "LVIS_CenterNet2_R50_Fed_1x": ("1ETurGA7KIC5XMkMBI8MOIMDD_iJyMTif", 28.3),
    },
    "Objects365": {"O365_CenterNet2_R50_1x": ("11d1Qx75otBAQQL2raxMTVJb17Qr56M3O", 22.6)},
}
# The authors published no config of this name. This one differs in name only by its schedule.
_CONFIG_BY_NAME = {"CenterNet2_DLA-BiFPN-P5_640_24x_ST": "CenterNet2_DLA-BiFPN-P5_640_16x_ST"}
_DETIC_RESULTS = {
    "LVIS mask AP": {
        "BoxSup-C2_Lbase_CLIP_R5021k_640b64_4x": 30.2,
        "BoxSup-C2_Lbase_CLIP_SwinB_896b32_4x": 38.4,
        "BoxSup-C2_L_CLIP_R5021k_640b64_4x": 31.5,
        "BoxSup-C2_L_CLIP_SwinB_896b32_4x": 40.7,
        "Detic_LbaseCCimg_CLIP_R5021k_640b64_4x_ft4x_max-size": 31.0,
        "Detic_LbaseI_CLIP_R5021k_640b64_4x_ft4x_max-size": 32.4,
        "Detic_LbaseI_CLIP_SwinB_896b32_4x_ft4x_max-size": 40.7,
        "Detic_LI_CLIP_R5021k_640b64_4x_ft4x_max-size": 33.2,
        "Detic_LI_CLIP_SwinB_896b32_4x_ft4x_max-size": 41.7,
    },
    "Objects365 box AP": {
        "BoxSup-C2_LCOCO_CLIP_SwinB_896b32_4x": 19.7,
        "Detic_LI21k_CLIP_SwinB_896b32_4x_ft4x_max-size": 21.4,
    },
    "LVIS box AP": {"Detic_LCOCOI21k_CLIP_SwinB_896b32_4x_ft4x_max-size": 44.4},
    "LVIS box AP at size 640, threshold 0.3": {
        "Detic_LCOCOI21k_CLIP_CXT21k_640b32_4x_ft4x_max-size": 30.7,
        "Detic_LCOCOI21k_CLIP_R5021k_640b32_4x_ft4x_max-size": 29.0,
        "Detic_LCOCOI21k_CLIP_R18_640b32_4x_ft4x_max-size": 22.1,
    },
}

PUBLISHED_MODELS = {
    name: PublishedModel(
        f"https://drive.google.com/uc?id={file_id}",
        _CONFIG_BY_NAME.get(name, name),
        f"{dataset} box AP",
        value,
    )
    for dataset, files in _CENTERNET2_FILES.items()
    for name, (file_id, value) in files.items()
} | {
    name: PublishedModel(
        f"https://dl.fbaipublicfiles.com/detic/{name}.pth",
        name,
        metric,
        value,
        # Of these models' 22,047 classes, only LVIS's have names here. Detic's demo does the same.
        vocabulary="lvis" if "I21k" in name else "",
    )
    for metric, values in _DETIC_RESULTS.items()
    for name, value in values.items()
}
