import csv
import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageColor

import captioning
from captioning.encoders.tiles import grid_boxes
from captioning.viz import figures, fonts, maps, overlays, plots, tables
from captioning.viz.tables import Table

GREY = Image.new("RGB", (420, 140), (150, 150, 150))
BOXES = grid_boxes(7, 7)
TWO_CELLS = overlays.Drawing(GREY, ["a", "b"], np.eye(49)[:2].reshape(2, 7, 7), True, BOXES)


def lightness(picture):
    return np.asarray(picture.convert("L"), float)


def coloured(picture, colour):
    """The box, in pixels, around all that has exactly this colour."""
    ys, xs = np.nonzero((np.asarray(picture) == ImageColor.getrgb(colour)).all(-1))
    return xs.min(), ys.min(), xs.max() + 1, ys.max() + 1


@pytest.mark.parametrize("paint", [maps.heat, maps.spotlight, None])
@pytest.mark.parametrize("side", [7, 14])
@pytest.mark.parametrize("corner", [(0, 0), (0, -1), (-1, 0), (-1, -1)])
def test_a_corner_cell_lights_its_corner(corner, side, paint):
    weights, boxes = np.zeros((side, side)), grid_boxes(side, side)
    weights[corner] = 1
    picture = paint(GREY, weights, boxes) if paint else maps.cells(GREY, boxes[weights > 0])
    cells = lightness(picture).reshape(side, 140 // side, side, 420 // side).mean((1, 3))
    assert cells[corner] == cells.max() > (2 if paint else 1.2) * np.median(cells)
    assert ((cells > cells.min()).sum() == 1) == (paint is None)


@pytest.mark.parametrize("colour", ["black", "white"])
def test_heat_shows_on_any_photograph_and_without_colour_vision(colour):
    weights = TWO_CELLS.weights[0]
    light = lightness(maps.heat(Image.new("RGB", (70, 70), colour), weights, BOXES))
    assert light[3, 3] - light[50, 50] > 100
    assert (np.diff(lightness(maps.colour_bar(32, 1))) >= 0).all()


def test_the_photograph_can_be_seen_around_a_hard_models_cell():
    _, panel, _ = TWO_CELLS.panels(420)
    assert 100 < lightness(panel.picture)[100, 300] < 130  # of 150


def test_an_overlay_names_its_model(runs, toy):
    photo = toy / "scenes" / "0001.png"
    caption = captioning.load(runs / "hard").caption(photo, readout="marginal")
    title = "hard: hard attention, votes decoder, vimco estimator, marginal read-out"
    assert caption.drawing().title == title
    named, bare = caption.overlay(), replace(caption, model="").overlay()
    above = named.height - bare.height
    assert named.crop((0, above, *named.size)) == bare
    assert lightness(named)[:above].min() < 50


def test_overlapping_cells_are_drawn_as_their_own_boxes():
    boxes = np.array([[[0, 0, 0.6, 0.5], [0.25, 0.2, 1, 0.9]]])
    drawing = overlays.Drawing(GREY, ["a"], np.array([[[0, 1.0]]]), True, boxes)
    assert coloured(list(drawing.panels(420))[1].picture, maps.CELL_COLOUR) == (105, 28, 420, 126)
    levels = maps.levels(np.array([[0.25, 0.75]]), boxes, (100, 100))
    assert levels[[5, 35, 70, 80], [5, 42, 80, 5]] == pytest.approx([0.25, 1, 0.75, 0], abs=0.02)


def test_every_panel_shows_the_cells_that_steering_kept():
    visible = np.zeros((7, 7), bool)
    visible[2:4, 1:6] = True
    for hard in (False, True):
        for panel in replace(TWO_CELLS, visible=visible, hard=hard).panels(420):
            assert coloured(panel.picture, maps.REGION_COLOUR) == (60, 40, 360, 80)


def test_a_word_that_looked_little_or_nowhere_says_so():
    shares = [0.02, 0.0]
    weights = TWO_CELLS.weights * np.reshape(shares, (2, 1, 1))
    soft = replace(TWO_CELLS, weights=weights, picture_share=shares, hard=False)
    plain, little, nowhere = soft.panels(200)
    assert plain.word == "photograph" and little.footnote == "peak 2%, picture 2%"
    assert lightness(little.picture).max() < 100 and np.ptp(lightness(nowhere.picture)) == 0
    assert list(replace(soft, hard=True).panels(200))[2].footnote == "looked nowhere"


def test_a_figure_keeps_the_photographs_proportions(tmp_path):
    figure = overlays.figure(TWO_CELLS, columns=6).crop((0, overlays.LABEL + 6, 206, 102))
    left, top, right, bottom = coloured(figure, "#969696")
    assert (right - left) / (bottom - top) == pytest.approx(3, abs=0.05)
    overlays.save_gif(tmp_path / "a.gif", TWO_CELLS)
    assert Image.open(tmp_path / "a.gif").n_frames == 3


@pytest.mark.parametrize("size", [(5000, 3), (3, 5000), (1, 1)])
@pytest.mark.parametrize("hard", [False, True])
def test_a_sliver_can_be_drawn(size, hard, tmp_path):
    drawing = replace(TWO_CELLS, photo=GREY.resize(size), hard=hard)
    _, first, second = drawing.panels(200)
    assert min(first.picture.size) >= 25 and first.picture != second.picture
    assert overlays.figure(drawing, 1).height < 1000
    overlays.save_gif(tmp_path / "a.gif", drawing)
    assert max(Image.open(io.BytesIO(figures.render_figure([("a", drawing)], "png"))).size) < 1500


@pytest.mark.parametrize("words", [("bär", "bör"), ("कि", "की"), ("猫", "狗")])
def test_other_scripts_are_drawn_or_a_font_is_asked_for(words, caplog):
    fonts._warn_once.cache_clear()
    first, second = (overlays.labelled(GREY, word).tobytes() for word in words)
    assert first != second or ("Noto" in caplog.text and words[0] != "bär")


def test_names_stay_text_in_plots(tmp_path):
    names = [r"$\broken{$", "_hidden"]
    figure = plots.score_by_size({name: [(10, 1, 1)] for name in names}, plots.line_styles(names))
    plots.save_plot(figure, tmp_path / "plot.png")
    assert [text.get_text() for text in figure.legends[0].get_texts()] == names


def test_curves_differ_by_more_than_colour():
    names = list("abcdefgh")
    curves = {"loss": [(name, [(0, 1), (1, 2)]) for name in names]}
    lines = plots.learning_curves(curves, plots.line_styles(names)).axes[0].lines
    assert len({(line.get_linestyle(), line.get_marker()) for line in lines}) == len(names)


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
    latex = tables.latex_table(table)
    assert r"\$x\_1\$\textbar{}\textless{}b\textgreater{} & 5 & +3.0 $\pm$" in latex
    assert r"& $-$1.5 $\pm$ 2.0" in latex


@pytest.mark.parametrize("paint", [maps.heat, maps.spotlight])
def test_a_flat_map_is_dim_and_each_has_its_number(paint):
    weights = np.ones((2, 7, 7))
    weights[:, 3, 3] = 1.2, 48
    weights /= weights.sum((1, 2), keepdims=True)
    dim, bright = (lightness(paint(GREY, m, BOXES)) for m in weights)
    assert np.ptp(dim) < 10 < 80 < np.ptp(bright) and dim.max() < 100
    panels = replace(TWO_CELLS, weights=weights, hard=False).panels(200)
    assert [panel.footnote for panel in panels] == ["", "peak 2%", "peak 50%"]
