// What the report and the explorer share: above all, drawing a map as viz/maps.py does.
// A map is a flat list of weights, and `boxes` has each cell's [left, top, right, bottom].

const { HEAT, OPACITY, SHADE, BRIGHT, CELL_COLOUR, REGION_COLOUR } = JSON.parse(document.body.dataset.look);
const RASTER = 64; // a map is computed at this many points a side, and then stretched

const $ = (selector, root = document) => root.querySelector(selector);
const $$ = (selector, root = document) => [...root.querySelectorAll(selector)];
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);

// Strings among the children become text nodes, never markup.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function percent(share) {
  if (share < 0.001) return share > 0 ? "<0.1%" : "0%";
  return `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;
}

// The word of another caption that goes with words[index]: the nearest that is the same, or else
// the one in the same position.
function counterpart(words, index, others) {
  const same = [...others.keys()].filter((n) => others[n] === words[index]);
  same.sort((a, b) => Math.abs(a - index) - Math.abs(b - index));
  return same[0] ?? Math.min(index, others.length - 1);
}

// Removes any map from a .photo, and returns the drawing context of its canvas.
function cleared(frame) {
  const canvas = $("canvas", frame);
  frame.classList.remove("grey");
  canvas.width = canvas.clientWidth || 160; // which also clears it; a hidden canvas has no size
  canvas.height = canvas.clientHeight || 160;
  return canvas.getContext("2d");
}

// Returns a level from 0 to 1 for each point of the raster: the weight of the cells over it, relative to the peak.
function levels(map, boxes) {
  const softness = 0.4 / Math.max(8, Math.sqrt(map.length));
  const cover = (start, stop) => Array.from({ length: RASTER }, (_, n) => {
    const past = (edge) => Math.tanh(((n + 0.5) / RASTER - edge) / softness);
    return (past(start < 1e-6 ? -1 : start) - past(stop > 1 - 1e-6 ? 2 : stop)) / 2;
  });
  const field = new Float32Array(RASTER * RASTER);
  boxes.forEach(([left, top, right, bottom], cell) => {
    const across = cover(left, right);
    cover(top, bottom).forEach((down, y) => {
      for (let x = 0; x < RASTER; x++) field[y * RASTER + x] += map[cell] * down * across[x];
    });
  });
  const areas = boxes.map(([left, top, right, bottom]) => (right - left) * (bottom - top));
  const full = Math.max(...field, Math.min(1, BRIGHT * sum(areas) / areas.length));
  return field.map((weight) => Math.max(weight / full, 0));
}

// Stretches a grid of [red, green, blue, opacity] over the whole canvas.
function paint(pen, pixels, width) {
  const raster = new ImageData(new Uint8ClampedArray(pixels.flat()), width);
  const small = new OffscreenCanvas(raster.width, raster.height);
  small.getContext("2d").putImageData(raster, 0, 0);
  pen.drawImage(small, 0, 0, pen.canvas.width, pen.canvas.height);
}

const heatAt = (level) => [...HEAT[Math.floor(255 * level)], 255 * OPACITY];
const shadeAt = (level) => [0, 0, 0, 255 * OPACITY * (1 - level)];

// Outlines the part that `boxes` cover. With `dim`, the rest is dimmed.
function drawCells(pen, boxes, colour, dim) {
  const { width, height } = pen.canvas, line = 2;
  const layer = new OffscreenCanvas(width, height).getContext("2d");
  const along = (share, side) => Math.min(Math.max(Math.round(share * side), line), side - line);
  const rectangles = boxes.map(([left, top, right, bottom]) => {
    const x = along(left, width), y = along(top, height);
    return [x, y, along(right, width) - x, along(bottom, height) - y];
  });
  layer.fillStyle = `rgb(0 0 0 / ${dim ? SHADE : 0})`;
  layer.fillRect(0, 0, width, height);
  layer.fillStyle = colour;
  for (const [x, y, w, h] of rectangles) layer.fillRect(x - line, y - line, w + 2 * line, h + 2 * line);
  for (const rectangle of rectangles) layer.clearRect(...rectangle);
  pen.drawImage(layer.canvas, 0, 0);
}

// `style` is "heat", "spotlight", or "cells" for those that a hard model read.
function drawMap(frame, map, boxes, style) {
  const pen = cleared(frame);
  frame.classList.toggle("grey", style === "heat");
  if (style === "cells") drawCells(pen, boxes.filter((_, cell) => map[cell] > 0), CELL_COLOUR, true);
  else paint(pen, Array.from(levels(map, boxes), style === "heat" ? heatAt : shadeAt), RASTER);
  return pen;
}

for (const bar of $$(".colour-bar")) {
  paint(bar.getContext("2d"), HEAT.map((_, n) => heatAt(n / 255)), HEAT.length);
}
