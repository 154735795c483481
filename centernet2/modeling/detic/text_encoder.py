"""Embeds class names with the text encoder that Detic was trained with: OpenAI's CLIP ViT-B/32."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from centernet2.errors import WeightsError
from centernet2.utils.optional_imports import import_optional

_REPOSITORY = "timm/vit_base_patch32_clip_224.openai"
_PROMPT_PREFIX = "a "
_BATCH_SIZE = 256


def encode_names(names: Sequence[str]) -> Tensor:
    """Return the unnormalized embeddings [K, D] of `names`, computed on the CPU.

    Raises:
        InstallError: the `clip` extra is not installed.
        WeightsError: the encoder is not cached and cannot be downloaded.
    """
    model = _load_encoder()
    tokens = import_optional("open_clip", "clip").tokenize([_PROMPT_PREFIX + n for n in names])
    with torch.no_grad():
        return torch.cat([model.encode_text(batch) for batch in tokens.split(_BATCH_SIZE)])


@functools.cache
def _load_encoder() -> Any:
    open_clip = import_optional("open_clip", "clip")
    try:
        # Initializing the layers would otherwise advance the generator of a seeded run.
        with torch.random.fork_rng(devices=[]):
            model = open_clip.create_model(f"hf-hub:{_REPOSITORY}", require_pretrained=True)
    except Exception as error:  # The hub client and OpenCLIP raise many unrelated types.
        raise WeightsError(
            f"Cannot get CLIP's text encoder: {error}\nConnect to huggingface.co once; or run "
            f"`hf download {_REPOSITORY} --cache-dir DIR` on another machine, copy DIR here and "
            "set HF_HUB_CACHE=DIR and HF_HUB_OFFLINE=1."
        ) from error
    del model.visual
    return model.eval()
