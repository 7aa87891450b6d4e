// Handles the user's actions on the photograph, in the forms and with files, and then starts the page.

const sides = $$("#steer input");

// Writes `text` and `region` into their forms, unless the user has typed there since `askedAt`.
function fillFields({ text, region }, askedAt) {
  const untouched = (form) => !($(form).dataset.editedAt > askedAt);
  if (text !== undefined && untouched("#force")) {
    $("#text").value = text;
    clearErrors("#force");
  }
  if (region !== undefined && untouched("#steer")) {
    (region ?? [0, 0, 1, 1]).forEach((share, n) => { sides[n].value = Math.round(1000 * share) / 10; });
    clearErrors("#steer");
  }
}

for (const form of $$("form")) {
  form.addEventListener("input", () => {
    form.dataset.editedAt = performance.now();
    clearErrors(`#${form.id}`);
  });
}

// Steering

const SHORTEST_DRAG = 10; // pixels; a shorter one is a click
const THINNEST = 0.01; // of a dragged region, as a share of the photograph

const steerTo = (region) => change($("#steer"), { region, moves: {} });

$("#whole").addEventListener("click", () => steerTo(null));
$("#steer").addEventListener("submit", (event) => {
  event.preventDefault();
  const [left, top, right, bottom] = sides.map((side) => side.value / 100);
  const fault = sides.some((side) => !side.validity.valid) && "Give each edge as a number from 0 to 100."
    || left >= right && "The left edge must be less than the right."
    || top >= bottom && "The top edge must be less than the bottom.";
  if (fault) complain($("#steer"), fault);
  else steerTo([left, top, right, bottom]);
});

// A finger's drag is usually meant to scroll, so it draws a region only after a press of this button.
let drawing = false;

function setDrawing(value) {
  drawing = value;
  $("#draw").ariaPressed = drawing;
  $("#drawing").hidden = !drawing;
  $("#models").classList.toggle("drawing", drawing);
  if (drawing) panels[0].frame.scrollIntoView({ block: "nearest" });
}

$("#draw").addEventListener("click", () => setDrawing(!drawing));

// On a photograph, a click chooses a cell and a drag steers.
function followPointer(panel) {
  const { frame } = panel;
  let start = null;
  const placeOf = (event) => {
    const box = frame.getBoundingClientRect(), within = (share) => Math.min(Math.max(share, 0), 1);
    return [within((event.clientX - box.left) / box.width), within((event.clientY - box.top) / box.height)];
  };
  const span = (a, b) => {
    const low = Math.min(a, b, 1 - THINNEST);
    return [low, Math.max(a, b, low + THINNEST)];
  };
  const regionTo = (event) => {
    const [x, y] = placeOf(event), [left, right] = span(start.place[0], x), [top, bottom] = span(start.place[1], y);
    return [left, top, right, bottom];
  };
  frame.addEventListener("pointerdown", (event) => {
    if (!panel.result || event.button) return;
    start = { place: placeOf(event), x: event.pageX, y: event.pageY, steers: event.pointerType !== "touch" || drawing };
    frame.setPointerCapture(event.pointerId);
  });
  frame.addEventListener("pointermove", (event) => start?.steers && show(panel, regionTo(event)));
  frame.addEventListener("pointercancel", () => { start = null; show(panel); });
  frame.addEventListener("pointerup", (event) => {
    if (!start) return;
    const region = regionTo(event), cell = cellAt(panel, placeOf(event)), { steers } = start;
    const dragged = Math.hypot(event.pageX - start.x, event.pageY - start.y) >= SHORTEST_DRAG;
    start = null;
    setDrawing(false);
    if (dragged) {
      if (steers) steerTo(region);
    } else if (moving === panel) moveCell(panel, cell);
    else { setMoving(null); choose({ panel, cell }); }
  });
}

// The arrow keys choose a cell. Enter steers to it, or moves the chosen word's cell there.
function followKeys(panel) {
  let cursor = null;
  panel.frame.addEventListener("blur", () => { cursor = null; });
  panel.frame.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] }[event.key];
    if (!panel.result) return;
    if (event.key === "Enter" && cursor !== null) {
      return moving === panel ? moveCell(panel, cursor) : steerTo(panel.result.boxes[cursor]);
    }
    if (!step) return;
    event.preventDefault();
    const [rows, columns] = panel.result.grid, within = (n, count) => Math.min(Math.max(n, 0), count - 1);
    const row = within(Math.floor(cursor / columns) + step[0], rows), column = within(cursor % columns + step[1], columns);
    cursor = cursor === null ? chosenIn(panel).cell ?? 0 : row * columns + column;
    if (moving === panel) return show(panel, panel.result.boxes[cursor]);
    setMoving(null);
    clicked = [{ panel, cell: cursor }];
    point(null);
  });
}

function toggleAttributing(panel) {
  if (panel.job) return cancelAttribution(panel);
  const { word } = chosenIn(panel);
  if (word === undefined) complain(panel.root, "Click a word first.");
  else attribute(panel, word, $("#method").value);
}

for (const panel of panels) {
  const { root, name } = panel, unmoved = () => ({ moves: { ...state.moves, [name]: [] } });
  followPointer(panel);
  followKeys(panel);
  $(".attribute", root).addEventListener("click", () => toggleAttributing(panel));
  $(".move", root).addEventListener("click", () => toggleMoving(panel));
  $(".undo", root).addEventListener("click", () => change(root, unmoved()));
  $(".readout", root).addEventListener("change", ({ target }) =>
    change(root, { readouts: { ...state.readouts, [name]: target.value }, ...unmoved() }));
}
addEventListener("resize", showAll);
addEventListener("keydown", (event) => {
  if (event.key !== "Escape") return;
  setMoving(null);
  setDrawing(false);
  choose(null);
});

// Forcing

$("#force").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = $("#text").value, whole = event.submitter === $("#explain");
  if (whole && !text.trim()) complain($("#force"), "Type a caption first, such as “a dog runs”.");
  else change($("#force"), { text, whole, moves: {} });
});
$("#free").addEventListener("click", () => change($("#force"), { text: "", whole: false, moves: {} }));

// The photograph

const lookAt = (photo) => change($("#photos"), { photo, ...UNSTEERED }, "Looking at the photograph…");
const take = ([file]) => file && lookAt({ file });

for (const button of $$("[data-photo]")) button.addEventListener("click", () => lookAt({ name: button.dataset.photo }));
$("#file").addEventListener("change", (event) => { take(event.target.files); event.target.value = ""; });
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => {
  if (event.dataTransfer.files.length || !event.target.matches?.("#text")) event.preventDefault();
  const entry = [...event.dataTransfer.items].find(({ kind }) => kind === "file")?.webkitGetAsEntry();
  if (entry?.isDirectory) complain($("#photos"), `“${entry.name}” is a folder. Open it, and drop one photograph from it.`);
  else take(event.dataTransfer.files);
});
addEventListener("paste", ({ target, clipboardData }) => {
  // Text copied from a document often carries a picture of itself.
  const isText = target.matches?.("form input") && clipboardData.getData("text/plain");
  if (!isText) take(clipboardData.files);
});

// The maps, and the saved figure

const viewFields = $$("#map, #style, #method");
const viewValues = () => Object.fromEntries(viewFields.map(({ id, value }) => [id, value]));

// None of these choices asks the server for anything.
function showView() {
  const { style, method } = viewValues();
  sessionStorage.view = JSON.stringify(viewValues());
  $("#scale").hidden = style !== "heat";
  $("#meaning").textContent = $("#method").selectedOptions[0].dataset.meaning ?? "";
  $$(".attribution, .attribute").forEach((part) => { part.hidden = !method; });
  if (!method) panels.forEach(cancelAttribution);
  showAll();
}

for (const field of viewFields) field.addEventListener("change", showView);
$("#play").addEventListener("click", togglePlaying);

for (const button of $$("[data-figure]")) {
  button.addEventListener("click", () => enqueue($("#save"), "Drawing the figure…", async () => {
    if (!state.photo) throw new Error("Choose a photograph first.");
    const name = `figure.${button.dataset.figure}`;
    const words = Object.fromEntries(panels.map((panel) => [panel.name, clickedWordsIn(panel)]));
    const href = URL.createObjectURL(await (await ask(name, { ...state, ...viewValues(), words })).blob());
    element("a", { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
    return `Saved ${name} to your downloads.`;
  }));
}

// Starting, from where this tab left off if it can

const savedView = JSON.parse(sessionStorage.view ?? "{}"), saved = JSON.parse(sessionStorage.state ?? "null");
for (const field of viewFields) field.value = savedView[field.id] ?? field.value;
showView();
fillFields(saved ?? state, 0);
if (saved) change($("#photos"), saved);
else lookAt({ name: "photographer.jpg" });
