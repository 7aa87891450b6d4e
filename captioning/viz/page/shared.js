// Lighting a photograph by an attention map, as viz/overlays.py does.

const BRIGHT = 4; // a weight must be this many times the mean to get full light
const MARKER = "#ff8c00";

function cleared(canvas) {
  canvas.width = canvas.clientWidth || 300; // this also clears it
  canvas.height = canvas.clientHeight || 300;
  return canvas.getContext("2d");
}

function peakOf(map) {
  const weights = map.flat();
  return Math.max(...weights) / weights.reduce((a, b) => a + b);
}

function outline(pen, [left, top, right, bottom], colour) {
  const { width, height } = pen.canvas;
  pen.strokeStyle = colour;
  pen.lineWidth = 2;
  pen.strokeRect(left * width + 1, top * height + 1, (right - left) * width - 2, (bottom - top) * height - 2);
}

function cellBox(map, cell) {
  const rows = map.length, columns = map[0].length;
  const row = Math.floor(cell / columns), column = cell % columns;
  return [column / columns, row / rows, (column + 1) / columns, (row + 1) / rows];
}

// Dims the canvas, except where the map's weight lies. A map of one cell is outlined.
function light(pen, map) {
  const weights = map.flat(), peak = Math.max(...weights), hard = peakOf(map) === 1;
  const full = hard ? peak : Math.max(peak, BRIGHT * peak / peakOf(map) / weights.length);
  const shade = new ImageData(map[0].length, map.length);
  weights.forEach((weight, cell) => { shade.data[4 * cell + 3] = 180 * (1 - weight / full); });
  const cells = new OffscreenCanvas(shade.width, shade.height);
  cells.getContext("2d").putImageData(shade, 0, 0);
  pen.imageSmoothingEnabled = !hard;
  pen.drawImage(cells, 0, 0, pen.canvas.width, pen.canvas.height);
  if (hard) outline(pen, cellBox(map, weights.indexOf(peak)), MARKER);
}

// The word of another caption that goes with words[index]: the same one, as near as can be.
function counterpart(words, index, others) {
  const same = others.map((_, n) => n).filter((n) => others[n] === words[index]);
  return same.sort((a, b) => Math.abs(a - index) - Math.abs(b - index))[0] ?? Math.min(index, others.length - 1);
}
