// The sentences that a panel shows about its caption, the chosen word and the chosen cell.

const joined = (sentences) => sentences.filter(Boolean).join(" ");
const quoted = (words) => words.map((word) => `“${word}”`).join(", ");

function aboutCaption(result) {
  const facts = joined([
    `Confidence ${result.confidence.toFixed(2)}, log-probability ${result.log_prob.toFixed(1)}.`,
    result.forced && "Your words are in italics.",
    result.moved.length && "A word whose cell you moved is in italics.",
    result.visible && `Steered to ${sum(result.visible)} of ${result.visible.length} cells.`,
    result.visible && result.tiles && "All outside your region was greyed, so it sees nothing there.",
    result.picture_share && "The bar under a word shows how much of its attention went to the picture.",
  ]);
  const warnings = joined([
    result.unknown.length && `Unknown to this model: ${result.unknown.join(", ")}.`,
    result.cut && "This caption was cut off at the model's length limit.",
    result.unfamiliar && "This picture is unlike those that it was trained on.",
  ]);
  return [facts, " ", element("span", { className: "warning" }, warnings)];
}

// What the chosen read-out does, and whether it changed the caption.
function aboutReadout({ readout, text, usual_text: usual }, options) {
  const own = options[0].value;
  return joined([
    options.find(({ value }) => value === readout).dataset.meaning,
    usual === text && `Its usual read-out, ${own}, gives the same caption.`,
    usual !== text && usual !== null && `That changes the words' probabilities: by ${own}, the same model writes “${usual}”.`,
  ]);
}

// A bar for each [name, share]. The names in `banned` are struck through.
function bars(pairs, banned = []) {
  return pairs.sort((a, b) => b[1] - a[1]).map(([name, share]) => {
    const isBanned = banned.includes(name);
    const label = isBanned ? [element("s", {}, name), element("small", {}, " banned")] : [name];
    return element("div", { className: isBanned ? "banned" : "" },
      element("span", {}, ...label), element("meter", { value: share, ariaLabel: name }), percent(share));
  });
}

// Why the likeliest word in this place was not written.
function aboutChoice({ words, forced, alternatives, banned, word_log_probs: logProbs }, word) {
  if (word < forced) return "You gave it.";
  const likelier = Object.keys(alternatives[word]).filter((other) =>
    other !== words[word] && alternatives[word][other] > Math.exp(logProbs[word]));
  const repeats = likelier.filter((other) => banned[word].includes(other));
  const beaten = likelier.filter((other) => !repeats.includes(other) && (word > 0 || other !== "<end>"));
  return joined([
    repeats.length && `The ban on repeats ruled out the likelier ${quoted(repeats)}.`,
    beaten.length && `The beam search ranks whole captions, and so passed over the likelier ${quoted(beaten)}.`,
  ]);
}

function aboutSources({ cells, share }) {
  const place = cells.length > 1 ? `${cells.length} outlined cells` : "outlined cell";
  return `The ${place} gave it ${percent(share)} of that probability.`;
}

function aboutMap({ distribution }, { maps, outlined }, word) {
  if (!outlined) return `Its map's peak is ${percent(Math.max(...maps[word]))}.`;
  const chances = distribution[word].flat().filter((_, cell) => maps[word][cell] > 0);
  if (!chances.length) return "It looked nowhere.";
  return `It read ${chances.length > 1 ? `${chances.length} cells` : "one cell"}, to which it gave ${percent(sum(chances))} of its attention.`;
}

function aboutWord(result, view, word, insteadOf, sources) {
  const own = result.words[word], chance = percent(Math.exp(result.word_log_probs[word]));
  const text = joined([
    result.unknown.includes(own) ? `is not in the vocabulary. An unknown word has probability ${chance}.` : `has probability ${chance}.`,
    sources && aboutSources(sources),
    aboutChoice(result, word),
    aboutMap(result, view, word),
    result.picture_share && `It used the picture ${percent(result.picture_share[word])}.`,
    insteadOf && `Matched by position: this caption has no “${insteadOf}”.`,
  ]);
  return [element("p", {}, element("b", {}, own), " ", text), ...bars(Object.entries(result.alternatives[word]), result.banned[word])];
}

function aboutCell({ words }, weights) {
  const looked = words.map((word, n) => [word, weights[n]]).filter(([, weight]) => weight > 0);
  const heading = looked.length ? "Each word's weight on this cell:" : "No word looked at this cell.";
  return [element("p", {}, heading), ...bars(looked)];
}
