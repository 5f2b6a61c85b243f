"""What a GGUF embedder, classifier or reranker does after its last layer, against the checkpoint."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from validator.bridges.gguf.source_settings import AnyOf, SourceSettings, Untraced
from validator.report import Finding, Severity
from validator.rules import settings as rules
from validator.steps.side_files.folder import MODULES, SideFiles
from validator.steps.side_files.pooling import modules, pooling_file, pooling_modes

# The values of `pooling_type`.
POOLING = {"mean": 1, "cls": 2, "lasttoken": 3}
RANK = 4
FIRST_LAYER, LAST_LAYER = "cls.weight", "cls.output.weight"


def expected_pooling(files: SideFiles, source: SourceSettings) -> AnyOf:
    """Give the right values of `pooling_type`, or raise Untraced."""
    has_head = FIRST_LAYER in source.file.tensors or LAST_LAYER in source.file.tensors
    is_encoder = source.file.setting("attention.causal")[0] is False
    if has_head:  # the converter marks only a decoder as a reranker, and leaves an encoder to a flag
        return AnyOf((RANK, None) if is_encoder else (RANK,))
    name = pooling_file(files)
    if name is None:
        if is_encoder and "pooling_type" in source.file.keys:
            raise Untraced  # the source may be a copy of the model without its sentence-transformers files
        return AnyOf((None,))
    modes = pooling_modes(files.json(name))
    if not files.json(name):
        raise Untraced
    mode = source.consulted[f"the pooling in {name}"] = " and ".join(modes)
    # For a mode that llama.cpp lacks, the right file leaves the pooling to its caller.
    return AnyOf((POOLING.get(mode),))


def lost_layers(stored: Collection[str], checkpoint: Collection[str], files: SideFiles) -> Iterator[Finding]:
    """Report layers that the source applies to its pooled vector, and that the converter drops."""
    # RoBERTa's head has a first layer of its own, and ignores a pooler. BERT's is one matrix, which reads the pooler.
    if "classifier.weight" in checkpoint and LAST_LAYER in stored:
        pooler = {f"cls.{name.rpartition('.')[2]}": name for name in checkpoint if "pooler.dense." in name}
        if lost := max(pooler.keys() - set(stored), default=None):  # the weight, if both are
            message = f"the classifier reads the pooler, and the file lacks {pooler[lost]}, so its scores are wrong"
            yield rules.CLASSIFIER_INCOMPLETE.at(lost, message)
    dense = [module.config.rpartition("/")[0] for module in modules(files) if module.kind == "Dense"]
    if dense and not any(name.startswith("dense_") for name in stored):
        message = f"{MODULES} applies {dense[0]} after pooling, and the file lacks it, so its embeddings differ"
        hint = "Convert with --sentence-transformers-dense-modules, or apply the layer to llama.cpp's embeddings."
        yield rules.CLASSIFIER_INCOMPLETE.at("dense_2.weight", message, hint, Severity.WARNING)
