"""`make bench`: the package against the plain form, and against the machine's limit."""

import contextlib
import importlib.util
import io
import json
import multiprocessing
import random
import resource
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import tyro

from captioning.attention.readouts import expected
from captioning.cli import guarded
from captioning.data import text
from captioning.distributed import choose_device
from captioning.evaluation.metrics import summarise
from captioning.evaluation.results import prepare_references
from captioning.model.search import beam_search
from captioning.tokens import END
from experiments import workload
from experiments.plain import twin_of
from experiments.workload import CAPTIONS, GRIDS, IMAGES, settings

Work = Callable[[int], object]  # takes the round's number


@dataclass(frozen=True)
class Flags:
    """Time training, beam search and scoring. Nothing is downloaded."""

    rounds: int = 7
    """Timed rounds, after one to warm up. Medians are printed."""
    device: str = "auto"
    """auto, cpu, cuda or mps."""
    profile: bool = False
    """Only list where a 7x7 training step spends its time."""
    json: bool = False
    """End with one line of ratios."""


def interleaved(sides: Mapping[str, Work], rounds: int, device: torch.device) -> dict[str, float]:
    """Each side's median seconds. They take turns, in a shuffled order, under the same load."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for number in range(rounds + 1):
        for name in random.Random(number).sample(list(sides), len(sides)):
            times[name].append(seconds(partial(sides[name], number), device))
    return {name: statistics.median(series[1:]) for name, series in times.items()}


def seconds(work: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - start


def matmul_rate(device: torch.device) -> float:
    """The best operations per second of several shapes, layouts and back ends."""
    dtype, scale = (torch.bfloat16, 4) if device.type == "cuda" else (torch.float32, 1)
    best = 0.0
    for shape in ((1536, 1536, 1536), (1024, 1024, 1024), (920, 9490, 512), (784, 2048, 512)):
        m, k, n = (scale * size for size in shape)
        a, b, out = (torch.randn(s, dtype=dtype, device=device) for s in ((m, k), (n, k), (m, n)))
        products: list[Callable[[], object]] = [
            partial(torch.mm, a, layout, out=out) for layout in (b.T, b.T.contiguous())
        ]
        if device.type == "cpu" and torch.backends.mkldnn.is_available():  # it has no `out`
            products.append(partial(torch.nn.functional.linear, a.to_mkldnn(), b.to_mkldnn()))
        best = max(best, *(2 * m * k * n / seconds(work, device) for work in products))
    return best


def peak_megabytes(side: str, grid: str, device: torch.device) -> float:
    """What the model and two steps add to a fresh process."""

    def peak() -> float:
        if device.type == "cuda":
            return torch.cuda.max_memory_allocated(device) / 1e6
        with contextlib.suppress(OSError), open("/proc/self/status") as status:
            # On Linux, getrusage starts from the parent's peak.
            return next(int(line.split()[1]) for line in status if "VmHWM" in line) / 1e3
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6

    before = peak()
    build = workload.our_step if side == "ours" else workload.plain_step
    step = build(settings(), GRIDS[grid], device)
    for number in range(2):
        step(workload.batch(number, GRIDS[grid], device))
    return peak() - before


def training(name: str, rounds: int, device: torch.device) -> dict[str, float]:
    grid = GRIDS[name]
    batches = [workload.batch(number, grid, device) for number in range(rounds + 1)]
    steps = {
        "plain": workload.plain_step(settings(), grid, device),
        "ours": workload.our_step(settings(), grid, device),
    }
    if name == "7x7":
        one_sample = settings("hard", estimator="paper", expected_share=0.0)
        steps["one"] = workload.our_step(one_sample, grid, device)
        steps["default"] = workload.our_step(settings("hard"), grid, device)
    sides: dict[str, Work] = {
        side: partial(lambda f, n: f(batches[n]), step) for side, step in steps.items()
    }
    rates: list[float] = []
    took = interleaved(
        sides | {"limit": lambda _: rates.append(matmul_rate(device))}, rounds, device
    )
    rate = statistics.median(rates[1:])
    tokens = statistics.median(batch.token_count for batch in batches[1:])
    share = workload.necessary_flops(settings(), grid, tokens) / took["ours"] / rate

    print(f"Training, {name}x{grid[-1]}")
    for side in ("plain", "ours"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            memory = fresh.submit(peak_megabytes, side, name, device).result()
        print(f"  {side:<6}{IMAGES * CAPTIONS / took[side]:8.1f} captions/s, peak {memory:.0f} MB")
    print(f"  {took['plain'] / took['ours']:.2f}x")
    print(f"  {share:.0%} of the matrix-multiply rate, {rate / 1e9:.0f} GFLOP/s", end=" ")
    print(f"({share * rate / max(rates):.0%} of the best round's, {max(rates) / 1e9:.0f})")
    ratios = {f"train_{name}": took["plain"] / took["ours"], f"share_{name}": share}
    if "one" in took:
        one, default = took["one"] / took["ours"], took["default"] / took["ours"]
        print(f"  A hard step over a soft one: {one:.2f} at one sample, {default:.2f} by default")
        ratios |= {"hard_cost": one, "default_hard_cost": default}
    return ratios


def search(rounds: int, device: torch.device, images: int = 48) -> dict[str, float]:
    config, grid = settings(), GRIDS["7x7"]
    decoder = workload.new_decoder(config, grid, device).eval()
    workload.teach_to_stop(decoder)
    plain = twin_of(decoder, config).eval()
    features = workload.features(images, grid, device)
    ours = partial(
        beam_search, decoder, features, expected, 3, config.max_words, config.length_penalty
    )
    sides: dict[str, Work] = {
        "plain": lambda _: [plain.beam_search(image.float(), 3) for image in features],
        "ours": lambda _: ours(),
    }
    took = interleaved(sides, min(rounds, 2), device)
    length = (ours().tokens[:, 0] > END).sum(-1).float().mean()
    print(f"Beam 3, 7x7x2048, {images} images, {length:.1f} words a caption")
    return {"beam": speed_up(took, images)}


def scoring(rounds: int, images: int = 1000) -> dict[str, float]:
    if not (shutil.which("java") and importlib.util.find_spec("pycocoevalcap")):
        print("Scoring is left out: its baseline needs Java and pycocoevalcap.")
        return {}
    from pycocoevalcap.bleu.bleu import Bleu
    from pycocoevalcap.cider.cider import Cider
    from pycocoevalcap.rouge.rouge import Rouge
    from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

    rng = np.random.default_rng(0)
    captions = [
        [" ".join(f"W{n:.0f}" for n in workload.word_ids(rng, size)) + "." for size in image]
        for image in workload.lengths(rng, (images, 1 + CAPTIONS))
    ]

    def ours(_: int) -> object:
        text._split.cache_clear()
        references = prepare_references([image[1:] for image in captions])
        return summarise(references.tally([text.tokenize(image[0]) for image in captions]))

    def theirs(_: int) -> object:
        results, references = (
            PTBTokenizer().tokenize(
                {n: [{"caption": c} for c in image[part]] for n, image in enumerate(captions)}
            )
            for part in (slice(1), slice(1, None))
        )
        with contextlib.redirect_stdout(io.StringIO()):
            return [s.compute_score(references, results) for s in (Bleu(4), Rouge(), Cider())]

    took = interleaved({"plain": theirs, "ours": ours}, min(rounds, 2), torch.device("cpu"))
    print(f"BLEU, ROUGE-L and CIDEr-D from raw text, {images} images; plain is pycocoevalcap")
    return {"score": speed_up(took, images)}


def speed_up(took: Mapping[str, float], images: int) -> float:
    for side, time_taken in took.items():
        print(f"  {side:<6}{images / time_taken:8.1f} images/s")
    print(f"  {took['plain'] / took['ours']:.2f}x")
    return took["plain"] / took["ours"]


def profile(rounds: int, device: torch.device) -> None:
    step = workload.our_step(settings(), GRIDS["7x7"], device)
    first, *batches = (workload.batch(n, GRIDS["7x7"], device) for n in range(rounds + 1))
    step(first)
    with torch.profiler.profile() as profiler:
        for batch in batches:
            step(batch)
    key = "self_cuda_time_total" if device.type == "cuda" else "self_cpu_time_total"
    print(profiler.key_averages().table(sort_by=key, row_limit=20))


def main() -> None:
    flags = tyro.cli(Flags)
    device = choose_device(flags.device)
    print(f"torch {torch.__version__} on {device}, {torch.get_num_threads()} threads")
    if flags.profile:
        profile(flags.rounds, device)
        return
    ratios: dict[str, float] = {}
    for name in GRIDS:
        ratios |= training(name, flags.rounds, device)
    ratios |= search(flags.rounds, device) | scoring(flags.rounds)
    if flags.json:
        print(json.dumps({"score": None} | {name: round(x, 3) for name, x in ratios.items()}))


if __name__ == "__main__":
    sys.exit(guarded(main))
