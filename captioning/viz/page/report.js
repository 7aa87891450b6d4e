// The gallery's maps, and the sorting of the table of images.

const wordsOf = (figure) => [...figure.querySelectorAll("[data-map]")];
const textsOf = (figure) => wordsOf(figure).map((word) => word.textContent);
const mapOf = (word) => JSON.parse(word.dataset.map);
const peakText = (figure, map) => figure.dataset.hard === "1" ? "" : `peak ${Math.round(100 * peakOf(map))}%`;

// Lights one word of a figure, and its counterpart in each other figure of the card.
function mark(from, index) {
  for (const figure of from.parentElement.children) {
    const words = wordsOf(figure), word = words[counterpart(textsOf(from), index, textsOf(figure))];
    words.forEach((other) => other.classList.toggle("current", other === word));
    const canvas = figure.querySelector(".photo canvas"), peak = peakText(figure, mapOf(word));
    figure.querySelector(".peak").textContent = peak && `, ${peak}`;
    if (canvas) light(cleared(canvas), mapOf(word));
  }
}

// Paper cannot be pointed at, so there every word has a picture of its own.
function unroll(figure) {
  const photo = figure.querySelector("img");
  if (!photo) return;
  const strip = figure.appendChild(Object.assign(document.createElement("div"), { className: "strip" }));
  for (const word of wordsOf(figure)) {
    const size = { width: 120, height: Math.max(1, 120 * photo.naturalHeight / photo.naturalWidth) };
    const canvas = Object.assign(document.createElement("canvas"), size), pen = canvas.getContext("2d");
    pen.drawImage(photo, 0, 0, canvas.width, canvas.height);
    light(pen, mapOf(word));
    const peak = Object.assign(document.createElement("div"), { textContent: peakText(figure, mapOf(word)) });
    strip.appendChild(document.createElement("div")).append(word.textContent, canvas, peak);
  }
}

for (const figure of document.querySelectorAll("figure")) {
  wordsOf(figure).forEach((word, index) => {
    for (const event of ["pointerenter", "focus"]) word.addEventListener(event, () => mark(figure, index));
  });
}

addEventListener("load", () => {
  for (const figure of document.querySelectorAll("figure:first-child")) {
    mark(figure, wordsOf(figure).length - 1); // the last word is most often a noun
  }
  document.querySelectorAll(".unrolled figure").forEach(unroll);
});

const headings = [...document.querySelectorAll("#by-image th")];
headings.forEach((heading, column) => heading.querySelector("button").addEventListener("click", () => {
  const sign = heading.ariaSort === "descending" ? 1 : -1, body = document.querySelector("#by-image tbody");
  headings.forEach((other) => other.removeAttribute("aria-sort"));
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const order = (row) => sign * row.cells[column].dataset.order;
  body.replaceChildren(...[...body.rows].sort((a, b) => order(a) - order(b)));
}));
