// Each model's panel: its photograph, its words, and what is known of the chosen word or cell.

const panels = $$("#models article").map((root) => (
  { root, name: root.dataset.name, frame: $(".photo", root), result: null }
));
// A choice is { panel, word } or { panel, cell }. The one pointed at hides the one clicked.
let clicked = null, pointed = null;
let moving = null; // the panel in which a click on the photograph moves the chosen word's cell

const centreOf = ([left, top, right, bottom]) => [(left + right) / 2, (top + bottom) / 2];

// Cells may overlap, so this is the one whose centre is nearest.
function cellAt({ result }, [x, y]) {
  const distances = result.boxes.map(centreOf).map(([a, b]) => Math.hypot(a - x, b - y));
  return distances.indexOf(Math.min(...distances));
}

// What a choice made in any panel means for this one.
function chosenIn(panel) {
  const { panel: from = panel, word, cell } = pointed ?? clicked ?? {};
  if (cell !== undefined) return { cell: from === panel ? cell : cellAt(panel, centreOf(from.result.boxes[cell])) };
  if (word === undefined || !panel.result.words.length) return {};
  const own = counterpart(from.result.words, word, panel.result.words);
  const other = from.result.words[word];
  return { word: own, insteadOf: from !== panel && panel.result.words[own] !== other && other };
}

function choose(choice) {
  const same = ["panel", "word", "cell"].every((part) => choice?.[part] === clicked?.[part]);
  clicked = same && !moving ? null : choice;
  point(null);
}

function point(choice) {
  stopPlaying();
  pointed = choice;
  showAll();
}

// New captions

async function showResults(results, { photo, region }) {
  await Promise.all(panels.map(({ frame }) => Object.assign($("img", frame), { src: photo.picture }).decode()));
  if (photo !== state.photo) setMoving(null);
  const changed = panels.some(({ result }, n) => String(result?.words) !== String(results[n].words));
  if (photo !== state.photo || changed && !moving) clicked = null;
  panels.forEach((panel, n) => {
    const result = panel.result = { ...results[n], boxes: results[n].boxes.flat() };
    $(".words", panel.root).replaceChildren(...result.words.flatMap((_, word) => [wordButton(panel, word), " "]));
    $(".doubts", panel.root).replaceChildren(...doubts(result));
    $(".moves", panel.root).hidden = !result.movable;
    $(".undo", panel.root).hidden = !result.moved.length;
  });
  $("#caveat").hidden = !region;
  point(null);
}

function wordButton(panel, word) {
  const { words, unknown, forced, moved, picture_share: shares } = panel.result;
  const button = element("button", { type: "button" }, words[word]);
  button.classList.toggle("unknown", unknown.includes(words[word]));
  button.classList.toggle("forced", word < forced);
  button.classList.toggle("moved", moved.includes(word));
  if (shares) button.style.setProperty("--picture", `${100 * shares[word]}%`);
  button.addEventListener("click", () => choose({ panel, word }));
  button.addEventListener("pointerenter", () => point({ panel, word }));
  button.addEventListener("focus", () => button.matches(":focus-visible") && point({ panel, word }));
  for (const event of ["pointerleave", "blur"]) button.addEventListener(event, () => player || point(null));
  return button;
}

function doubts(result) {
  const facts = [
    `Confidence ${result.confidence.toFixed(2)}, log-probability ${result.log_prob.toFixed(1)}.`,
    result.forced && "Your words are in italics.",
    result.moved.length && "A word whose cell you moved is in italics.",
    result.visible && `Steered to ${sum(result.visible)} of ${result.visible.length} cells.`,
    result.visible && result.tiles && "All outside your region was greyed, so it sees nothing there.",
    result.picture_share && "The bar under a word is how much it used the picture.",
  ];
  const warnings = [
    result.unknown.length && `Unknown to this model: ${result.unknown.join(", ")}.`,
    result.unfamiliar && "This picture is unlike those that it was trained on.",
  ];
  const [plain, warning] = [facts, warnings].map((sentences) => sentences.filter(Boolean).join(" "));
  return [plain, " ", element("span", { className: "warning" }, warning)];
}

// The chosen word or cell

function bars(pairs) {
  return pairs.sort((a, b) => b[1] - a[1]).map(([name, share]) => element("div", {},
    element("span", {}, name), element("meter", { value: share, ariaLabel: name }), percent(share)));
}

function aboutLook({ hard, maps, peaks, distribution }, word) {
  if (!hard) return `Its map's peak is ${peaks[word] ?? percent(Math.max(...maps[word]))}.`;
  const chances = distribution[word].flat().filter((_, cell) => maps[word][cell] > 0);
  if (!chances.length) return "It looked nowhere.";
  return `It read ${chances.length > 1 ? `${chances.length} cells` : "one cell"}, to which it gave ${percent(sum(chances))}.`;
}

function aboutWord(result, word, insteadOf) {
  const own = result.words[word], chance = percent(Math.exp(result.word_log_probs[word]));
  const sentences = [
    result.unknown.includes(own) ? `is unknown; some unknown word has ${chance}.` : `has ${chance}.`,
    aboutLook(result, word),
    result.picture_share && `It used the picture ${percent(result.picture_share[word])}.`,
    insteadOf && `Matched by position: this caption has no “${insteadOf}”.`,
  ];
  const text = element("p", {}, element("b", {}, own), " ", sentences.filter(Boolean).join(" "));
  return [text, ...bars(Object.entries(result.alternatives[word]))];
}

function aboutCell({ words, peaks }, weights) {
  const looked = words.map((word, n) => [word, weights[n]]).filter(([, weight]) => weight > 0);
  const what = peaks.length ? "This cell's share of each word's attribution:" : "Each word's weight on this cell:";
  const heading = looked.length ? what : "No word looked at this cell.";
  return [element("p", {}, heading), ...bars(looked)];
}

// `outline` is a box that the pointer or the arrow keys are still choosing.
function show(panel, outline = null) {
  const { root, frame, result } = panel;
  if (!result) return;
  const { boxes, maps, visible } = result, { word, cell, insteadOf } = chosenIn(panel);
  const pen = cleared(frame);
  if (word !== undefined) drawMap(frame, maps[word], boxes, result.hard ? "cells" : $("#style").value);
  if (visible) drawCells(pen, boxes.filter((_, n) => visible[n]), REGION_COLOUR, word === undefined);
  if (visible && result.hard && word !== undefined) { // again, over the region's outline
    drawCells(pen, boxes.filter((_, n) => maps[word][n] > 0), CELL_COLOUR, false);
  }
  if (cell !== undefined) drawCells(pen, [boxes[cell]], CELL_COLOUR, false);
  if (outline) drawCells(pen, [outline], REGION_COLOUR, false);

  const weights = maps.map((map) => map[cell] ?? 0);
  $$(".words button", root).forEach((button, n) => {
    button.classList.toggle("current", n === word);
    button.classList.toggle("by-position", n === word && Boolean(insteadOf));
    button.style.setProperty("--weight", `${100 * weights[n] / Math.max(...weights, 0.05)}%`);
  });
  const detail = word !== undefined ? aboutWord(result, word, insteadOf) : cell !== undefined ? aboutCell(result, weights) : [];
  $(".detail", root).replaceChildren(...detail);
}

function showAll() {
  panels.forEach((panel) => show(panel));
}

// Playing

let player = null;

function stopPlaying() {
  clearInterval(player);
  player = null;
  $("#play").textContent = "Play word by word";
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
  panels.forEach((other) => { $(".move", other.root).ariaPressed = other === panel; });
}

function toggleMoving(panel) {
  setMoving(moving === panel ? null : panel);
  if (!moving) return tell("");
  choose({ panel, word: chosenIn(panel).word ?? panel.result.words.length - 1 });
  tell("Choose a word, then click where the model should look for it.");
  if (state.map !== "attention") change($("#view"), { map: "attention" });
}

// The words after the moved one are written afresh, so their own moves are dropped.
function moveCell(panel, cell) {
  const { word } = chosenIn(panel), earlier = (state.moves[panel.name] ?? []).filter(([n]) => n < word);
  change(panel.root, { moves: { ...state.moves, [panel.name]: [...earlier, [word, cell]] } });
}
