"""The quant config."""

import json
from pathlib import Path

from validator.settings import QuantConfig


def load_quant_config(text: str) -> QuantConfig:
    data = json.loads(text if text.startswith("{") else Path(text).read_text())
    return QuantConfig(
        (*data.get("exclude", ()), *data.get("exclude_initializers", ())),
        tuple(data.get("nodes_to_exclude", ())),
        tuple(data.get("op_types_to_quantize", ())),
        data.get("max_samples", 200),
        data.get("random_seed", data.get("seed")),
    )
