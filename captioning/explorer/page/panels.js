// Each model's panel: its photograph, its words, and the maps of the chosen word.

const panels = $$("#models article").map((root) => (
  { root, name: root.dataset.name, frame: $(".attention .photo", root), result: null, job: null }
));
// A choice is { panel, word } or { panel, cell }. The one pointed at is shown, or else the last clicked.
// A word that was chosen under another read-out also has `words`, the caption that it is from.
let clicked = [], pointed = null;
let moving = null; // the panel in which a click on the photograph moves the chosen word's cell

const centreOf = ([left, top, right, bottom]) => [(left + right) / 2, (top + bottom) / 2];

// Cells may overlap, so this is the one whose centre is nearest.
function cellAt({ result }, [x, y]) {
  const distances = result.boxes.map(centreOf).map(([a, b]) => Math.hypot(a - x, b - y));
  return distances.indexOf(Math.min(...distances));
}

// Translates a word or cell that was chosen in any panel into the matching one of this panel.
function chosenIn(panel, choice = pointed ?? clicked.at(-1)) {
  const { panel: from = panel, word, cell, words = from.result.words } = choice ?? {};
  if (cell !== undefined) return { cell: from === panel ? cell : cellAt(panel, centreOf(from.result.boxes[cell])) };
  if (word === undefined || !panel.result.words.length) return {};
  const own = counterpart(words, word, panel.result.words);
  return { word: own, insteadOf: panel.result.words[own] !== words[word] && words[word] };
}

// The positions of the clicked words in this panel's caption. One that only stands in for another is left out.
function clickedWordsIn(panel) {
  const found = clicked.map((choice) => chosenIn(panel, choice));
  return found.filter(({ word, insteadOf }) => word !== undefined && !insteadOf).map(({ word }) => word);
}

// Choosing the same thing again deselects it. With `adding`, the words that are chosen already stay.
function choose(choice, adding = false) {
  const isSame = (other) => {
    const { word, cell } = chosenIn(other.panel, other);
    return choice?.panel === other.panel && choice.word === word && choice.cell === cell;
  };
  const others = clicked.filter((other) => !isSame(other));
  const lettingGo = others.length < clicked.length && !moving && (adding || !others.length);
  clicked = adding ? others.filter(({ word }) => word !== undefined) : [];
  if (choice && !lettingGo) clicked.push(choice);
  clearErrors("article");
  point(null);
}

function point(choice) {
  stopPlaying();
  pointed = choice;
  showAll();
}

// New captions

async function showResults(results, { photo, region, readouts }) {
  await Promise.all($$("#models img").map((image) => Object.assign(image, { src: photo.picture }).decode()));
  if (photo !== state.photo || !results[panels.indexOf(moving)]?.movable) setMoving(null);
  const changed = panels.some(({ result }, n) => String(result?.words) !== String(results[n].words));
  if (photo !== state.photo) clicked = [];
  else if (readouts !== state.readouts) clicked.forEach((choice) => { choice.words ??= choice.panel.result.words; });
  else if (changed && !moving) clicked = [];
  pointed = null;
  panels.forEach((panel, n) => { panel.result = flattened(results[n]); });
  panels.forEach(showCaption);
  $("#caveat").hidden = !region;
  point(pointed); // a word that has the keyboard's focus again
}

// The page takes the cells as one list, row by row.
function flattened({ boxes, visible, ...result }) {
  return { ...result, grid: [boxes.length, boxes[0].length], boxes: boxes.flat(), visible: visible?.flat() };
}

// Shows a new caption. If a button with the keyboard's focus is replaced, its successor gets the focus.
function showCaption(panel) {
  const { root, result } = panel, focused = document.activeElement;
  const focusedWord = $$(".words button", root).indexOf(focused);
  const buttons = result.words.map((_, word) => wordButton(panel, word));
  $(".words", root).replaceChildren(...buttons.flatMap((button) => [button, " "]));
  $(".doubts", root).replaceChildren(...aboutCaption(result));
  if (waiting <= 1) $(".readout", root).value = result.readout; // or the user may have chosen another since
  $(".readout-meaning", root).textContent = aboutReadout(result, $$(".readout option", root));
  $(".move", root).hidden = !result.movable;
  $(".undo", root).hidden = !result.moved.length;
  if (focusedWord >= 0) (buttons[focusedWord] ?? buttons.at(-1))?.focus();
  if (focused === $(".undo", root) && focused.hidden) $(".move", root).focus();
}

function wordButton(panel, word) {
  const { words, unknown, forced, moved, picture_share: shares } = panel.result;
  const button = element("button", { type: "button" }, words[word]);
  button.classList.toggle("unknown", unknown.includes(words[word]));
  button.classList.toggle("forced", word < forced);
  button.classList.toggle("moved", moved.includes(word));
  if (shares) button.style.setProperty("--picture", `${100 * shares[word]}%`);
  button.addEventListener("click", (event) => choose({ panel, word }, event.shiftKey || $("#several").checked));
  button.addEventListener("pointerenter", () => point({ panel, word }));
  button.addEventListener("focus", () => button.matches(":focus-visible") && point({ panel, word }));
  for (const event of ["pointerleave", "blur"]) button.addEventListener(event, () => player || point(null));
  return button;
}

// The chosen word or cell

// The map that the user asked for, if the model has it.
function viewOf(result) {
  const asked = $("#map").value, name = result[asked] ? asked : "attention";
  const label = name === asked ? name : `${name}; this model has no ${asked}`;
  return { label, maps: result[name].map((map) => map.flat()), outlined: result.hard && name === "attention" };
}

// Under the marginal, each cell gives a word a part of its probability, which is the cell's posterior.
// Returns the fewest cells that give half of it, and their share.
function sourcesOf({ readout, posterior }, word) {
  if (readout !== "marginal" || word === undefined) return null;
  const parts = posterior[word].flat(), cells = [], half = sum(parts) / 2;
  let share = 0;
  for (const cell of [...parts.keys()].sort((a, b) => parts[b] - parts[a])) {
    cells.push(cell);
    share += parts[cell];
    if (share >= half) break;
  }
  return { cells, share };
}

// `outline` is a box that the pointer or the arrow keys are still choosing.
function show(panel, outline = null) {
  const { root, frame, result } = panel;
  if (!result) return;
  const { boxes, visible } = result, { word, cell, insteadOf } = chosenIn(panel);
  const view = viewOf(result), { maps, outlined } = view, sources = sourcesOf(result, word), pen = cleared(frame);
  if (word !== undefined) drawMap(frame, maps[word], boxes, outlined ? "cells" : $("#style").value);
  if (visible) drawCells(pen, boxes.filter((_, n) => visible[n]), REGION_COLOUR, word === undefined);
  if (visible && outlined && word !== undefined) { // again, over the region's outline
    drawCells(pen, boxes.filter((_, n) => maps[word][n] > 0), CELL_COLOUR, false);
  }
  if (sources) drawCells(pen, sources.cells.map((n) => boxes[n]), CELL_COLOUR, false);
  if (cell !== undefined) drawCells(pen, [boxes[cell]], CELL_COLOUR, false);
  if (outline) drawCells(pen, [outline], REGION_COLOUR, false);
  $(".attention figcaption", root).textContent = sources ? `${view.label}; outlined: where the word came from` : view.label;
  showAttribution(panel, word);

  const weights = maps.map((map) => map[cell] ?? 0), chosen = clickedWordsIn(panel);
  $$(".words button", root).forEach((button, n) => {
    button.classList.toggle("current", n === word);
    button.classList.toggle("chosen", chosen.includes(n));
    button.classList.toggle("by-position", n === word && Boolean(insteadOf));
    button.style.setProperty("--weight", `${100 * weights[n] / Math.max(...weights, 0.05)}%`);
  });
  const detail = word !== undefined ? aboutWord(result, view, word, insteadOf, sources) : cell !== undefined ? aboutCell(result, weights) : [];
  $(".detail", root).replaceChildren(...detail);
}

function showAttribution({ root, result }, word) {
  const method = $("#method").value, frame = $(".attribution .photo", root);
  const [map, peak] = result.attributions[method]?.[word] ?? [];
  if (map) drawMap(frame, map.flat(), result.boxes, $("#style").value);
  else cleared(frame);
  const missing = word === undefined ? "choose a word" : "not made yet";
  $(".attribution figcaption", root).textContent = `attribution: ${map ? `peak ${peak}` : missing}`;
}

function showAll() {
  panels.forEach((panel) => show(panel));
  const words = [...new Set(panels.flatMap((panel) => clickedWordsIn(panel).map((n) => panel.result.words[n])))];
  $("#saved-words").textContent = words.length ? `It will show ${quoted(words)}, for each model that wrote ${words.length > 1 ? "them" : "it"}.` : "It will show all words, unless you click some.";
}

// Playing

let player = null;

function stopPlaying() {
  clearInterval(player);
  player = null;
  $("#play").textContent = "Play";
}

function togglePlaying() {
  if (player || !panels[0].result) return point(null);
  let word = -1;
  const step = () => {
    if (++word >= Math.max(...panels.map(({ result }) => result.words.length))) return point(null);
    pointed = { word }; // with no panel, so each shows its own word in that place
    showAll();
  };
  player = setInterval(step, 800);
  $("#play").textContent = "Stop";
  $("#models").scrollIntoView({ block: "nearest" });
  step();
}

// Moving a hard model's cell

function setMoving(panel) {
  moving = panel;
  $("#moving").hidden = !panel;
  panels.forEach((other) => { $(".move", other.root).ariaPressed = other === panel; });
}

function toggleMoving(panel) {
  setMoving(moving === panel ? null : panel);
  if (moving) choose({ panel, word: chosenIn(panel).word ?? panel.result.words.length - 1 });
}

// The words after the moved one are written afresh, so their own moves are dropped.
function moveCell(panel, cell) {
  const { word } = chosenIn(panel), earlier = (state.moves[panel.name] ?? []).filter(([n]) => n < word);
  choose({ panel, word }); // in this panel, or another's word would be matched anew in the new caption
  change(panel.root, { moves: { ...state.moves, [panel.name]: [...earlier, [word, cell]] } });
}
