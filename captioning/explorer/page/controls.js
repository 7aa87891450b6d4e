// What the user can do: on a photograph, in the fields, and with files. Then the page starts.

const sides = $$("#steer input");

// Shows those parts of a state that it is given.
function fillControls({ text, region, map }) {
  if (text !== undefined) {
    $("#text").value = text;
    $("#text-error").textContent = "";
  }
  if (region !== undefined) {
    (region ?? [0, 0, 1, 1]).forEach((share, n) => { sides[n].value = Math.round(1000 * share) / 10; });
    $("#region-error").textContent = "";
  }
  if (map !== undefined) {
    $("#map").value = map;
    $("#meaning").textContent = `It shows ${$("#map").selectedOptions[0].dataset.meaning}.`;
  }
}

// Steering

function setPicking(on) {
  $("#picking").ariaPressed = on;
  document.body.classList.toggle("picking", on);
}

function steerTo(region) {
  setPicking(false);
  change($("#steer"), { region, moves: {} });
}

$("#picking").addEventListener("click", () => {
  const on = $("#picking").ariaPressed !== "true";
  setPicking(on);
  tell(on ? "Drag over the photograph." : "");
  if (on) panels[0].frame.scrollIntoView({ block: "nearest" });
});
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

// On a photograph, a click chooses a cell and a drag steers.
function followPointer(panel) {
  const { frame } = panel;
  let start = null;
  const placeOf = (event) => {
    const box = frame.getBoundingClientRect(), within = (share) => Math.min(Math.max(share, 0), 1);
    return [within((event.clientX - box.left) / box.width), within((event.clientY - box.top) / box.height)];
  };
  const between = ([a, b], [c, d]) => [Math.min(a, c), Math.min(b, d), Math.max(a, c), Math.max(b, d)];
  frame.addEventListener("pointerdown", (event) => {
    if (!panel.result || event.button) return;
    start = placeOf(event);
    frame.setPointerCapture(event.pointerId);
  });
  frame.addEventListener("pointermove", (event) => start && show(panel, between(start, placeOf(event))));
  frame.addEventListener("pointercancel", () => { start = null; show(panel); });
  frame.addEventListener("pointerup", (event) => {
    if (!start) return;
    const [left, top, right, bottom] = between(start, placeOf(event)), cell = cellAt(panel, placeOf(event));
    start = null;
    if (right - left > 0.03 && bottom - top > 0.03) steerTo([left, top, right, bottom]);
    else if (moving === panel) moveCell(panel, cell);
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
    clicked = { panel, cell: cursor };
    point(null);
  });
}

for (const panel of panels) {
  followPointer(panel);
  followKeys(panel);
  $(".move", panel.root).addEventListener("click", () => toggleMoving(panel));
  $(".undo", panel.root).addEventListener("click", () => change(panel.root, { moves: { ...state.moves, [panel.name]: [] } }));
}
addEventListener("resize", showAll);
addEventListener("keydown", (event) => {
  if (event.key !== "Escape") return;
  setMoving(null);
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
  take(event.dataTransfer.files);
});
addEventListener("paste", ({ target, clipboardData }) => {
  // Text copied from a document often carries a picture of itself.
  const isText = target.matches?.("form input") && clipboardData.getData("text/plain");
  if (!isText) take(clipboardData.files);
});

// The map, and the saved figure

function setStyle(style) {
  sessionStorage.style = $("#style").value = style;
  $("#scale").hidden = style !== "heat";
  showAll();
}

$("#map").addEventListener("change", ({ target }) => change($("#view"), { map: target.value }, "Working out the maps. On a CPU this can take a minute…"));
$("#style").addEventListener("change", ({ target }) => setStyle(target.value));
$("#play").addEventListener("click", togglePlaying);

for (const button of $$("[data-figure]")) {
  button.addEventListener("click", () => enqueue($("#save"), "Drawing the figure…", async () => {
    if (!state.photo) throw new Error("Choose a photograph first.");
    const name = `figure.${button.dataset.figure}`;
    const href = URL.createObjectURL(await (await ask(name, { ...state, style: $("#style").value })).blob());
    element("a", { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
    return `Saved ${name} to your downloads.`;
  }));
}

// Starting, from where this tab left off if it can

setStyle(sessionStorage.style ?? "heat");
fillControls(state);
const saved = JSON.parse(sessionStorage.state ?? "null");
if (saved) change($("#photos"), saved);
else lookAt({ name: "photographer.jpg" });
