// Talking to the server. The user's actions are carried out in order, so none is lost and the
// last one wins. One that fails changes nothing.

// `photo` is { name } for a bundled one or { file } for the user's; the server adds `key` and
// `picture`. `moves` has, for each model, the [word, cell] pairs that the user chose.
const UNSTEERED = { text: "", whole: false, region: null, moves: {} };
let state = { photo: null, map: "attention", ...UNSTEERED }; // of the captions on the page
let queue = Promise.resolve();
let waiting = 0; // actions in the queue
const interrupted = []; // actions that found the server gone, to be tried when it is back

class Offline extends Error {}

function tell(text) {
  $("#status").textContent = text;
}

async function send(route, options) {
  const response = await fetch(route, options).catch(() => null);
  const gone = !response || [502, 503, 504].includes(response.status); // a proxy answers for it
  $("#offline").hidden = !gone;
  if (gone) throw new Offline();
  if (response.ok) return response;
  const { error = `The server answered ${response.status}.` } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(error), { status: response.status });
}

async function contentOf({ file, name, picture }) {
  if (file) return file;
  if (name) return (await send(name)).blob();
  return (await fetch(picture)).blob(); // after a reload, the page has only the copy that it shows
}

async function upload(photo) {
  const body = await contentOf(photo), { limit, refusal } = $("#file").dataset;
  if (body.size > limit) throw new Error(refusal);
  const added = await (await send("photos", { method: "POST", body })).json();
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
  retry();
  waiting++;
  $("#models").ariaBusy = true;
  queue = queue.then(async () => {
    $$(".error", place).forEach((message) => { message.textContent = ""; });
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

// Captions the photograph again with `changes` to the state. The controls show them at once.
function change(place, changes, doing = "Captioning…") {
  changes = { map: "attention", ...changes }; // an attribution is slow, so each must be asked for
  fillControls(changes);
  if (place.closest("#controls")) panels[0].frame.scrollIntoView({ block: "nearest" }); // on a phone
  enqueue(place, doing, async () => {
    const wanted = { ...state, ...changes };
    if (!wanted.photo) throw new Error("Choose a photograph first.");
    try {
      const results = await (await ask("captions", wanted)).json();
      const names = (list) => String(list.map(({ name }) => name));
      if (names(results) !== names(panels)) return location.reload(); // restarted with other models
      await showResults(results, wanted);
    } catch (error) {
      // A field that was typed in keeps its text, to be mended. Any other goes back.
      if (!place.matches("form") && waiting === 1 && !(error instanceof Offline)) fillControls(state);
      throw error;
    }
    state = wanted;
    sessionStorage.state = JSON.stringify({ ...state, photo: { ...state.photo, file: null } });
  });
}

setInterval(async () => {
  if (document.hidden || waiting) return;
  if (await send("explorer.css", { method: "HEAD" }).catch(() => null)) retry();
}, 3000);
