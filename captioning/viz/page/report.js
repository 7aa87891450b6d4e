// Dims a photograph, except where the model looked for the word under the pointer or in focus.

function draw(figure, word) {
  const canvas = figure.querySelector("canvas");
  if (!canvas) return;
  canvas.width = canvas.clientWidth; // this also clears it
  canvas.height = canvas.clientHeight;
  if (!word) return;

  const map = JSON.parse(word.dataset.map);
  const weights = map.flat();
  const peak = Math.max(...weights, 1);
  const rows = map.length, columns = map[0].length;
  const shade = new ImageData(columns, rows);
  weights.forEach((weight, cell) => { shade.data[4 * cell + 3] = 190 * (1 - weight / peak); });
  const cells = new OffscreenCanvas(columns, rows);
  cells.getContext("2d").putImageData(shade, 0, 0);

  const hard = figure.dataset.hard === "1";
  const pen = canvas.getContext("2d");
  pen.imageSmoothingEnabled = !hard;
  pen.drawImage(cells, 0, 0, canvas.width, canvas.height);
  if (hard) {
    const cell = weights.indexOf(peak), width = canvas.width / columns, height = canvas.height / rows;
    pen.strokeStyle = "#ff8c00";
    pen.lineWidth = 2;
    pen.strokeRect((cell % columns) * width, Math.floor(cell / columns) * height, width, height);
  }
}

for (const word of document.querySelectorAll("[data-map]")) {
  const figure = word.closest("figure");
  for (const event of ["pointerenter", "focus"]) {
    word.addEventListener(event, () => draw(figure, word));
  }
  for (const event of ["pointerleave", "blur"]) {
    word.addEventListener(event, () => draw(figure, figure.querySelector("[data-map]:focus")));
  }
}
