"""A model as three ONNX graphs, and the script that runs them without torch.

    encoder.onnx   pixels                          -> cells
    start.onnx     cells                           -> memory_*, state_*
    step.onnx      memory_*, state_*, word, position -> log_probs, attention, next_state_*

Each takes one photograph and one caption. The memory and the state are the tensors of the decoder's
own trees, in order, so any decoder serves if torch can export its `start` and `step`.
"""

import contextlib
import copy
import importlib.util
import inspect
import io
import json
import logging
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves

from captioning.data import images, tokenizers
from captioning.data.vocabulary import START
from captioning.inference.captioner import Captioner
from captioning.model.attention.readouts import find_readout
from captioning.system.console import log, waiting
from captioning.system.errors import CaptioningError

SDPA = torch.ops.aten.scaled_dot_product_attention.default


def require_extra() -> None:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise CaptioningError("--onnx needs an extra: pip install 'show-attend-tell[onnx]'")


def onnx_files(model: Captioner, int8: bool = False) -> dict[str, bytes]:
    """Returns each file's content by its name. The model must be on the CPU and in fp32."""
    size, cells = model.encoder.size, torch.rand(1, *model.encoder.shape).flatten(1, 2)
    pixels = torch.zeros(1, size, size, 3, dtype=torch.uint8)

    def encode(pixels: Tensor) -> Tensor:
        grid = model.encoder(model.encoder.as_images(pixels))
        return grid.half().float().flatten(1, 2)  # rounded as the training features were

    with torch.no_grad(), waiting("Converting to ONNX"), _quietly():
        graphs = _decoder_graphs(model, cells)
        graphs["encoder.onnx"] = _graph(model.encoder, encode, {"pixels": pixels}, ["cells"])
        if int8:
            graphs = {name: in_int8(graph) for name, graph in graphs.items()}
    weights = sum(x.numel() for x in model.encoder.parameters())
    if int8 and len(graphs["encoder.onnx"]) > 3 * weights:
        log.warning("--int8 leaves convolutions in fp32, so %s hardly shrinks.", model.encoder.name)
    return graphs | {
        "onnx.json": json.dumps(_config(model)).encode(),
        "caption.py": _script(),
        "ENCODER-LICENSE.txt": model.encoder.licence_notice().encode(),
    }


def _decoder_graphs(model: Captioner, cells: Tensor) -> dict[str, bytes]:
    """Exports the decoder's `start` and `step`, with its memory and state as flat tensors."""
    decoder, readout = copy.deepcopy(model.decoder).eval(), find_readout(model.settings.readout)
    word, grid = torch.tensor([[START]]), model.encoder.shape[:2]
    memory = decoder.prepare_for(readout, cells)
    states = [decoder.start(memory, 1)]
    for position in torch.arange(3).view(3, 1, 1):
        states.append(decoder.step(memory, states[-1], word, position, readout)[0])
    # The example is a later state, as torch takes a dimension of size 0 or 1 to be fixed.
    fixed, earlier, state = map(_tensors, (memory, states[2], states[3]))
    names = [f"memory_{n}" for n in range(len(fixed))] + [f"state_{n}" for n in range(len(state))]
    growing = [
        {axis: torch.export.Dim.DYNAMIC for axis in range(x.ndim) if x.shape[axis] != y.shape[axis]}
        for x, y in zip([*fixed, *earlier], [*fixed, *state], strict=True)
    ]

    def start(cells: Tensor) -> list[Tensor]:
        own = decoder.prepare_for(readout, cells)
        return [x.clone() for x in _tensors((own, decoder.start(own, 1)))]

    def step(word: Tensor, position: Tensor, *tensors: Tensor) -> list[Tensor]:
        own, before = _with_tensors((memory, states[3]), tensors)
        after, logits, attention = decoder.step(own, before, word, position, readout)
        weights = attention.weights[0, 0, : cells.shape[1]].view(grid)  # without a sentinel's
        return [logits[0, 0].log_softmax(-1), weights, *(x.clone() for x in _tensors(after))]

    inputs = {"word": word, "position": torch.tensor([[3]])}
    inputs |= {name: x.clone() for name, x in zip(names, [*fixed, *state], strict=True)}
    outputs = ["log_probs", "attention", *(f"next_{name}" for name in names[len(fixed) :])]
    return {
        "step.onnx": _graph(decoder, step, inputs, outputs, [{}, {}, *growing]),
        "start.onnx": _graph(decoder, start, {"cells": cells}, names),
    }


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _with_tensors(tree: Any, tensors: Sequence[Tensor]) -> Any:
    """Returns `tree` with its tensors replaced, in order, by `tensors`."""
    (leaves, structure), new = tree_flatten(tree), iter(tensors)
    return structure.unflatten([next(new) if isinstance(x, Tensor) else x for x in leaves])


class _Function(nn.Module):
    """Wraps a function of tensors, and the module whose weights it uses, for `torch.export`."""

    def __init__(self, owner: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.owner, self.function = owner, function

    def forward(self, tensors: list[Tensor]) -> Any:
        return self.function(*tensors)


def _graph(
    owner: nn.Module,
    function: Callable[..., Any],
    inputs: dict[str, Tensor],
    outputs: list[str],
    growing: list[dict[int, Any]] | None = None,
) -> bytes:
    """Exports `function` to ONNX. `growing` gives the axes of each input whose size may vary."""
    from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass

    try:
        traced = torch.export.export(
            _Function(owner, function).eval(),
            (list(inputs.values()),),
            dynamic_shapes=growing and (growing,),
        )
        if any(node.target == SDPA and node.meta["val"].ndim != 4 for node in traced.graph.nodes):
            spelt_out = torch.export.default_decompositions()[SDPA]  # ONNX's takes 4-D alone
            traced = traced.run_decompositions({SDPA: spelt_out})
        program: Any = torch.onnx.export(
            traced, input_names=list(inputs), output_names=outputs, verbose=False
        )
    except Exception as error:  # tracing passes on whatever the model's own code raises
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:200]
        raise CaptioningError(
            f"torch cannot convert this model's {type(owner).__name__} to ONNX ({cause}). It must "
            "not draw at random or branch on a tensor's values. Export it without --onnx."
        ) from error
    ClearMetadataAndDocStringPass()(program.model)  # its stack traces hold this machine's paths
    return program.model_proto.SerializeToString()


def in_int8(graph: bytes) -> bytes:
    """Quantises the matrix products and word embeddings to 8 bits, with a scale for each column.

    The values are unsigned, because signed sums overflow on processors that have only AVX2.
    """
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic

    network = onnx.load_from_string(graph)
    del network.graph.value_info[:]  # the quantiser transposes weights, and keeps their old shapes
    vectors = {x.name for x in network.graph.initializer if len(x.dims) != 2}
    spared = [x.name for x in network.graph.node if x.op_type != "Gemm" and vectors & {*x.input}]
    options = {"per_channel": True, "weight_type": QuantType.QUInt8, "nodes_to_exclude": spared}
    with tempfile.TemporaryDirectory() as folder:
        file, kinds = Path(folder, "int8.onnx"), ["MatMul", "Gather"]
        quantize_dynamic(network, file, kinds, **options)
        return file.read_bytes()


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hides the converters' warnings, which a user can do nothing about."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _config(model: Captioner) -> dict[str, Any]:
    """The content of onnx.json: the search's settings, the vocabulary, and how to join words.

    The script has no tokenizer, so each word's spacing is found here by trying it.
    """
    words, tokenizer = model.vocabulary.words, model.vocabulary.tokenizer

    def style(join: Callable[[list[str]], str], spellings: dict[str, str]) -> dict[str, Any]:
        before = {word for word in words if " " not in join(["a", word])}
        after = {word for word in words if " " not in join([word, "a"])}
        unspaced = {word for word in words if " " not in join([word, word])} - before - after
        kinds = {"no_space_before": before, "no_space_after": after, "unspaced": unspaced}
        return {"spellings": spellings} | {name: sorted(kind) for name, kind in kinds.items()}

    stops = {word: tokenizers.full_stop(word) for word in words}
    stops = {word: stop for word, stop in stops.items() if stop != "."}
    kept = ("beam", "max_words", "length_penalty", "no_repeat")
    return {name: getattr(model.settings, name) for name in kept} | {
        "image_size": model.encoder.size,
        "words": words,
        "caption": style(lambda pair: tokenizers.detokenize(pair, tokenizer), {}),
        "sentence": style(lambda pair: tokenizers.sentence(pair, {}), model.spellings)
        | {"full_stops": stops, "stops": tokenizers.STOPS},
    }


def _script() -> bytes:
    """`onnx_caption.py`, with a copy of the one function that it imports from this package."""
    script = Path(__file__).with_name("onnx_caption.py").read_text(encoding="utf-8")
    script = re.sub(r"\nfrom captioning\..*\n", "", script)
    script = script.replace("import json\n", "import io\nimport json\n")
    script = script.replace("import Image\n", "import Image, ImageCms, ImageOps\n")
    copied = f"{inspect.getsource(images.as_shown)}\n\n{inspect.getsource(images.in_srgb)}"
    return script.replace("def main(", f"{copied}\n\ndef main(").encode()
