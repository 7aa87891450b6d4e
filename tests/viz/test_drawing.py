import csv
import io

import numpy as np
import pytest
from PIL import Image

from captioning.viz import fonts, overlays, plots, tables
from captioning.viz.tables import Table

GREY = Image.new("RGB", (420, 140), (150, 150, 150))


@pytest.mark.parametrize("hard", [False, True])
@pytest.mark.parametrize("side", [7, 14])
@pytest.mark.parametrize("corner", [(0, 0), (0, -1), (-1, 0), (-1, -1)])
def test_a_corner_cell_lights_its_corner(corner, side, hard):
    weights = np.zeros((side, side))
    weights[corner] = 1
    light = np.asarray(overlays.lit(GREY, weights, hard).convert("L"), float)
    cells = light.reshape(side, 140 // side, side, 420 // side).mean((1, 3))
    assert cells[corner] == cells.max() > 2 * np.median(cells)
    assert ((cells > cells.min()).sum() == 1) == hard


def test_a_figure_keeps_the_photographs_proportions(tmp_path):
    maps = np.eye(49)[:2].reshape(2, 7, 7)
    figure = np.asarray(overlays.figure(overlays.Drawing(GREY, ["a", "b"], maps, True), columns=6))
    ys, xs = np.nonzero((figure[overlays.LABEL :, :206] == 150).all(-1))
    assert (np.ptp(xs) + 1) / (np.ptp(ys) + 1) == pytest.approx(3, abs=0.05)
    overlays.save_gif(tmp_path / "a.gif", overlays.Drawing(GREY, ["a", "b"], maps, True))
    assert Image.open(tmp_path / "a.gif").n_frames == 3


@pytest.mark.parametrize("words", [("bär", "bör"), ("कि", "की"), ("猫", "狗")])
def test_other_scripts_are_drawn_or_a_font_is_asked_for(words, caplog):
    fonts._warn_once.cache_clear()
    first, second = (overlays.labelled(GREY, word).tobytes() for word in words)
    assert first != second or ("Noto" in caplog.text and words[0] != "bär")


def test_names_stay_text_in_plots(tmp_path):
    names = [r"$\broken{$", "_hidden"]
    figure = plots.score_by_size({name: [(10, 1, 1)] for name in names}, plots.colours(names))
    plots.save(figure, tmp_path / "plot.png")
    assert [text.get_text() for text in figure.legends[0].get_texts()] == names


def test_cells_stay_text_in_tables():
    table = Table(
        ["model", "n", "gap"],
        [["=SUM(A1)", "1,000", "-1.5 ± 2.0"], ["$x_1$|<b>", "5", "+3.0 ± 0.1"]],
    )
    assert list(csv.reader(io.StringIO(table.csv()))) == [
        ["model", "n", "gap", "gap margin"],
        ["'=SUM(A1)", "1000", "-1.5", "2.0"],
        ["$x_1$|<b>", "5", "+3.0", "0.1"],
    ]
    assert r"| \$x\_1\$\|\<b\> | 5 |" in table.markdown()
    assert r"\$x\_1\$\textbar{}\textless{}b\textgreater{} & 5 & +3.0 $\pm$" in tables.latex_table(
        table
    )


def test_a_flat_map_is_dim_and_each_has_its_number():
    nearly_flat, sharp = np.full((2, 7, 7), 1.0)
    nearly_flat[3, 3], sharp[3, 3] = 1.2, 48
    dim, bright = (np.asarray(overlays.lit(GREY, m, False), float) for m in (nearly_flat, sharp))
    assert np.ptp(dim) < 10 < 80 < np.ptp(bright) and dim.max() < 100
    drawing = overlays.Drawing(GREY, ["a", "b"], np.stack([nearly_flat, sharp]), False)
    assert drawing.peaks == ["peak 2%", "peak 50%"]
