// Talking to the server. The user's actions are carried out in order, so none is lost and the
// last one wins. One that fails changes nothing.

// `photo` is { name } for a bundled one or { file } for the user's; uploading adds `content`,
// `key` and `picture`. For each model, `readouts` has the user's choice and `moves` [word, cell] pairs.
const UNSTEERED = { text: "", whole: false, region: null, moves: {} };
let state = { photo: null, readouts: {}, ...UNSTEERED }; // of the captions on the page
let queue = Promise.resolve();
let waiting = 0; // actions in the queue
const interrupted = []; // actions that found the server gone, to be tried when it is back

class Offline extends Error {}

function tell(text) {
  $("#status").textContent = text;
}

async function send(route, options) {
  const response = await fetch(route, options).catch(() => null);
  const gone = !response || [502, 503, 504].includes(response.status); // a proxy sends these when the server is down
  $("#offline").hidden = !gone;
  if (gone) throw new Offline();
  if (response.ok) return response;
  const { error = `The server answered ${response.status}.` } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(error), { status: response.status });
}

async function contentOf({ file, name, key }) {
  if (name) return (await send(name)).arrayBuffer();
  if (!file) return keptContent(key);
  const { limit, refusal } = $("#file").dataset;
  if (file.size > limit) throw new Error(refusal);
  return file.arrayBuffer().catch(() => {
    throw new Error(`“${file.name}” cannot be read. It may be a folder, or have been moved. Choose a photograph.`);
  });
}

// A reload loses the user's file. The picture on the page is a compressed copy, which would get other
// captions, so the file's own bytes are kept in the tab's history. They are too many for sessionStorage.
function keepContent({ key, content }) {
  if (history.state?.key === key) return;
  try {
    history.replaceState({ key, content }, "");
  } catch {
    history.replaceState(null, ""); // Firefox takes 16 MB at most
  }
}

function keptContent(key) {
  if (history.state?.key === key) return history.state.content;
  throw new Error("Your photograph was lost when the server restarted. Choose it again.");
}

async function upload(photo) {
  photo.content ??= await contentOf(photo);
  const added = await (await send("photos", { method: "POST", body: photo.content })).json();
  Object.assign(photo, { key: added.photo, picture: added.picture });
}

// Posts `wanted` to a route, after its photograph if the server does not have that.
async function ask(route, wanted) {
  const post = () => send(route, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...wanted, photo: wanted.photo.key }),
  });
  if (!wanted.photo.key) await upload(wanted.photo);
  return post().catch((error) => {
    if (error.status !== 410) throw error;
    return upload(wanted.photo).then(post);
  });
}

// Runs `work` after the earlier actions. An error is shown in `place`, the part of the page that asked.
function enqueue(place, doing, work) {
  clearErrors(":not(form)"); // a form's error stays until its fields change
  retry();
  waiting++;
  $("#models").ariaBusy = true;
  queue = queue.then(async () => {
    $(".error", place).textContent = "";
    tell(doing);
    try {
      tell(await work() ?? "");
    } catch (error) {
      tell("");
      if (error instanceof Offline) interrupted.push([place, doing, work]);
      else complain(place, error.message);
    }
    $("#models").ariaBusy = --waiting > 0;
  });
}

function retry() {
  interrupted.splice(0).forEach((action) => enqueue(...action));
}

function complain(place, text) {
  const message = $(".error", place);
  message.textContent = text;
  message.scrollIntoView({ block: "nearest" });
}

function clearErrors(places) {
  $$(`${places} > .error`).forEach((message) => { message.textContent = ""; });
}

async function fetchResults(route, wanted) {
  if (!wanted.photo) throw new Error("Choose a photograph first.");
  const results = await (await ask(route, wanted)).json();
  const names = (list) => String(list.map(({ name }) => name));
  if (names(results) === names(panels)) return showResults(results, wanted);
  location.reload(); // the server was restarted with other models
}

// Captions the photograph again with `changes` to the state. The fields follow once that succeeds.
function change(place, changes, doing = "Captioning…") {
  const askedAt = performance.now();
  panels.forEach(cancelAttribution);
  if (place.closest("#controls")) panels[0].frame.scrollIntoView({ block: "nearest" }); // on a phone
  enqueue(place, doing, async () => {
    const wanted = { ...state, ...changes };
    await fetchResults("captions", wanted);
    fillFields(changes.photo ? { region: changes.region } : changes, askedAt); // typed text stays, to use again
    state = wanted;
    const { name, key, picture } = state.photo;
    sessionStorage.state = JSON.stringify({ ...state, photo: { name, key, picture } });
    if (state.photo.file) keepContent(state.photo);
  });
}

// Attributions are slow, so each is for one word and can be cancelled. The server keeps them.

function setJob(panel, job) {
  panel.job = job;
  const button = $(".attribute", panel.root);
  button.textContent = job ? "Cancel" : "Attribute the word";
  button.classList.toggle("running", Boolean(job));
}

function attribute(panel, word, method) {
  const job = String(Math.random()), words = { [panel.name]: [word] };
  setJob(panel, job);
  enqueue(panel.root, `Attributing “${panel.result.words[word]}” by ${method}…`, async () => {
    if (panel.job !== job) return; // it was cancelled while it waited
    try {
      await fetchResults(`attribute/${job}`, { ...state, method, words });
    } finally {
      if (panel.job === job) setJob(panel, null);
    }
  });
}

function cancelAttribution(panel) {
  if (panel.job) navigator.sendBeacon(`cancel/${panel.job}`);
  setJob(panel, null);
}

addEventListener("pagehide", () => panels.forEach(cancelAttribution));

setInterval(async () => {
  if (document.hidden || waiting) return;
  if (await send("explorer.css", { method: "HEAD" }).catch(() => null)) retry();
}, 3000);
