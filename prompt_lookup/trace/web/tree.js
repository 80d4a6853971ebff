// The draft as a tree, and where its guesses came from.

const ORIGINS = {
  copy: "copied from the text",
  count: "the most common follower of the tokens before it",
  repeat: "copied from an earlier guess of this draft, since the text repeats itself",
  source: "taken from a file of --draft-from, which the model never sees",
  "earlier reply": "copied from an earlier reply",
  prior: "a common continuation in English or code, according to the built-in n-gram table",
  logits: "what the model itself found likely here, or in a similar context, in an earlier pass",
  common: "a token that is common in the text",
  grammar: "the only token that the schema allows",
  "draft model": "what the smaller model would write",
  "not stated": "of unknown origin, since the drafter gives no origins in its Draft, or wrong ones",
};
const MARKS = { accepted: "✓", "the end": "■", wrong: "✗" };
const RIGHT_TO_LEFT = /[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]/;

// Where one guess came from, as a sentence.
function sourceOf(pass, row) {
  const { kind, place, matched, length, times } = originOf(pass, row);
  const guess = quoteRow(pass, row);
  if (place === undefined) {
    return `The guess ${guess} is ${ORIGINS[kind] ?? `what the drafter calls ${quote(kind)}`}.`;
  }
  if (!matched) return `The guess ${guess} is copied from the highlighted place.`;
  const subject = pass.parents[row - 1] ? "With the guesses before it, the text" : "The text";
  const ends = `${subject} ends in ${quote(wordsUpTo(place - matched, place))}`;
  const match = `${ends}, which also occurs earlier: a match of ${count(matched, "token")}.`;
  if (kind === "count") {
    const lit = times > 1 ? ", and the latest is highlighted" : "";
    return `${match} We guess its most common follower, ${guess}. It followed ${count(times, "time")}${lit}.`;
  }
  const copied = length > 1 ? quote(wordsUpTo(place, place + length)) : guess;
  return `${match} So we guess what followed there: ${copied}.`;
}

function chip(tag, className, content, caption) {
  return element(tag, `chip ${className}`, content, element("small", "", caption));
}

function guessChip(pass, row, step) {
  const probability = pass.probabilities[row - 1];
  const odds = typeof probability === "number" ? `${Math.round(100 * probability)}% · ` : "";
  const verdict = verdictOf(pass, row);
  const mark = MARKS[verdict];
  let className = "";
  let caption = odds + originOf(pass, row).kind;
  if (step >= ACCEPT) {
    className = { "✓": "accepted", "■": "ending", "✗": "rejected" }[mark] ?? "unused";
    caption = mark ? `${mark} ${verdict}` : "unused";
  }
  const node = chip("button", className, codeOfRow(pass, row), caption);
  node.dataset.row = row;
  node.title = `row ${row}` + (step >= ACCEPT ? `: ${verdict}` : "");
  node.onclick = () => choose(pass, step, row);
  return node;
}

// Guesses that follow one another share a line. The branches of a fork hang from their parent.
function branches(pass, row, step) {
  const list = element("ul");
  for (let child of childrenOf(pass, row)) {
    const run = element("div", "run");
    while (childrenOf(pass, child).length === 1) {
      run.append(guessChip(pass, child, step), element("span", "arrow"));
      [child] = childrenOf(pass, child);
    }
    run.append(element("div", "fork", guessChip(pass, child, step), branches(pass, child, step)));
    list.append(element("li", "", run));
  }
  return list;
}

function choose(pass, step, row) {
  for (const node of byId("tree").querySelectorAll("button")) {
    node.setAttribute("aria-pressed", Number(node.dataset.row) === row);
  }
  byId("source").textContent = row ? sourceOf(pass, row) : "";
  showText(pass, step, row);
}

// The guess that is explained until the reader chooses another. Row 0 stands for no guess.
const firstChoice = (pass) => Math.min(pass.guesses.length, 1);

function showTree(pass, step) {
  const tree = byId("tree");
  const hadFocus = [tree, byId("text")].some((box) => box.contains(document.activeElement));
  const root = chip("span", "cache", codeOfRow(pass, 0), "the last token");
  root.dataset.row = 0;
  tree.replaceChildren(root, branches(pass, 0, step));
  const lately = wordsAt(Math.max(pass.start - 4, 0), pass.start);
  tree.dir = RIGHT_TO_LEFT.test(lately) ? "rtl" : "ltr";
  choose(pass, step, firstChoice(pass));
  if (hadFocus && document.activeElement === document.body) tree.focus({ preventScroll: true });

  const notes = [pass.guesses.length ? "Choose a guess to see its source." : "This pass has no guess."];
  notes.push("␣ is a space, and ↵ a new line.");
  if (pass.probabilities.length && step < ACCEPT) {
    notes.push("A percentage is the drafter's estimate that a guess is accepted.");
  }
  if (step >= ACCEPT && pass.verdicts.some((verdict) => !MARKS[verdict])) {
    notes.push("An unused guess follows a wrong one, or the reply's end, so it is never judged.");
  }
  if ([...pass.fed, ...pass.picks].some((token) => parts.has(token))) {
    notes.push(
      "A rare character takes several tokens. Each is drawn as the character with a dotted frame, " +
        `or as ${UNFINISHED} if the rest of it is not known.`,
    );
  }
  byId("origins").textContent = notes.join(" ");
}
