"""The report: one HTML page, and beside it the same tables and plots as files for a paper."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from captioning import files
from captioning.comparison import by_image, charts, findings, gallery, labels
from captioning.comparison.results import Result, find_arm, leaders, read_results
from captioning.comparison.study import ROWS, summarise
from captioning.console import reporting
from captioning.errors import CaptioningError
from captioning.runs.formats import write_record
from captioning.viz import html, latex, overlays, plots
from captioning.viz.tables import Table

# The files that only some studies have, and that an earlier report may have left.
OCCASIONAL = (
    *("differences", "grounding", "grounding-references", "movement", "key"),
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
) -> dict[str, Any]:
    """Compare finished runs, pooling those that differ in the seed alone.

    `names` maps a run's folder to the name of its arm, in place of one made from its settings.
    With `baseline`, an arm's name or a run's folder, every other arm is compared with that one.
    Returns the study's numbers, with the verdict and main tables under "text".
    """
    if (page := Path(out)).suffix.lower() not in (".html", ".htm"):
        raise CaptioningError(f"The report is a web page, so --out {out} should end in .html.")
    results = read_results([runs] if isinstance(runs, str | Path) else runs, names or {})
    short = labels.short_labels(result.arm for result in results)
    study = summarise(results, baseline and find_arm(baseline, results, short))
    study |= {"verdict": findings.verdict(study), "labels": short}
    shown = labels.relabelled(study, short)
    tables = findings.tables(shown) | {"key": labels.key(short)}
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
    results: Sequence[Result],
    firsts: Sequence[Result],
    featured: Sequence[Result],
    study: Mapping[str, Any],
    shown: Mapping[str, Any],
    tables: Mapping[str, Table],
) -> list[str]:
    """Returns their names. CSV is for programs, so it has the arms' and read-outs' own names."""
    short = study["labels"]
    exact = {**tables, **findings.tables(study), "scores": findings.scores(study, plain=False)}
    texts = {"images.csv": by_image.table(firsts, {arm: arm for arm in short}).csv()}
    for name, table in tables.items():
        if table.rows:
            texts[f"{name}.csv"], texts[f"{name}.md"] = exact[name].csv(), table.markdown()
            texts[f"{name}.tex"] = latex.table(table, findings.SETUP)
    for name, text in texts.items():
        files.write_text(folder / name, text)
    write_record(folder / "study.json", study)

    curves = charts.curves(results, short)
    figures = {"learning-curves": plots.learning_curves(curves, charts.palette(shown))}
    if charts.has_sizes(results):
        figures["score-by-size"] = charts.size_plot(shown)
    pictures = {f"{name}.{kind}": x for name, x in figures.items() for kind in ("pdf", "png")}
    for name, figure in pictures.items():
        plots.save(figure, folder / name)
    if sheet := gallery.sheet(featured, short):
        overlays.save(folder / "side-by-side.png", sheet)
    return [*texts, *pictures, "study.json", *["side-by-side.png"] * bool(sheet)]


def _featured(firsts: Sequence[Result], shown: Mapping[str, Any]) -> list[Result]:
    """The two runs whose maps are drawn: those of the verdict's arms."""
    pair = findings.headline(shown)
    named = (pair.get("first"), pair.get("second"))
    return sorted(firsts, key=lambda result: shown["labels"][result.arm] not in named)[:2]


def _page(
    results: Sequence[Result],
    firsts: Sequence[Result],
    featured: Sequence[Result],
    shown: Mapping[str, Any],
    tables: Mapping[str, Table],
    links: Mapping[str, str],
) -> str:
    short, palette = shown["labels"], charts.palette(shown)
    return html.render(
        data=shown["data"],
        verdict=findings.verdict(shown),
        method=findings.method(shown),
        kinds={result.settings.attention for result in results},
        seeds=max(len(row["seeds"]) for row in shown[ROWS]),
        tables=tables,
        links=links,
        curves={
            title: html.plot_uri(plots.learning_curves({title: lines}, palette, plots.PHONE))
            for title, lines in charts.curves(results, short).items()
        },
        sizes=charts.has_sizes(results) and html.plot_uri(charts.size_plot(shown, plots.PHONE)),
        gallery=gallery.sections(featured, short),
        arms=[short[result.arm] for result in firsts],
        images=by_image.lines(firsts),
    )
