// The gallery's maps, the sorting of the table of images, and the choice of a pair of arms.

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

function markLastWords(cards) { // the last word is most often a noun
  for (const figure of cards.map((card) => $("figure:has([data-map])", card))) {
    if (figure) mark(figure, wordsOf(figure).length - 1);
  }
}

addEventListener("load", () => markLastWords($$("article:not([hidden])")));

// Sorting

const headings = $$("#by-image th");
const byName = new Intl.Collator(undefined, { numeric: true }).compare;

let order = null; // the comparison that the rows were last sorted by

function applyOrder() {
  const body = $("#by-image tbody");
  if (order) body.replaceChildren(...[...body.rows].sort(order));
  $(".long").scrollTop = 0;
}

function sortRows(compare) {
  order = compare;
  headings.forEach((heading) => heading.removeAttribute("aria-sort"));
  applyOrder();
}

function sortByColumn(column, direction) {
  const key = (row) => row.cells[column].dataset.order;
  const compare = column === 0 ? byName : (a, b) => a - b;
  sortRows((a, b) => (direction === "ascending" ? 1 : -1) * compare(key(a), key(b)));
  headings[column].ariaSort = direction;
}

headings.forEach((heading, column) => $("button", heading).addEventListener("click", () => {
  const ascending = heading.ariaSort ? heading.ariaSort === "descending" : column === 0;
  sortByColumn(column, ascending ? "ascending" : "descending");
}));

const gapIn = (row) => Math.abs(row.lastElementChild.dataset.order);
const ORDERS = { // by the id of the button for each
  "worst-first": (a, b) => a.dataset.total - b.dataset.total,
  "disagreements-first": (a, b) => gapIn(b) - gapIn(a),
};
for (const button of $$("#sorting button")) button.addEventListener("click", () => sortRows(ORDERS[button.id]));

// On a narrow screen, this one list stands for all the buttons.
$("#order").addEventListener("change", ({ target }) => {
  const [column, direction] = target.value.split(" ");
  if (direction) sortByColumn(Number(column), direction);
  else sortRows(ORDERS[target.value]);
});

// The pair of arms whose disagreements are in the gallery, and whose difference is in the table

const pairLists = $$(".pair");

function showPair(number) {
  const { text, dataset } = pairLists[0].options[number], [first, second] = JSON.parse(dataset.sides);
  for (const list of pairLists) list.selectedIndex = number;
  for (const name of $$(".pair-name")) name.textContent = text;
  for (const row of $("#by-image tbody").rows) {
    const gap = row.cells[1 + first].dataset.order - row.cells[1 + second].dataset.order, whole = Math.round(Math.abs(gap));
    row.lastElementChild.dataset.order = gap;
    row.lastElementChild.textContent = whole ? `${gap > 0 ? "+" : "−"}${whole}` : "0";
  }
  const cards = JSON.parse(dataset.images).map((image) => $(`#disagreements [data-image="${image}"]`));
  for (const card of $$("#disagreements article")) card.hidden = !cards.includes(card);
  $("#disagreements").prepend(...cards);
  markLastWords(cards);
}

for (const list of pairLists) {
  list.addEventListener("change", () => {
    showPair(list.selectedIndex);
    applyOrder();
  });
}
if (pairLists.length) showPair(0);
