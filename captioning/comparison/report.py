"""Writes the report: one HTML page, and a folder with its tables and plots for a paper."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from captioning.comparison import descriptions, findings, gallery
from captioning.comparison.finished import SPLIT_NAMES, FinishedRun, ReportSplit
from captioning.comparison.folders import files_folder
from captioning.comparison.labels import short_labels
from captioning.comparison.results import first_runs, read_results
from captioning.comparison.study import FEWEST, ROWS, pool_runs
from captioning.comparison.verdict import verdict
from captioning.runs.formats import write_record
from captioning.system import files, outputs
from captioning.system.console import progress, reporting
from captioning.system.errors import CaptioningError
from captioning.viz import html, overlays, plots
from captioning.viz.tables import latex_table

PRINTED = ("settings", "key", "scores", "differences")  # the tables that the console shows
SUFFIXES = ("csv", "md", "tex", "pdf", "png")
CURVES = {
    "nll": "training loss per token",
    "val_cider": "validation CIDEr",
    "entropy": "attention entropy, nats",
}


@reporting()
def report(
    runs: Mapping[str, Sequence[str | Path]] | Sequence[str | Path] | str | Path,
    out: str | Path = "report.html",
    *,
    names: Mapping[str, str] | None = None,
    baseline: str | None = None,
    readouts: Mapping[str, Sequence[str]] | Sequence[str] | str = (),
    split: ReportSplit = "test",
    trust: bool = False,
) -> dict[str, Any]:
    """Compare finished runs on one page, pooling those that differ only in the seed.

    `runs` are run folders or the folder that `compare` wrote, or a mapping from each arm's name to
    its folders. `names` maps a folder to the name of its arm, in place of the run's own.
    With `baseline`, an arm's name or a run's folder, every other arm is compared with that one.
    Each of `readouts` adds an arm for every model that has it; a mapping gives each arm its own.
    With `split="val"`, the report is on the validation images and shows nothing of the test split.
    That split and other read-outs are scored when first asked for, which loads the models.
    `trust` then allows the plug-ins that they name to be imported.

    Returns the study's numbers, with the verdict and main tables under "text".
    """
    page = Path(out)
    if split not in SPLIT_NAMES:
        raise CaptioningError(f"--split cannot be {split!r}. Choose from: val, test.")
    if page.suffix.lower() not in (".html", ".htm"):
        raise CaptioningError(f"The report is a web page, so --out {out} should end in .html.")
    outputs.refuse_foreign(page)
    if isinstance(runs, Mapping):
        names = {str(folder): arm for arm, folders in runs.items() for folder in folders}
        runs = list(names)
    runs = [runs] if isinstance(runs, str | Path) else runs
    readouts = [readouts] if isinstance(readouts, str) else readouts
    results = read_results(runs, names or {}, readouts, split, trust)
    study = pool_runs(results, _find_arm(baseline, results) if baseline else None)
    study["verdict"] = verdict(study)
    folder = files_folder(page)
    written = _write_files(folder, results, study)
    links = {name: quote(f"{folder.name}/{name}", errors="surrogateescape") for name in written}
    files.write_text(page, _page(results, study, links))
    tables = findings.tables(study)
    printed = [tables[name].text() for name in PRINTED if tables[name].rows]
    return study | {"text": "\n\n".join([*printed, findings.method(study), study["verdict"]])}


def _find_arm(name: str, results: Sequence[FinishedRun]) -> str:
    """Returns the arm that `name` means: its name, its short label, or one of its run folders."""
    labels = short_labels(result.arm for result in results)
    for result in results:
        if name in (result.arm, labels[result.arm]) or Path(name) == result.run.folder:
            return result.arm
    raise CaptioningError(
        f"--baseline {name} is not among the arms. Choose from: {', '.join(labels.values())}."
    )


def _write_files(folder: Path, results: Sequence[FinishedRun], study: findings.Study) -> list[str]:
    """Writes the tables and plots into `folder`, and returns the files' names.

    The CSV files are for programs to read, so they have the arms' full names and not their labels.
    """
    labels, firsts = study["labels"], first_runs(results, study["baseline"])
    tables = findings.tables(study)
    whole = findings.tables({**study, "labels": {arm: arm for arm in labels}})
    pairs = gallery.subtractions(firsts, study["baseline"])
    texts = {"images.csv": gallery.table(firsts, pairs).csv()}
    for name, table in tables.items():
        if table.rows:
            texts[f"{name}.csv"] = (table if name == "key" else whole[name]).csv()
            note = findings.note_under(table, study)
            texts[f"{name}.md"] = table.markdown() + (note and f"\n{note}\n")
            texts[f"{name}.tex"] = latex_table(table, findings.SETUP, note)
    for name, text in texts.items():
        files.write_text(folder / name, text)
    write_record(folder / "study.json", study)

    styles = plots.line_styles(labels.values())
    figures = {"learning-curves": plots.learning_curves(curves(results, labels), styles)}
    if _has_sizes(results):
        figures["score-by-size"] = _size_plot(study)
    pictures = {f"{name}.{kind}": x for name, x in figures.items() for kind in ("pdf", "png")}
    for name, figure in pictures.items():
        plots.save_plot(figure, folder / name)
    written = [*texts, *pictures, "study.json"]
    sheet = gallery.sheet([replace(run, arm=labels[run.arm]) for run in firsts[:2]])
    if sheet:
        overlays.save_picture(folder / "side-by-side.png", sheet)
        written.append("side-by-side.png")

    ours = {f"{x}.{end}" for x in (*tables, "score-by-size", "side-by-side") for end in SUFFIXES}
    for stale in ours - {*written}:  # left by an earlier report that had more to show
        (folder / stale).unlink(missing_ok=True)
    return written


def _page(results: Sequence[FinishedRun], study: findings.Study, links: Mapping[str, str]) -> str:
    labels, firsts = study["labels"], first_runs(results, study["baseline"])
    runs = [replace(run, arm=labels[run.arm]) for run in firsts]
    styles, views = plots.line_styles(labels.values()), gallery.views(runs)
    pairs = gallery.subtractions(firsts, study["baseline"])
    disagreements = gallery.disagreements(runs, pairs)
    soft = [view.boxes for view in views if not view.hard]
    images = progress(runs[0].images, "Making thumbnails", "image")
    thumbnails = [gallery.photo_uri(image, gallery.THUMBNAIL_SIDE) for image in images]
    return html.render_report(
        study=study,
        split=SPLIT_NAMES[study["split"]],
        rows=study[ROWS],
        method=findings.method(study),
        descriptions=descriptions.describe(study),
        fewest=FEWEST,
        tables=findings.tables(study),
        links=links,
        curves={
            title: _plot_uri(plots.learning_curves({title: lines}, styles, plots.PHONE))
            for title, lines in curves(results, labels).items()
        },
        sizes=_has_sizes(results) and _plot_uri(_size_plot(study, plots.PHONE)),
        runs=runs,
        views=views,
        scale=soft and overlays.scale_text(soft),
        gallery=gallery.sections(runs, disagreements),
        disagreements=disagreements,
        pairs=pairs,
        photo_uri=gallery.photo_uri,
        subtractions=[f"{runs[a].arm} − {runs[b].arm}" for a, b in pairs],
        lines=gallery.lines(runs),
        thumbnails=thumbnails,
    )


def _plot_uri(figure: plots.Figure) -> str:
    return html.data_uri(plots.render(figure, "png", dpi=220), "png")


def curves(results: Sequence[FinishedRun], labels: Mapping[str, str]) -> plots.Curves:
    """Returns the learning curves of the runs at the largest training size."""
    found = defaultdict(list)
    for result in results:
        if result.size != results[0].size or result.is_other_readout:
            continue
        rows = result.run.metrics()
        per_epoch = rows[-1]["step"] / result.summary["epochs"]
        for row in rows:
            if "reward" in row:  # the self-critical stage logs the loss of sampled captions
                del row["nll"]
        for name, title in CURVES.items():
            points = [(row["step"] / per_epoch, row[name]) for row in rows if name in row]
            if points:
                found[title].append((labels[result.arm], points))
    return found


def _has_sizes(results: Sequence[FinishedRun]) -> bool:
    """Whether there are several training sizes. A fine-tuned run's parent does not count."""
    parents = [result.parent for result in results]
    return len({result.size for result in results if result not in parents}) > 1


def _size_plot(study: findings.Study, width: float = plots.COLUMN) -> plots.Figure:
    points = defaultdict(list)
    for row in study[ROWS]:
        cider = row["scores"]["cider"]
        point = row["train_images"], cider["mean"], cider["margin"]
        points[study["labels"][row["arm"]]].append(point)
    score = f"{SPLIT_NAMES[study['split']]} CIDEr"
    return plots.score_by_size(points, plots.line_styles(points), score, width)
