"""The report: one HTML page, and beside it the same tables and plots as files for a paper."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from matplotlib.figure import Figure

from captioning.comparison import findings, gallery
from captioning.comparison.results import FinishedRun, find_arm, leaders, read_results
from captioning.comparison.study import ROWS, key, pool_runs, relabelled, short_labels
from captioning.runs.formats import write_record
from captioning.system import files
from captioning.system.console import reporting
from captioning.system.errors import CaptioningError
from captioning.viz import html, overlays, plots
from captioning.viz.tables import Table, latex_table

# The files that only some studies have, and that an earlier report may have left.
OCCASIONAL = (
    *("differences", "grounding", "grounding-references", "movement", "faithfulness", "key"),
    *("score-by-size", "side-by-side"),
)
SUFFIXES = ("csv", "md", "tex", "pdf", "png")


@reporting()
def report(
    runs: Sequence[str | Path] | str | Path,
    out: str | Path = "report.html",
    *,
    names: Mapping[str, str] | None = None,
    baseline: str | None = None,
    readouts: Sequence[str] | str = (),
) -> dict[str, Any]:
    """Compare finished runs, pooling those that differ in the seed alone.

    `names` maps a run's folder to the name of its arm, in place of one made from its settings.
    With `baseline`, an arm's name or a run's folder, every other arm is compared with that one.
    Each of `readouts` adds an arm for every model that it is not the default of.
    Returns the study's numbers, with the verdict and main tables under "text".
    """
    if (page := Path(out)).suffix.lower() not in (".html", ".htm"):
        raise CaptioningError(f"The report is a web page, so --out {out} should end in .html.")
    runs = [runs] if isinstance(runs, str | Path) else runs
    results = read_results(runs, names or {}, [readouts] if isinstance(readouts, str) else readouts)
    short = short_labels(result.arm for result in results)
    study = pool_runs(results, baseline and find_arm(baseline, results, short))
    study |= {"verdict": findings.verdict(study), "labels": short}
    shown = relabelled(study, short)
    tables = findings.tables(shown) | {"key": key(short)}
    firsts = leaders(results, study["baseline"])
    featured = _featured(firsts, shown)

    folder = page.with_name(f"{page.stem}-files")
    written = _write_files(folder, results, firsts, featured, study, shown, tables)
    for stale in {f"{name}.{suffix}" for name in OCCASIONAL for suffix in SUFFIXES} - {*written}:
        (folder / stale).unlink(missing_ok=True)
    links = {name: quote(f"{folder.name}/{name}", errors="surrogateescape") for name in written}
    files.write_text(page, _page(results, firsts, featured, shown, tables, links))
    main = [tables[name].text() for name in ("scores", "differences", "key") if tables[name].rows]
    return study | {"text": "\n\n".join([*main, findings.method(shown), findings.verdict(shown)])}


def _write_files(
    folder: Path,
    results: Sequence[FinishedRun],
    firsts: Sequence[FinishedRun],
    featured: Sequence[FinishedRun],
    study: Mapping[str, Any],
    shown: Mapping[str, Any],
    tables: Mapping[str, Table],
) -> list[str]:
    """Returns their names. CSV is for programs, so it has the arms' and read-outs' own names."""
    short = study["labels"]
    exact = {
        **tables,
        **findings.tables(study),
        "scores": findings.scores_table(study, plain=False),
    }
    texts = {"images.csv": gallery.table(firsts, study["baseline"]).csv()}
    for name, table in tables.items():
        if table.rows:
            texts[f"{name}.csv"], texts[f"{name}.md"] = exact[name].csv(), table.markdown()
            texts[f"{name}.tex"] = latex_table(table, findings.SETUP)
    for name, text in texts.items():
        files.write_text(folder / name, text)
    write_record(folder / "study.json", study)

    lines = curves(results, short)
    figures = {"learning-curves": plots.learning_curves(lines, palette(shown))}
    if has_sizes(results):
        figures["score-by-size"] = size_plot(shown)
    pictures = {f"{name}.{kind}": x for name, x in figures.items() for kind in ("pdf", "png")}
    for name, figure in pictures.items():
        plots.save_plot(figure, folder / name)
    if sheet := gallery.sheet(featured, short):
        overlays.save_picture(folder / "side-by-side.png", sheet)
    return [*texts, *pictures, "study.json", *["side-by-side.png"] * bool(sheet)]


def _featured(firsts: Sequence[FinishedRun], shown: Mapping[str, Any]) -> list[FinishedRun]:
    """The two runs whose maps are drawn: those of the verdict's arms."""
    pair = findings.headline(shown)
    named = (pair.get("first"), pair.get("second"))
    return sorted(firsts, key=lambda result: shown["labels"][result.arm] not in named)[:2]


def _page(
    results: Sequence[FinishedRun],
    firsts: Sequence[FinishedRun],
    featured: Sequence[FinishedRun],
    shown: Mapping[str, Any],
    tables: Mapping[str, Table],
    links: Mapping[str, str],
) -> str:
    short, styles = shown["labels"], palette(shown)
    drawn = [short[result.arm] for result in featured]
    baseline = next((arm for arm in short if short[arm] == shown["baseline"]), None)
    return html.render_report(
        data=shown["data"],
        verdict=findings.verdict(shown),
        method=findings.method(shown),
        kinds={result.settings.attention for result in results},
        seeds=max(len(row["seeds"]) for row in shown[ROWS]),
        tables=tables,
        links=links,
        curves={
            title: html.plot_uri(plots.learning_curves({title: lines}, styles, plots.PHONE))
            for title, lines in curves(results, short).items()
        },
        sizes=has_sizes(results) and html.plot_uri(size_plot(shown, plots.PHONE)),
        gallery=gallery.sections(featured, short),
        drawn=drawn,
        left_out=[label for label in short.values() if label not in drawn],
        boxes=[gallery.cell_boxes(result).reshape(-1, 4).round(4).tolist() for result in featured],
        has_sentinel=any(result.images[0].get("picture_share") for result in featured),
        arms=[short[result.arm] for result in firsts],
        subtractions=gallery.subtractions(firsts, baseline),
        images=zip(gallery.lines(firsts), gallery.thumbnails(firsts[0]), strict=True),
    )


CURVES = {
    "nll": "training loss per token",
    "val_cider": "validation CIDEr",
    "entropy": "attention entropy, nats",
}
Curves = dict[str, list[tuple[str, plots.Curve]]]


def palette(study: Mapping[str, Any]) -> plots.Palette:
    return plots.line_styles(row["arm"] for row in study[ROWS])


def size_plot(study: Mapping[str, Any], width: float = plots.COLUMN) -> Figure:
    points = defaultdict(list)
    for row in study[ROWS]:
        cider = row["scores"]["cider"]
        points[row["arm"]].append((row["train_images"], cider["mean"], cider["margin"]))
    return plots.score_by_size(points, palette(study), width)


def curves(results: Sequence[FinishedRun], labels: Mapping[str, str]) -> Curves:
    """Of the runs at the largest size."""
    found: Curves = {title: [] for title in CURVES.values()}
    for result in (result for result in results if result.size == results[0].size):
        if result.evaluation.startswith("test-"):  # another read-out, of a run that has its line
            continue
        rows = result.run.metrics()
        per_epoch = rows[-1]["step"] / result.summary["epochs"]
        for row in rows:
            if "reward" in row:  # its likelihood is of the model's own captions
                del row["nll"]
        for name, title in CURVES.items():
            if points := [(row["step"] / per_epoch, row[name]) for row in rows if name in row]:
                found[title].append((labels[result.arm], points))
    return {title: lines for title, lines in found.items() if lines}


def has_sizes(results: Sequence[FinishedRun]) -> bool:
    parents = [result.parent for result in results]  # whose size is of other data
    return len({result.size for result in results if result not in parents}) > 1
