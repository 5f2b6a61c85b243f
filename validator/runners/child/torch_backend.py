"""Runs a Hugging Face checkpoint through transformers, taking and giving what its ONNX export does."""

from __future__ import annotations

import inspect
from typing import Any

# Outputs of a task's head. An export without any of them is of the bare model.
HEAD_OUTPUTS = ("logits", "pred_boxes", "pred_masks", "predicted_depth", "reconstruction", "waveform")
BARE_OUTPUTS = ("last_hidden_state", "token_embeddings", "pooler_output")
# What sentence-transformers and onnxruntime-genai call transformers' outputs.
OUTPUT_ALIASES = {"token_embeddings": "last_hidden_state", "hidden_states": "last_hidden_state"}
# The inputs of a decoder that was exported alone, as the whole encoder-decoder model takes them.
DECODER_INPUTS = {
    "input_ids": "decoder_input_ids",
    "attention_mask": "decoder_attention_mask",
    "encoder_attention_mask": "attention_mask",
    "encoder_hidden_states": "encoder_outputs",
}
TYPE_IDS = "token_type_ids"
PAST = "past_key_values"
# These are not passed on by name.
CACHE_INPUTS = ("past", "use_cache_branch", "cache_position")


class Backend:
    def __init__(self) -> None:
        import torch
        import transformers

        self._torch: Any = torch
        self._transformers: Any = transformers
        self._model: Any = None
        self._arguments: dict[str, str] = {}
        self._outputs: list[str] = []
        self._transformers.logging.set_verbosity_error()
        self._transformers.logging.disable_progress_bar()

    def load(self, folder: str, inputs: list[str], outputs: list[str]) -> None:
        """Load the part of the checkpoint that an export with these inputs and outputs was made from."""
        safely = {"trust_remote_code": False, "local_files_only": True}
        config = self._transformers.AutoConfig.from_pretrained(folder, **safely)
        model, report = self._model_class(config, outputs).from_pretrained(
            folder, config=config, use_safetensors=True, attn_implementation="eager", output_loading_info=True, **safely
        )
        missing = sorted(report["missing_keys"])
        if lacking := [key for key in missing if "pooler" not in key]:
            raise ValueError(f"it has no {lacking[0]}, which {type(model).__name__} needs")
        self._outputs = [name for name in outputs if not (missing and name == "pooler_output")]
        self._model = model.float().eval()

        wanted = [name for name in inputs if not name.startswith(CACHE_INPUTS)]
        self._arguments = {name: name for name in wanted}
        if config.is_encoder_decoder and any("encoder" in name for name in inputs):
            self._arguments = {name: DECODER_INPUTS.get(name, name) for name in wanted}
        elif config.is_encoder_decoder and "decoder_input_ids" not in wanted:
            self._model = self._model.get_encoder()
        self._check_arguments(model.main_input_name)

    def run(self, sample: dict[str, Any]) -> dict[str, Any]:
        arguments = {argument: self._tensor(sample[name]) for name, argument in self._arguments.items()}
        if TYPE_IDS in sample and getattr(self._model.config, "type_vocab_size", 0) > 1:
            arguments.setdefault(TYPE_IDS, self._tensor(sample[TYPE_IDS]))
        if self._uses_cache(sample):
            arguments |= self._cache_arguments(sample)
        if "encoder_outputs" in arguments:
            arguments["encoder_outputs"] = (arguments["encoder_outputs"],)
        with self._torch.inference_mode():
            result = self._model(**arguments, return_dict=True)
        arrays = {name: value.numpy() for name, value in result.items() if self._torch.is_tensor(value)}
        fields = {name: OUTPUT_ALIASES.get(name, name) for name in self._outputs}
        return {name: arrays[field] for name, field in fields.items() if field in arrays}

    def _uses_cache(self, sample: dict[str, Any]) -> bool:
        is_filled = any(
            name.startswith("past") and "encoder" not in name and each.size for name, each in sample.items()
        )
        return is_filled and bool(sample["use_cache_branch"].all() if "use_cache_branch" in sample else True)

    def _cache_arguments(self, sample: dict[str, Any]) -> dict[str, Any]:
        """Pass on a cache in optimum's layout, [batch, heads, tokens, head size]."""
        config = self._model.config
        caches = []
        for part in ("decoder.", "encoder.") if config.is_encoder_decoder else ("",):
            cache = self._transformers.DynamicCache()
            for layer in range(sum(name.startswith(PAST) and name.endswith(f".{part}key") for name in sample)):
                cache.update(
                    *(self._tensor(sample[f"{PAST}.{layer}.{part}{each}"]) for each in ("key", "value")), layer
                )
            if not cache.get_seq_length():
                raise ValueError("the samples hold a cache in a layout that is not passed on to transformers")
            caches.append(cache)
        if not config.is_encoder_decoder:
            return {PAST: caches[0]}
        # The encoder's states are not read once their keys and values are cached, but must be there.
        rows, _, length, _ = sample[f"{PAST}.0.encoder.key"].shape
        states = self._torch.zeros(rows, length, config.hidden_size)
        return {PAST: self._transformers.EncoderDecoderCache(*caches), "encoder_outputs": states}

    def _model_class(self, config: Any, outputs: list[str]) -> Any:
        has_head = any(word in name for name in outputs for word in HEAD_OUTPUTS)
        if not has_head and any(name in BARE_OUTPUTS for name in outputs):
            return self._transformers.AutoModel
        for name in config.architectures or ():
            found = getattr(self._transformers, name, None)
            if inspect.isclass(found) and issubclass(found, self._transformers.PreTrainedModel):
                return found
        return self._transformers.AutoModel

    def _check_arguments(self, main_input: str) -> None:
        accepted = inspect.signature(self._model.forward).parameters
        unknown = [name for name, argument in self._arguments.items() if argument not in accepted]
        if unknown and len(self._arguments) == 1:
            self._arguments = {unknown[0]: main_input}
        elif unknown:
            raise ValueError(f"{type(self._model).__name__} takes no input named {unknown[0]}")

    def _tensor(self, array: Any) -> Any:
        tensor = self._torch.from_numpy(array)
        if tensor.is_floating_point():
            return tensor.float()
        return tensor.long() if array.dtype.kind in "iu" else tensor
