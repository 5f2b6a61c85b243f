"""Which tensors of a checkpoint a converted model must account for."""

from __future__ import annotations

import re

from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.tensors.tensor import Tensor

# Buffers that older versions of transformers saved, and that every runtime computes for itself.
_BUFFER = re.compile(r"(\.inv_freq|\.(attn|attention)\.(bias|masked_bias)|(^|\.)position_ids)$")
# The towers and projectors of a multimodal model.
OTHER_MODALITY = re.compile(r"vision|visual|audio|image_|multi_modal_projector|(^|\.)connector\.")
OUTPUT_HEAD = re.compile(r"(^|\.)(lm_head|embed_out|proj_out|output_projection)\.weight$")
INPUT_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings|embed_in|shared|embeddings?)\.weight$")
# Heads that serve one task, or training only. A model that is exported for another task does without them.
TASK_HEAD = re.compile(
    r"(^|\.)(pooler|cls|classifier|pre_classifier|score|qa_outputs|vocab_\w+|\w*head|\w*_projection|embed_out|proj_out)\."
    r"|(^|\.)(mask_token|masked_spec_embed|logit_scale|logit_bias|final_logits_bias|text_projection)$"
)


def parameters(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Give the float tensors that training set, without buffers."""
    return {
        name: tensor
        for name, tensor in checkpoint.tensors.items()
        if tensor.dtype.is_float and tensor.size and not _BUFFER.search(name)
    }


def obstacle_to_conversion(checkpoint: Checkpoint) -> str | None:
    """Say why no converted model can be compared with this checkpoint, if none can."""
    if checkpoint.gap:
        return f"the source checkpoint is incomplete: {checkpoint.gap}"
    for tensor in checkpoint.tensors.values():
        if tensor.problem:
            return f"the source's {tensor.name} cannot be read: {tensor.problem.message}"
    return None


def is_filled_with(tensor: Tensor, value: float) -> bool:
    return all((chunk == value).all() for chunk in tensor.chunks())
