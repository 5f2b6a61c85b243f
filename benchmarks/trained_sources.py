"""The trained float models, as ONNX files, and real text and photographs to feed them."""

import shutil
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from sklearn.datasets import load_sample_images
from tokenizers import Tokenizer
from torch import nn

MINILM, RESNET, GPT2 = "Xenova/all-MiniLM-L6-v2", "timm/resnet18.a1_in1k", "distilbert/distilgpt2"
DINOV2 = "facebook/dinov2-small"
Samples = list[dict[str, np.ndarray]]
TOKENS, PIXELS = 128, 224


def published(repository: str, name: str, target: Path) -> None:
    shutil.copyfile(hf_hub_download(repository, name), target)


def export_minilm(target: Path) -> None:
    published(MINILM, "onnx/model.onnx", target)


def export_resnet(target: Path) -> None:
    model = _ResNet18()
    model.load_state_dict(load_file(hf_hub_download(RESNET, "model.safetensors")))
    _export(model, photographs(1)[0], {0: "batch"}, target)


def export_gpt2(target: Path) -> None:
    _export(_Gpt2Logits(), gpt2_text(1)[0], {0: "batch", 1: "sequence"}, target)


def export_dinov2(target: Path) -> None:
    _export(_Dinov2Features(), photographs(1)[0], {0: "batch"}, target)


def minilm_text(count: int) -> Samples:
    samples = []
    tokenizer = _tokenizer(MINILM)
    first, last = (tokenizer.token_to_id(token) for token in ("[CLS]", "[SEP]"))
    for ids in _passages(tokenizer, count):
        ids[0, 0], ids[0, -1] = first, last
        samples.append({"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)})
    return samples


def gpt2_text(count: int) -> Samples:
    return [{"input_ids": ids} for ids in _passages(_tokenizer(GPT2), count)]


def photographs(count: int) -> Samples:
    """Random crops of the two photographs that come with scikit-learn, with ImageNet's normalization."""
    rng, images = np.random.default_rng(0), load_sample_images().images
    samples = []
    for index in range(count):
        image = images[index % len(images)]
        top, left = (rng.integers(size - PIXELS) for size in image.shape[:2])
        crop = (image[top : top + PIXELS, left : left + PIXELS] / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
        samples.append({"pixels": crop.transpose(2, 0, 1)[None].astype(np.float32, order="C")})
    return samples


def _tokenizer(repository: str) -> Tokenizer:
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _passages(tokenizer: Tokenizer, count: int) -> list[np.ndarray]:
    """Evenly spaced passages of the Python language reference, which is English prose that every Python carries."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    ids = np.array([tokenizer.encode(text, add_special_tokens=False).ids], np.int64)
    return [ids[:, start : start + TOKENS].copy() for start in np.linspace(0, ids.size - TOKENS, count, dtype=int)]


def _export(model: nn.Module, sample: dict[str, np.ndarray], axes: dict[int, str], target: Path) -> None:
    # Without constant folding, BatchNormalization stays a node and a tied weight is stored once.
    torch.onnx.export(
        model.eval(),
        tuple(map(torch.from_numpy, sample.values())),
        target,
        input_names=list(sample),
        output_names=["logits"],
        dynamic_axes=dict.fromkeys([*sample, "logits"], axes),
        opset_version=17,
        do_constant_folding=False,
        dynamo=False,
    )


class _Gpt2Logits(nn.Module):
    def __init__(self) -> None:
        from transformers import GPT2LMHeadModel

        super().__init__()
        self.model = GPT2LMHeadModel.from_pretrained(GPT2, attn_implementation="eager")

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids).logits


class _Dinov2Features(nn.Module):
    """Its position table is resized inside the graph, so an optimizer that folds constants stores another table."""

    def __init__(self) -> None:
        from transformers import Dinov2Model

        super().__init__()
        self.model = Dinov2Model.from_pretrained(DINOV2, attn_implementation="eager")

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.model(pixels).last_hidden_state


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend([nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class _ResNet18(nn.Module):
    """ResNet-18 under timm's parameter names. timm itself would bring in torchvision."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(_Block(inputs, outputs), _Block(outputs, outputs))
            for inputs, outputs in ((64, 64), (64, 128), (128, 256), (256, 512))
        )
        self.fc = nn.Linear(512, 1000)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))
