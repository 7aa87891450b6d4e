// The explorer. All text goes into the page as text nodes, never as markup.

const $ = (selector, root = document) => root.querySelector(selector);
const asked = { photo: null, text: "", whole: false, region: null };
const sides = [...document.querySelectorAll("#steer input")];
const panels = [...document.querySelectorAll("#models article")].map((root) => (
  { root, frame: $(".photo", root), result: null, word: null, cell: null }
));
let upload = null; // kept, in case the server has forgotten it
let latest = 0; // the number of the newest request; answers to older ones are dropped
let player = null;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const percent = (share) => share < 0.001 ? "<0.1%" : `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;

function tell(text, error = false) {
  Object.assign($("#status"), { textContent: text, className: error ? "error" : "" });
}

// Asking the server

async function post(route, body, type = "application/json") {
  const response = await fetch(route, { method: "POST", body, headers: { "Content-Type": type } })
    .catch(() => { throw new Error("The server does not answer. Start `captioning explore` again."); });
  if (response.status === 410) {
    await post("photos", upload, "application/octet-stream");
    return post(route, body);
  }
  if (!response.ok) throw new Error((await response.json()).error);
  return response;
}

async function update(file) {
  if (!file && !asked.photo) return;
  const number = ++latest;
  stop();
  $("#models").ariaBusy = true;
  try {
    if (file) {
      if (file.size > $("#file").dataset.limit) throw new Error($("#file").dataset.refusal);
      tell("Looking at the photograph…");
      const added = await (await post("photos", file, "application/octet-stream")).json();
      if (number !== latest) return;
      [upload, asked.photo] = [file, added.photo];
      setText("", false);
      setRegion(null);
      await Promise.all(panels.map(({ root }) => Object.assign($("img", root), { src: added.picture }).decode()));
    }
    const results = await (await post("captions", JSON.stringify(asked))).json();
    if (number !== latest) return;
    panels.forEach((panel, n) => showResult(panel, results[n]));
    tell([asked.region && "Steered: the models read only the region.", asked.text && "Forced with your words."].filter(Boolean).join(" "));
  } catch (error) {
    if (number === latest) tell(error.message, true);
  }
  if (number === latest) $("#models").ariaBusy = false;
}

function setText(text, whole) {
  $("#text").value = text;
  Object.assign(asked, { text, whole });
}

function setRegion(region) {
  asked.region = region;
  (region ?? [0, 0, 1, 1]).forEach((share, n) => { sides[n].value = Math.round(100 * share); });
}

// Showing

function showResult(panel, result) {
  Object.assign(panel, { result, word: null, cell: null });
  $(".words", panel.root).replaceChildren(...result.words.flatMap((word, index) => {
    const button = element("button", { type: "button" }, word);
    button.classList.toggle("unknown", result.unknown.includes(word));
    for (const event of ["pointerenter", "focus", "click"]) {
      button.addEventListener(event, () => pointAt(panel, index));
    }
    return [button, " "];
  }));
  const warnings = [
    result.unknown.length && `Unknown to this model: ${result.unknown.join(", ")}.`,
    result.unfamiliar && "This picture is unlike those that it was trained on.",
  ];
  $(".doubts", panel.root).replaceChildren(
    `Confidence ${result.confidence.toFixed(2)}, log-probability ${result.log_prob.toFixed(1)}. `,
    element("span", { className: "warning" }, warnings.filter(Boolean).join(" ")),
  );
  show(panel);
}

function pointAt(from, index) {
  stop();
  for (const panel of panels) {
    show(Object.assign(panel, { word: counterpart(from.result.words, index, panel.result.words), cell: null }));
  }
}

function chooseCell([x, y]) {
  stop();
  for (const panel of panels) {
    const map = panel.result.attention[0], along = (share, count) => Math.min(Math.floor(share * count), count - 1);
    show(Object.assign(panel, { word: null, cell: along(y, map.length) * map[0].length + along(x, map[0].length) }));
  }
}

function bars(pairs) {
  return pairs.map(([name, share]) => element("div", {},
    element("span", {}, name), element("meter", { value: share, ariaLabel: name }), percent(share)));
}

function aboutWord({ result, word }) {
  const own = result.words[word], map = result.attention[word];
  const chance = percent(Math.exp(result.word_log_probs[word]));
  const look = peakOf(map) === 1
    ? `It read one cell, to which it gave ${percent(result.distribution[word].flat()[map.flat().indexOf(1)])}.`
    : `Its map's peak is ${percent(peakOf(map))}.`;
  const opening = result.unknown.includes(own) ? ` is unknown; some unknown word has ${chance}.` : ` has ${chance}.`;
  const rivals = Object.entries(result.alternatives[word]).sort((a, b) => b[1] - a[1]);
  return [element("p", {}, element("b", {}, own), `${opening} ${look}`), ...bars(rivals)];
}

function aboutCell({ result }, shares) {
  const looked = result.words.map((word, n) => [word, shares[n]]).filter(([, share]) => share >= 0.005);
  const heading = looked.length ? "The words that looked at this cell, and how much:" : "No word looked at this cell.";
  return [element("p", {}, heading), ...bars(looked.sort((a, b) => b[1] - a[1]).slice(0, 5))];
}

function show(panel, region = asked.region) {
  const { root, result, word, cell } = panel;
  if (!result) return;
  const pen = cleared($("canvas", root));
  if (word !== null) light(pen, result.attention[word]);
  if (cell !== null) outline(pen, cellBox(result.attention[0], cell), MARKER);
  if (region) outline(pen, region, "#29b6f6");
  const shares = result.attention.map((map) => cell === null ? 0 : map.flat()[cell]);
  root.querySelectorAll(".words button").forEach((button, n) => {
    button.classList.toggle("current", n === word);
    button.style.setProperty("--share", `${100 * shares[n] / Math.max(...shares, 0.05)}%`);
  });
  $(".detail", root).replaceChildren(...word !== null ? aboutWord(panel) : cell !== null ? aboutCell(panel, shares) : []);
}

// Playing

function stop() {
  clearInterval(player);
  player = null;
  $("#play").textContent = "Play word by word";
}

$("#play").addEventListener("click", () => {
  if (player || !panels[0].result) return stop();
  let index = -1;
  const step = () => {
    if (++index >= Math.max(...panels.map(({ result }) => result.words.length))) return stop();
    panels.forEach((panel) => show(Object.assign(panel, { word: Math.min(index, panel.result.words.length - 1), cell: null })));
  };
  player = setInterval(step, 800);
  $("#play").textContent = "Stop";
  step();
});

// Clicking and dragging on a photograph, and the keys that do the same

function setPicking(on) {
  $("#picking").ariaPressed = on;
  document.body.classList.toggle("picking", on);
}

function steerTo(region) {
  setRegion(region);
  setPicking(false);
  update();
}

for (const panel of panels) {
  const { frame } = panel;
  let start = null;
  const place = (event) => {
    const box = frame.getBoundingClientRect(), within = (share) => Math.min(Math.max(share, 0), 1);
    return [within((event.clientX - box.left) / box.width), within((event.clientY - box.top) / box.height)];
  };
  const between = ([a, b], [c, d]) => [Math.min(a, c), Math.min(b, d), Math.max(a, c), Math.max(b, d)];
  frame.addEventListener("pointerdown", (event) => {
    if (!panel.result || event.button) return;
    start = place(event);
    frame.setPointerCapture(event.pointerId);
  });
  frame.addEventListener("pointermove", (event) => start && show(panel, between(start, place(event))));
  frame.addEventListener("pointercancel", () => { start = null; show(panel); });
  frame.addEventListener("pointerup", (event) => {
    if (!start) return;
    const [left, top, right, bottom] = between(start, place(event));
    start = null;
    if (right - left > 0.03 && bottom - top > 0.03) steerTo([left, top, right, bottom]);
    else chooseCell(place(event));
  });
  frame.addEventListener("keydown", (event) => {
    const move = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
    if (!panel.result || !(move || event.key === "Enter" && panel.cell !== null)) return;
    event.preventDefault();
    const box = cellBox(panel.result.attention[0], panel.cell ?? 0), [left, top, right, bottom] = box;
    if (!move) return steerTo(box);
    const [dx, dy] = panel.cell === null ? [0, 0] : move;
    chooseCell([Math.max(left + (dx + 0.5) * (right - left), 0), Math.max(top + (dy + 0.5) * (bottom - top), 0)]);
  });
}

// The controls

$("#picking").addEventListener("click", () => {
  setPicking(!document.body.classList.contains("picking"));
  tell("Drag over the photograph, or type the region's edges and press Steer.");
});
$("#steer").addEventListener("submit", (event) => {
  event.preventDefault();
  steerTo(sides.map((side) => side.value / 100));
});
$("#whole").addEventListener("click", () => steerTo(null));
$("#force").addEventListener("submit", (event) => {
  event.preventDefault();
  setText($("#text").value, event.submitter === $("#explain"));
  update();
});
$("#free").addEventListener("click", () => { setText("", false); update(); });

const pick = async (button) => update(await (await fetch(button.dataset.photo)).blob());
const take = (files) => files.length && update(files[0]);
document.querySelectorAll("[data-photo]").forEach((button) => button.addEventListener("click", () => pick(button)));
$("#file").addEventListener("change", (event) => { take(event.target.files); event.target.value = ""; });
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => { event.preventDefault(); take(event.dataTransfer.files); });
addEventListener("paste", (event) => take(event.clipboardData.files));
addEventListener("resize", () => panels.forEach((panel) => show(panel)));

for (const button of document.querySelectorAll("[data-figure]")) {
  button.addEventListener("click", async () => {
    try {
      const name = `figure.${button.dataset.figure}`;
      const href = URL.createObjectURL(await (await post(name, JSON.stringify(asked))).blob());
      element("a", { href, download: name }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
    } catch (error) {
      tell(error.message, true);
    }
  });
}

pick($("[data-photo='photographer.jpg']"));
