"""Runs a language model through transformers without holding its matrices.

Each matrix is a tensor without values, which transformers loads, renames, stacks and ties as it does any other. When
the model uses one, the parent is asked for the product. So loading and running are tasks that pause: each request
returns the task's next question, or its result.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

QUESTION_FILE = "question.npy"
ANSWER_FILE = "answer.npy"
# Operators that leave the values as they are, and those that only move them.
COPIES = ("detach", "alias", "clone", "_to_copy")
MOVES = ("stack", "cat", "transpose", "t", "permute", "select", "slice", "split", "split_with_sizes", "view")

Ask = Callable[..., Any]


class Held(NamedTuple):
    """A tensor of the parent's, or the part of it at an index along its first axes."""

    name: str
    place: tuple[int, ...] = ()


class Moved(NamedTuple):
    """The result of one of the `MOVES`, which is worked out when it is needed."""

    operator: Any
    arguments: tuple[Any, ...]
    output: int | None = None
    """Which one, if the operator has several."""

    @property
    def name(self) -> str:
        return str(self.operator.overloadpacket.__name__)

    def axes(self, rank: int) -> list[int]:
        """The axes that a stack, a cat or a transpose works along."""
        return [axis % rank for axis in self.arguments[1:] or [0]]


def _absent_type(torch: Any, ask: Ask) -> Any:
    """Define the class of tensors without values. That needs torch, which only the child imports."""
    functional = torch.nn.functional

    def mapped(function: Callable[[Any], Any], value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(mapped(function, item) for item in value)
        return function(value) if isinstance(value, Absent) else value

    def values(tensor: Any) -> Any:
        origin = tensor.origin
        if isinstance(origin, Held):
            return ask("read", None, **origin._asdict()).to(tensor.dtype)
        result = origin.operator(*mapped(values, origin.arguments))
        return (result if origin.output is None else result[origin.output]).contiguous().to(tensor.dtype)

    def moved(operator: Any, arguments: tuple[Any, ...]) -> Any:
        result = operator(*mapped(lambda each: torch.empty(each.shape, dtype=each.dtype, device="meta"), arguments))
        if torch.is_tensor(result):
            return Absent(result.shape, result.dtype, Moved(operator, arguments))
        return [Absent(part.shape, part.dtype, Moved(operator, arguments, index)) for index, part in enumerate(result)]

    def expert(stack: Any, index: int) -> Any:
        """Take one matrix of a stack, without the others' values."""
        origin = stack.origin
        if isinstance(origin, Held):
            return Absent(stack.shape[1:], stack.dtype, Held(origin.name, (*origin.place, index)))
        if origin.name == "stack" and origin.axes(stack.ndim) == [0]:
            return origin.arguments[0][index].to(stack.dtype)
        if origin.name in ("cat", "transpose") and 0 not in origin.axes(stack.ndim):
            parts = mapped(lambda part: expert(part, index), origin.arguments[0])
            return moved(origin.operator, (parts, *(axis - 1 for axis in origin.axes(stack.ndim)))).to(stack.dtype)
        return values(stack)[index]

    def product(inputs: Any, matrix: Any) -> Any:
        origin = matrix.origin
        if isinstance(origin, Held):
            return ask("multiply", inputs, **origin._asdict())
        if origin.name == "cat" and origin.axes(2) == [0]:
            return torch.cat([product(inputs, part) for part in origin.arguments[0]], -1)
        return functional.linear(inputs.float(), values(matrix).float())

    def linear(input: Any, weight: Any, bias: Any = None) -> Any:
        """Sum in float32 whatever the model's type, as GPUs do."""
        result = product(input, weight)
        return (result if bias is None else result + bias).to(input.dtype)

    class Absent(torch.Tensor):  # type: ignore[misc]
        origin: Held | Moved

        def __new__(cls, shape: Any, dtype: Any, origin: Held | Moved) -> Any:
            tensor = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device="cpu")
            tensor.origin = origin
            return tensor

        def __init__(self, shape: Any, dtype: Any, origin: Held | Moved) -> None:
            pass

        @classmethod
        def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
            given: list[Any] = [*arguments, None, None]
            first, second = given[:2]
            if function is functional.linear and isinstance(second, cls) and second.ndim == 2:
                return linear(*arguments, **options or {})
            if function is functional.embedding and isinstance(second, cls) and isinstance(second.origin, Held):
                return ask("gather", first, **second.origin._asdict()).to(second.dtype)
            is_one_index = type(second) is int or (type(second) is torch.Tensor and second.shape == ())
            if function is torch.Tensor.__getitem__ and is_one_index and first.ndim > 2:
                return expert(first, range(first.shape[0])[second])
            if function is torch.equal:  # asked of a head that may be tied, which can as well stay as it is stored
                return False
            with torch._C.DisableTorchFunctionSubclass():
                return function(*arguments, **options or {})

        @classmethod
        def __torch_dispatch__(cls, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
            name = operator.overloadpacket.__name__
            options = options or {}
            first = arguments[0]
            if name in COPIES:
                return cls(first.shape, options.get("dtype") or first.dtype, first.origin)
            if name in MOVES and all(isinstance(each, cls) for each in (first if type(first) is list else [first])):
                return moved(operator, arguments)
            if name == "zero_":  # a model's initialization, which the loaded values replace
                return first
            if operator._schema.is_mutable and isinstance(first, cls):
                raise NotImplementedError(f"the model changes a weight as it runs ({name})")
            return operator(*mapped(values, arguments), **options)

    return Absent


class Backend:
    def __init__(self) -> None:
        import torch
        import transformers

        self._torch: Any = torch
        self._transformers: Any = transformers
        self._transformers.logging.set_verbosity_error()
        self._transformers.logging.disable_progress_bar()
        torch.set_num_threads(1)  # the parent does nearly all the arithmetic
        self._absent = _absent_type(torch, self._ask)
        self._model: Any = None
        self._questions: SimpleQueue[dict[str, Any] | BaseException] = SimpleQueue()
        self._answers: SimpleQueue[None] = SimpleQueue()
        self._transformers.cache_utils.Cache.update = self._through_cache

    def version(self) -> str:
        return str(self._transformers.__version__)

    def load(self, folder: str, shapes: dict[str, list[int]], dtype: str) -> dict[str, Any]:
        """Build the model of the folder's config.json. The result lists the weights that it lacks."""
        return self._begin(partial(self._load, folder, shapes, getattr(self._torch, dtype)))

    def predict(self, tokens: list[int], logits: str, rounds_cache: bool) -> dict[str, Any]:
        """Run the model on one sequence, and write its logits as float32."""
        return self._begin(partial(self._predict, tokens, logits, rounds_cache))

    def resume(self) -> dict[str, Any]:
        self._answers.put(None)
        return self._next_question()

    def _begin(self, task: Callable[[], Any]) -> dict[str, Any]:
        def work() -> None:
            try:
                with self._torch.no_grad():
                    self._questions.put({"result": task()})
            except BaseException as error:  # raised again by the thread that replies
                self._questions.put(error)

        threading.Thread(target=work, daemon=True).start()
        return self._next_question()

    def _next_question(self) -> dict[str, Any]:
        question = self._questions.get()
        if isinstance(question, BaseException):
            raise question
        return question

    def _ask(self, question: str, tensor: Any, **details: Any) -> Any:
        """Pause until the parent has answered. Each file is removed by its reader."""
        if tensor is not None:
            np.save(QUESTION_FILE, (tensor.float() if tensor.is_floating_point() else tensor).numpy())
        self._questions.put({"question": question, **details})
        self._answers.get()
        if not Path(ANSWER_FILE).exists():
            return None
        answer = np.load(ANSWER_FILE, allow_pickle=False)
        Path(ANSWER_FILE).unlink()
        return self._torch.from_numpy(answer)

    def _load(self, folder: str, shapes: dict[str, list[int]], dtype: Any) -> list[str]:
        self._model = None
        safely = {"trust_remote_code": False, "local_files_only": True}
        config = self._transformers.AutoConfig.from_pretrained(folder, **safely)
        model_class = self._model_class(config)
        weights = {name: self._weight(name, shape) for name, shape in shapes.items()}
        model, report = model_class.from_pretrained(
            None, config=config, state_dict=weights, dtype=dtype, attn_implementation="eager", output_loading_info=True
        )
        model.set_experts_implementation("eager")
        self._watch_blocks(model)
        self._model = model.eval()
        return sorted(report["missing_keys"])

    def _weight(self, name: str, shape: list[int]) -> Any:
        if len(shape) < 2:
            return self._ask("read", None, name=name, place=())
        return self._absent(shape, self._torch.float32, Held(name))

    def _model_class(self, config: Any) -> Any:
        transformers = self._transformers
        named = [getattr(transformers, name, None) for name in config.architectures or ()]
        classes = [each for each in named if inspect.isclass(each) and issubclass(each, transformers.PreTrainedModel)]
        found: Any = classes[0] if classes else transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
        if found is None or not found.can_generate() or config.is_encoder_decoder:
            raise ValueError(f"{found.__name__ if found else config.model_type} is not a decoder that generates text")
        return found

    def _watch_blocks(self, model: Any) -> None:
        """Show the parent what each block gives. The blocks are the outermost lists of modules."""
        lists: list[str] = []
        for name, module in model.named_modules():
            if isinstance(module, self._torch.nn.ModuleList) and not name.startswith(tuple(lists)):
                lists.append(f"{name}.")
                for index, block in enumerate(module):
                    block.register_forward_hook(partial(self._show, f"{name}.{index}", (index + 1) / len(module)))

    def _show(self, name: str, done: float, block: Any, inputs: Any, output: Any) -> None:
        state = output[0] if isinstance(output, tuple) else output
        if self._torch.is_tensor(state):
            self._ask("watch", state, name=name, done=done)

    def _through_cache(self, keys: Any, values: Any, layer_idx: int, *_: Any, **__: Any) -> tuple[Any, Any]:
        """Stands in for the cache, which starts empty and is not needed again: round, and keep nothing."""
        keys, values = (
            self._ask("cache", tensor, layer=layer_idx, part=part).to(tensor.dtype)
            for part, tensor in (("k", keys), ("v", values))
        )
        return keys, values

    def _predict(self, tokens: list[int], logits: str, rounds_cache: bool) -> int:
        result = self._model(input_ids=self._torch.tensor([tokens]), use_cache=rounds_cache).logits[0]
        result.float().numpy().tofile(logits)
        return int(result.shape[-1])
