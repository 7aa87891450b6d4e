// The gallery's maps, and the sorting of the table of images.

const wordsOf = (figure) => $$("[data-map]", figure);
const textsOf = (figure) => wordsOf(figure).map((word) => word.textContent);
const boxesOf = JSON.parse($("#boxes").textContent); // by a figure's place in its card

// Draws a word's map on a .photo, and returns a few words about it.
function drawWord(frame, figure, word) {
  const map = JSON.parse(word.dataset.map).flat(), hard = figure.dataset.hard === "1";
  if (frame) drawMap(frame, map, boxesOf[figure.dataset.side], hard ? "cells" : "heat");
  if (hard && !sum(map)) return "looked nowhere";
  const share = word.dataset.share && `picture ${percent(word.dataset.share)}`;
  return [!hard && `peak ${percent(Math.max(...map))}`, share].filter(Boolean).join(", ");
}

// Shows one word of a figure, and its counterpart in each other figure of the card.
function mark(from, index) {
  const own = textsOf(from);
  for (const figure of from.parentElement.children) {
    const words = wordsOf(figure), word = words[counterpart(own, index, textsOf(figure))];
    if (!word) continue;
    const byPosition = word.textContent !== own[index];
    words.forEach((other) => { other.className = ""; });
    word.className = byPosition ? "current by-position" : "current";
    const facts = [drawWord($(":scope > .photo", figure), figure, word), byPosition && "matched by position"];
    $(".facts", figure).textContent = facts.filter(Boolean).join("; ");
  }
}

// For printing, where nothing can be pointed at: gives every word a picture of its own.
function unroll(figure) {
  const tiles = wordsOf(figure).map((word) => {
    const frame = $(".photo", figure).cloneNode(true), facts = drawWord(frame, figure, word);
    return element("div", {}, word.textContent, frame, facts);
  });
  figure.append(element("div", { className: "strip" }, ...tiles));
}

for (const figure of $$("figure")) {
  const plain = $(".plain", figure.closest("article")); // the page holds each photograph once
  for (const photo of $$("img", figure)) photo.src = plain.src;
  wordsOf(figure).forEach((word, index) => {
    for (const event of ["pointerenter", "focus"]) word.addEventListener(event, () => mark(figure, index));
  });
}

addEventListener("beforeprint", () => $$(".unrolled figure:has(.photo)").forEach(unroll), { once: true });
addEventListener("load", () => {
  for (const figure of $$("article").map((card) => $("figure:has([data-map])", card))) {
    if (figure) mark(figure, wordsOf(figure).length - 1); // the last word is most often a noun
  }
});

// Sorting

const headings = $$("#by-image th");
const byName = new Intl.Collator(undefined, { numeric: true }).compare;

function sortRows(compare) {
  const body = $("#by-image tbody");
  body.replaceChildren(...[...body.rows].sort(compare));
  headings.forEach((heading) => heading.removeAttribute("aria-sort"));
  $(".long").scrollTop = 0;
}

headings.forEach((heading, column) => $("button", heading).addEventListener("click", () => {
  const ascending = heading.ariaSort ? heading.ariaSort === "descending" : column === 0;
  const key = (row) => row.cells[column].dataset.order;
  const compare = column === 0 ? byName : (a, b) => a - b;
  sortRows((a, b) => (ascending ? 1 : -1) * compare(key(a), key(b)));
  heading.ariaSort = ascending ? "ascending" : "descending";
}));

$("#worst-first").addEventListener("click", () => sortRows((a, b) => a.dataset.total - b.dataset.total));
