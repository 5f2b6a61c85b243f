"""What a name in a checkpoint says about a tensor or a module, across families."""

from __future__ import annotations

import re

from validator.architectures.config import ModelConfig, Setting

_BUFFER = re.compile(r"(?:^|\.)(?:inv_freq|position_ids|token_type_ids|masked_bias|num_batches_tracked|att\w*n\.bias)$")
_EMBEDDING = re.compile(r"embed_(tokens|in|positions)\w*|\w*embeddings?|w[tp]e|shared|relative_attention_bias")
_TOKEN_EMBEDDING = re.compile(
    r"(?:^|\.)(?:embed_tokens|wte|word_embeddings|embed_in|tok_embeddings|shared|backbone\.embeddings?)\.weight$"
)
_OUTPUT_HEADS = ("lm_head", "embed_out")
_TIED_COPY = re.compile(
    r"(?:^|\.)(?:lm_head|embed_out|proj_out|output_projection|embed_tokens|predictions\.decoder)\.weight$"
)
_TASK_HEAD = re.compile(
    r"(^|\.)(pooler|cls(\.predictions)?|\w*classifier|score|qa_outputs|\w*head|\w*_projection|embed_out|proj_out)\."
    r"|(^|\.)vocab_(?=\w+\.)"
    r"|(^|\.)(mask_token|masked_spec_embed|logit_scale|logit_bias|final_logits_bias|text_projection)$"
)
_OTHER_MODALITY = re.compile(r"vision|visual|audio|speech|image_|multi_modal|(^|\.)connector\.")
_SPECULATIVE_HEAD = re.compile(r"(?:^|\.)mtp(?:_\w+)?\.")
_LAYER_NUMBER = re.compile(r"model\.(?:language_model\.)?layers\.([0-9]{1,6})\.")


def leaf(name: str) -> str:
    return name.rpartition(".")[2]


def parent(name: str) -> str:
    return name.rpartition(".")[0]


def is_buffer(tensor_name: str) -> bool:
    """Tell a tensor that older versions of transformers saved, and that every runtime computes for itself."""
    return _BUFFER.search(tensor_name) is not None


def is_embedding(module: str) -> bool:
    """Tell a table of any kind: of tokens, positions or token types."""
    return _EMBEDDING.fullmatch(leaf(module)) is not None


def is_output_head(module: str) -> bool:
    return leaf(module) in _OUTPUT_HEADS


def is_token_embedding(tensor_name: str) -> bool:
    return _TOKEN_EMBEDDING.search(tensor_name) is not None


def is_tied_copy(tensor_name: str) -> bool:
    """Tell a weight that is the token embedding again, if the model ties them."""
    return _TIED_COPY.search(tensor_name) is not None


def task_head(tensor_name: str) -> str:
    """Give the start of the name if it is that of a head, which serves one task or training only, and else nothing."""
    found = _TASK_HEAD.search(tensor_name)
    return tensor_name[: found.end()] if found else ""


def serves_another_modality(name: str) -> bool:
    """Tell the towers and projectors of a multimodal model."""
    return _OTHER_MODALITY.search(name) is not None


def predicts_further_tokens(tensor_name: str, config: ModelConfig) -> bool:
    """Tell the layers for multi-token prediction (MTP), which only speculative decoding reads.

    Qwen keeps them under `mtp`. DeepSeek and GLM number them on from the model's last layer.
    """
    number = _LAYER_NUMBER.match(tensor_name)
    layers = config.count(Setting.LAYERS)
    if number and layers and int(number[1]) >= layers:
        return True
    return _SPECULATIVE_HEAD.search(tensor_name) is not None
