"""`make bench`: the default run's speed, and then the package against a plain implementation."""

import contextlib
import importlib.util
import io
import itertools
import json
import multiprocessing
import resource
import shutil
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import tyro

import captioning
from benchmarks import default_job, whole_job, workload
from benchmarks.plain_weights import plain_copy
from benchmarks.timing import Work, interleaved, matmul_rate, processor, speed_up
from benchmarks.workload import CAPTIONS, GRIDS, IMAGES, settings
from captioning.cli import guarded
from captioning.config.settings import PrecisionName, Settings
from captioning.data import tokenizers
from captioning.data.vocabulary import END
from captioning.evaluation.metrics import summarise
from captioning.evaluation.scoring import prepare_references
from captioning.model.attention.readouts import Argmax, Expected, Marginal, Readout
from captioning.model.decoder import Decoder
from captioning.model.generate import beam_search
from captioning.system.devices import Precision, autocast, choose_device, choose_precision


@dataclass(frozen=True)
class Flags:
    """Time training, beam search, encoding, start-up and scoring. Nothing is downloaded."""

    rounds: int = 7
    """Timed rounds, after one to warm up. Medians are printed."""
    device: str = "auto"
    """auto, cpu, cuda or mps."""
    precision: PrecisionName = "auto"
    """The precision of our side. The plain implementation is always in fp32."""
    profile: bool = False
    """Only list where a training step of the default soft run spends its time."""
    json: bool = False
    """End with one line of ratios."""


def peak_megabytes(side: str, chosen: Settings, grid: str, device: torch.device) -> float:
    """What the model and two steps add to a fresh process."""

    def peak() -> float:
        if device.type == "cuda":
            return torch.cuda.max_memory_allocated(device) / 1e6
        with contextlib.suppress(OSError), open("/proc/self/status") as status:
            # On Linux, getrusage starts from the parent's peak.
            return next(int(line.split()[1]) for line in status if "VmHWM" in line) / 1e3
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6

    before = peak()
    build = workload.plain_step if side == "plain" else workload.our_step
    step = build(chosen, GRIDS[grid], device)
    for number in range(2):
        step(workload.batch(number, GRIDS[grid], device))
    return peak() - before


def training(
    name: str, rounds: int, device: torch.device, precision: Precision
) -> dict[str, float]:
    grid, ours = GRIDS[name], partial(settings, precision=precision)
    batches = [workload.batch(number, grid, device) for number in range(rounds + 1)]
    soft = {"plain": settings(decoder="xu"), "xu": ours(decoder="xu"), "votes": ours()}
    hard = {"one": ours("hard", estimator="paper", expected_share=0), "default": ours("hard")}
    hard["independent"] = ours("hard", shared_draws=False)
    sides: dict[str, Work] = {}
    for side, chosen in (soft | hard if name == "7x7" else soft).items():
        step = (workload.plain_step if side == "plain" else workload.our_step)(chosen, grid, device)
        sides[side] = partial(lambda step, number: step(batches[number]), step)
    rates: list[float] = []
    sides["limit"] = lambda _: rates.append(matmul_rate(device, precision))
    took = interleaved(sides, rounds, device)
    rate = statistics.median(rates[1:])
    tokens = statistics.median(batch.token_count for batch in batches[1:])

    print(f"Training with 512 units and AdamW, {name}x{grid.depth}; limit {rate / 1e9:.0f} GFLOP/s")
    ratios: dict[str, float] = {}
    for side, chosen in soft.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            memory = fresh.submit(peak_megabytes, side, chosen, name, device).result()
        line = f"  {side:<6}{IMAGES * CAPTIONS / took[side]:8.1f} captions/s, peak {memory:.0f} MB"
        if side != "plain":
            ratio = took["plain"] / took[side]
            share = workload.necessary_flops(chosen, grid, tokens) / took[side] / rate
            key = name if side == "votes" else f"{side}_{name}"
            ratios |= {f"train_{key}": ratio, f"share_{key}": share}
            line += f", {ratio:.2f}x, {share:.0%} of the limit"
        print(line)
    if "one" in took:
        one, default = took["one"] / took["votes"], took["default"] / took["votes"]
        print(f"  A hard step over a soft one: {one:.2f} at one sample, {default:.2f} by default")
        print(f"  With --no-shared-draws: {took['independent'] / took['votes']:.2f}")
        ratios |= {"hard_cost": one, "default_hard_cost": default}
    return ratios


def search(
    rounds: int, device: torch.device, precision: Precision, images: int = 48
) -> dict[str, float]:
    chosen, grid = settings(decoder="xu"), GRIDS["7x7"]
    xu, votes = (workload.new_decoder(x, grid, device).eval() for x in (chosen, settings()))
    for decoder in (xu, votes):
        workload.teach_to_stop(decoder)
    plain, features = plain_copy(xu, chosen).eval(), workload.features(images, grid, device)
    lengths = {}

    def ours(name: str, decoder: Decoder, readout: Readout, _: int) -> None:
        with autocast(device, precision):
            limits = chosen.max_words, chosen.length_penalty
            found = beam_search(decoder, features, readout, 3, *limits).trace
        lengths[name] = (found.tokens[:, 0] > END).sum(-1).float().mean()

    sides: dict[str, Work] = {
        "plain": lambda _: [plain.beam_search(image.float(), 3) for image in features],
        "xu": partial(ours, "xu", xu, Expected()),
        "votes": partial(ours, "votes", votes, Expected()),
        "one cell": partial(ours, "one cell", votes, Argmax()),
        "marginal": partial(ours, "marginal", votes, Marginal()),
    }
    took = interleaved(sides, min(rounds, 2), device)
    words = "{xu:.1f} words a caption under xu and {votes:.1f} under votes".format_map(lengths)
    print(f"Beam 3, 7x7x2048, {images} images, {words}")
    ratios = speed_up(took, images)
    marginal = took["marginal"] / took["one cell"]
    return {"beam": ratios["votes"], "beam_xu": ratios["xu"], "marginal_cost": marginal}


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
        tokenizers._split.cache_clear()
        references = prepare_references([image[1:] for image in captions], "characters")
        return summarise(references.tally([tokenizers.tokenize(image[0]) for image in captions]))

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
    return {"score": speed_up(took, images)["ours"]}


def profile(rounds: int, device: torch.device, precision: Precision) -> None:
    with default_job.made_up_data() as config:
        setup = captioning.prepare(config.replace(device=str(device), precision=precision))
        step, batches = workload.step_of(setup.objective), setup.batches(0)
        step(next(batches))
        with torch.profiler.profile() as profiler:
            for batch in itertools.islice(batches, rounds):
                step(batch)
    key = "self_cuda_time_total" if device.type == "cuda" else "self_cpu_time_total"
    print(profiler.key_averages().table(sort_by=key, row_limit=20))


def main() -> None:
    flags = tyro.cli(Flags)
    device = choose_device(flags.device)
    precision = choose_precision(flags.precision, device)
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else processor()
    print(f"torch {torch.__version__} on {where}, {torch.get_num_threads()} threads, {precision}")
    if flags.profile:
        profile(flags.rounds, device, precision)
        return
    ratios = default_job.training(min(flags.rounds, 4), device, precision)
    for name in GRIDS:
        ratios |= training(name, flags.rounds, device, precision)
    ratios |= search(flags.rounds, device, precision)
    ratios |= whole_job.encoding_and_start(flags.rounds, device, precision) | scoring(flags.rounds)
    if flags.json:
        rounded = {name: round(x, 3) for name, x in ratios.items()}
        print(json.dumps({"precision": precision, "where": where, "score": None} | rounded))


if __name__ == "__main__":
    sys.exit(guarded(main))
