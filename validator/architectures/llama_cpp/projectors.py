"""Each kind of mmproj file whose conversion is known: its tensors, and the keys that llama.cpp's clip.cpp reads."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from math import isqrt
from typing import Any

import numpy as np

from validator.architectures.config import ModelConfig
from validator.architectures.llama_cpp import operations
from validator.architectures.llama_cpp import transforms as t
from validator.architectures.llama_cpp.names import Renames
from validator.architectures.llama_cpp.transforms import Split, Step, Transform
from validator.system.documents import as_object
from validator.tensors.lazy import Lazy

VISION = "vision"
AUDIO = "audio"
# No key: it stands for `clip.use_gelu` and `clip.use_silu` together.
ACTIVATION = "activation"


@dataclass(frozen=True)
class TowerSettings:
    """A checkpoint's settings, with the defaults of transformers."""

    whole: Mapping[str, Any]
    tower: Mapping[str, Any]
    processor: Mapping[str, Any]


Reader = Callable[[TowerSettings], Any]
"""It may raise anything that indexing and arithmetic do, since a setting may be absent or hold anything."""


@dataclass(frozen=True)
class Key:
    wanted: Reader
    default: Any = None
    """What llama.cpp takes if the file lacks it. With None, its absence is not judged here."""
    written: Reader | None = None
    """What the converter writes, where it does not go by the setting."""
    origin: str = "config.json"


@dataclass(frozen=True)
class Projector:
    model_types: tuple[str, ...]
    keys: Mapping[str, Key | None] = field(default_factory=dict)
    """Under `clip.vision.` or `clip.audio.`, besides the usual ones. None marks one that changes no result."""
    renames: Renames = ()
    """They lead to a name that the tables know, or straight to the GGUF name."""
    steps: tuple[Step, ...] = ()
    tensors: str = r"visual\.|vision_|embed_vision\.|multi_modal_projector\.|connector\.|aligner\."
    """A regular expression for the start of the checkpoint's names, less `model.`."""
    modality: str = VISION
    mends_swapped_names: bool = False
    """Early converters called ffn_up ffn_down and the reverse, which llama.cpp tells by their shapes."""
    unread: tuple[str, ...] = ()
    """Tensors that early converters added, and that llama.cpp does not apply."""
    break_token: str | None = None
    """The token whose embedding ends each row of patches."""

    @property
    def all_keys(self) -> Mapping[str, Key | None]:
        return {**_USUAL_KEYS, **(_IMAGE_KEYS if self.modality == VISION else _SOUND_KEYS), **self.keys}


def _tower(*spellings: str) -> Reader:
    return lambda settings: settings.tower[next(filter(settings.tower.__contains__, spellings), spellings[0])]


def _whole(key: str) -> Reader:
    return lambda settings: settings.whole[key]


def _fixed(value: object) -> Reader:
    return lambda settings: value


def _activation(settings: TowerSettings) -> str:
    """llama.cpp has one GELU for the exact function and for its approximation by tanh."""
    name = _tower("hidden_act", "hidden_activation")(settings)
    return "gelu" if name.startswith("gelu") else str(name)


def _normalization(key: str, neutral: float) -> Key:
    def read(settings: TowerSettings) -> Any:
        return [neutral] * 3 if settings.processor.get("do_normalize") is False else settings.processor[key]

    return Key(read, origin="the processor")


def _gemma3_pooling(settings: TowerSettings) -> Any:
    return settings.tower["image_size"] // settings.tower["patch_size"] // isqrt(settings.whole["mm_tokens_per_image"])


def _lfm2_blocks(settings: TowerSettings) -> Any:
    return settings.tower["num_hidden_layers"] + 1 + settings.whole.get("vision_feature_layer", -1)


def _text_epsilon(settings: TowerSettings) -> Any:
    return as_object(settings.whole.get("text_config")).get("rms_norm_eps", 1e-6)


def _channels_first(values: Lazy, config: ModelConfig) -> Lazy | None:
    """Turn a Linear over flattened RGB patches into the convolution that does the same."""
    side = isqrt(values.shape[-1] // 3)
    if values.shape[1:] != (side * side * 3,):
        return None
    return values.reshaped((values.shape[0], side, side, 3)).transposed((0, 3, 1, 2))


_EPSILON = "attention.layer_norm_epsilon"
_POOLING = "projector.scale_factor"
_MERGE = "spatial_merge_size"
_USUAL_KEYS: Mapping[str, Key | None] = {
    "embedding_length": Key(_tower("embed_dim", "d_model", "hidden_size")),
    "block_count": Key(_tower("num_hidden_layers", "depth", "encoder_layers")),
    "attention.head_count": Key(_tower("num_attention_heads", "num_heads", "encoder_attention_heads")),
    _EPSILON: Key(_tower("layer_norm_eps", "rms_norm_eps", "norm_eps")),
    # llama.cpp needs these two, and takes the sizes from the tensors.
    "feed_forward_length": None,
    "projection_dim": None,
    "projector_type": None,
}
_IMAGE_KEYS: Mapping[str, Key | None] = {
    "image_size": Key(_tower("image_size")),
    "patch_size": Key(_tower("patch_size")),
    "image_mean": _normalization("image_mean", 0),
    "image_std": _normalization("image_std", 1),
    ACTIVATION: Key(_activation),
}
_SOUND_KEYS: Mapping[str, Key | None] = {"num_mel_bins": Key(_tower("num_mel_bins")), _EPSILON: Key(_fixed(1e-5))}
# Where images keep their own size, this key only sizes a first trial run.
_ANY_SIZE: Mapping[str, Key | None] = {"image_size": None}
_QWEN_KEYS = {
    **_ANY_SIZE,
    _EPSILON: Key(_fixed(1e-6), written=_text_epsilon),
    _MERGE: Key(_tower(_MERGE), default=2),
}

_SPLIT_QKV = Split("attn_qkv", {f"attn_{part}": operations.share(at, 3, axis=0) for at, part in enumerate("qkv")})
# The patches span two frames of a video, and each frame gets a convolution of its own.
_SPLIT_FRAMES = t.halves("patch_embd.weight", "patch_embd.weight", "patch_embd.weight.1", axis=2)
_PATCHES_AS_KERNEL = Transform(r"patch_embd\.weight$", _channels_first, "reshaped", "the channels were not put first")
_SOFTPLUS = Transform(
    r"\.per_dim_(k_)?scale\.",
    operations.elementwise(lambda scale: np.logaddexp(scale, np.float32(0))),
    "computed",
    "softplus was not applied",
    operations.elementwise(lambda value: np.log(np.expm1(value))),
)
_NUMBERED_LINEAR = (r"^multi_modal_projector\.linear_([0-9])\.", r"mm.\1.")

_QWEN2 = Projector(
    ("qwen2_vl",),
    _QWEN_KEYS,
    steps=(_SPLIT_QKV, _SPLIT_FRAMES),
    mends_swapped_names=True,
    unread=("v.position_embd.weight",),
)
_WHISPER = Projector(
    ("qwen2_audio",),
    renames=(
        (r"^audio_tower\.conv([12])\.", r"a.conv1d.\1."),
        (r"^multi_modal_projector\.linear\.", "mm.a.fc."),
        (r"^multi_modal_projector\.linear_([0-9])\.", r"mm.a.mlp.\1."),
    ),
    tensors=r"audio_tower\.|multi_modal_projector\.",
    modality=AUDIO,
)

# By the value of `clip.projector_type`.
PROJECTORS: Mapping[str, Projector] = {
    "gemma3": Projector(
        ("gemma3",),
        {_POOLING: Key(_gemma3_pooling, default=4)},
        renames=((r"^multi_modal_projector\.mm_(input_projection|soft_emb_norm)[._]", r"mm.\1."),),
        steps=(t.offset(r"soft_emb_norm\.weight$"),),
        mends_swapped_names=True,
    ),
    "gemma4v": Projector(
        ("gemma4",),
        {
            **_ANY_SIZE,
            ACTIVATION: None,
            _POOLING: Key(_tower("pooling_kernel_size"), default=3, written=_fixed(3)),
        },
        renames=(
            (r"^vision_tower\.encoder\.", "vision_model.model."),
            (r"^vision_tower\.std_", "v.std_"),
            (r"\.linear\.weight$", ".weight"),
        ),
        steps=(_PATCHES_AS_KERNEL,),
    ),
    "gemma4a": Projector(
        ("gemma4",),
        {"num_mel_bins": Key(lambda settings: settings.tower.get("input_feat_size", 128)), _EPSILON: None},
        renames=(
            (r"^audio_tower\.subsample_conv_projection\.layer([0-9])(\.conv)?\.", r"a.conv1d.\1."),
            (r"^audio_tower\.", "conformer."),
            (r"\.linear\.", "."),
        ),
        steps=(_SOFTPLUS,),
        tensors=r"audio_tower\.|embed_audio\.",
        modality=AUDIO,
    ),
    "qwen2vl_merger": _QWEN2,
    "qwen2.5vl_merger": replace(
        _QWEN2,
        model_types=("qwen2_5_vl",),
        keys={
            **_QWEN_KEYS,
            "n_wa_pattern": Key(lambda settings: settings.tower["fullatt_block_indexes"][0] + 1, default=0),
            "window_size": Key(_tower("window_size"), default=112, written=_fixed(112)),
        },
    ),
    "qwen3vl_merger": Projector(
        ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
        {**_QWEN_KEYS, "is_deepstack_layers": None},
        renames=(
            (r"^visual\.merger\.linear_fc1\.", "mm.0."),
            (r"^visual\.merger\.linear_fc2\.", "mm.2."),
            (r"^visual\.merger\.norm\.", "v.post_ln."),
        ),
        steps=(_SPLIT_FRAMES,),
    ),
    "glm4v": Projector(
        ("glm4v", "glm4v_moe", "glm_ocr"),
        {**_ANY_SIZE, _MERGE: Key(_tower(_MERGE), default=2)},
        steps=(_SPLIT_FRAMES,),
    ),
    "idefics3": Projector(
        ("idefics3", "smolvlm"),
        {
            _EPSILON: Key(_tower("layer_norm_eps"), written=_fixed(1e-5)),
            _POOLING: Key(_whole("scale_factor"), default=1),
            "preproc_image_size": Key(
                lambda settings: as_object(settings.processor.get("size"))["longest_edge"],
                written=_tower("image_size"),
                origin="the processor",
            ),
        },
        mends_swapped_names=True,
    ),
    "pixtral": Projector(
        ("llava", "mistral3"),
        {**_ANY_SIZE, _EPSILON: Key(_fixed(1e-5)), _MERGE: Key(lambda each: each.whole.get(_MERGE, 1), default=1)},
        renames=(_NUMBERED_LINEAR,),
        steps=t.PERMUTE_QK,
        break_token="[IMG_BREAK]",
    ),
    "llama4": Projector(
        ("llama4",),
        {_POOLING: Key(lambda settings: int(1 / settings.tower["pixel_shuffle_ratio"]), default=1)},
        renames=(
            (r"^multi_modal_projector\.linear_1\.", "mm.model.fc."),
            (r"^vision_model\.vision_adapter\.mlp\.fc([12])\.", r"mm.model.mlp.\1."),
            (r"^vision_model\.class_embedding$", "v.class_embd"),
        ),
    ),
    "janus_pro": Projector(
        ("janus",), renames=((r"^aligner\.fc1\.", "mm.0."), (r"^aligner\.hidden_layers\.0\.", "mm.1."))
    ),
    "lfm2": Projector(
        ("lfm2_vl",),
        {**_ANY_SIZE, "block_count": Key(_lfm2_blocks), _POOLING: Key(_whole("downsample_factor"), default=1)},
        renames=(_NUMBERED_LINEAR,),
        steps=(_PATCHES_AS_KERNEL,),
    ),
    "qwen2a": _WHISPER,
    "voxtral": replace(_WHISPER, model_types=("voxtral",), keys={"projector.stack_factor": Key(_fixed(4), default=0)}),
    "musicflamingo": replace(_WHISPER, model_types=("audioflamingo3",)),
}
