"""The report: one HTML page, and beside it the same tables and plots as files for a paper."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from captioning import files
from captioning.comparison import findings, gallery
from captioning.comparison.study import ROWS, Result, read_results, summarise
from captioning.console import reporting
from captioning.errors import CaptioningError
from captioning.runs.formats import write_record
from captioning.viz import html, overlays, plots

CURVES = {
    "nll": "training loss per token",
    "val_cider": "validation CIDEr",
    "entropy": "attention entropy, nats",
}


@reporting()
def report(
    runs: Sequence[str | Path],
    out: str | Path = "report.html",
    *,
    names: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Compare finished runs, pooling those that differ in the seed alone.

    `names` maps a run's folder to the name of its arm, in place of one made from its settings.
    Returns the study's numbers, with the verdict and main tables under "text".
    """
    if (page := Path(out)).suffix.lower() not in (".html", ".htm"):
        raise CaptioningError(f"The report is a web page, so --out {out} should end in .html.")
    results = read_results(runs, names or {})
    study = summarise(results)
    study["verdict"] = findings.verdict(study)
    tables = {
        "scores": findings.scores(study),
        "differences": findings.differences(study),
        "grounding": findings.grounding(study),
        "grounding-references": findings.grounding(study, "references"),
        "movement": findings.movement(study),
        "captions": findings.captions(study),
        "cost": findings.cost(study),
    }
    figures = {"learning-curves": _learning_curves(results)}
    parents = [result.parent for result in results]  # whose size is of other data
    if len({result.size for result in results if result not in parents}) > 1:
        figures["score-by-size"] = size_plot(study)
    pair = gallery.contenders(results)

    folder = page.with_name(f"{page.stem}-files")
    write_record(folder / "study.json", study)
    for name, table in tables.items():
        if table.rows:
            for suffix, text in (
                ("csv", table.csv()),
                ("md", table.markdown()),
                ("tex", table.latex()),
            ):
                files.write_text(folder / f"{name}.{suffix}", text)
    for name, figure in figures.items():
        for suffix in ("png", "pdf"):
            plots.save(figure, folder / f"{name}.{suffix}")
    if sheet := gallery.sheet(pair):
        overlays.save(folder / "side-by-side.png", sheet)
    content = html.render(
        data=study["data"],
        verdict=study["verdict"],
        method=findings.method(study),
        tables=tables,
        plots={
            name: html.data_uri((folder / f"{name}.png").read_bytes(), "png") for name in figures
        },
        gallery=gallery.sections(pair),
    )
    files.write_text(page, content)
    shown = [tables[name].text() for name in ("scores", "differences") if tables[name].rows]
    return study | {"text": "\n\n".join([*shown, findings.method(study), study["verdict"]])}


def size_plot(study: Mapping[str, Any]) -> Figure:
    points = defaultdict(list)
    for row in study[ROWS]:
        cider = row["scores"]["cider"]
        points[row["arm"]].append((row["train_images"], cider["mean"], cider["margin"]))
    return plots.score_by_size(points, plots.colours(points))


def _learning_curves(results: Sequence[Result]) -> Figure:
    largest = [result for result in results if result.size == results[0].size]
    curves = defaultdict(list)
    for result in largest:
        rows = result.run.metrics()
        per_epoch = rows[-1]["step"] / result.summary["epochs"]
        for key, title in CURVES.items():
            points = [(row["step"] / per_epoch, row[key]) for row in rows if key in row]
            curves[title].append((result.arm, points))
    return plots.learning_curves(curves, plots.colours(result.arm for result in largest))
