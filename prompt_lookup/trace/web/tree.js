// The draft as a tree, and where its guesses came from.

const ORIGINS = {
  copy: "copied from the text above",
  source: "copied from a file of --draft-from",
  "earlier reply": "copied from an earlier reply",
  prior: "what often follows in English and in code, by a table that ships with the package",
  logits: "what the model itself found likely here, or in a place like it, in an earlier pass",
  common: "a token that the text often has",
  grammar: "the only token that the schema allows",
  "draft model": "what the smaller model would write",
  "own rule": "not in the text; the drafter made it by a rule of its own",
};

const originOf = (pass, row) => {
  const origin = pass.origins[row - 1];
  return typeof origin === "number" ? "copy" : origin;
};

function guessChip(pass, row, step) {
  const probability = pass.probabilities[row - 1];
  const odds = typeof probability === "number" ? `${Math.round(100 * probability)}% · ` : "";
  const isKept = pass.kept_rows.includes(row);
  const [className, mark] =
    step < ACCEPT ? ["", ""] : isKept ? ["accepted", "✓ "] : ["rejected", "✗ "];
  const node = chip(pass.fed[row], className, mark + odds + originOf(pass, row));
  node.title = `row ${row}`;
  return node;
}

// Guesses that follow one another share a line. A fork begins a list.
function branches(pass, row, step) {
  const list = element("ul");
  for (let child of childrenOf(pass, row)) {
    const run = element("div", "run", guessChip(pass, child, step));
    while (childrenOf(pass, child).length === 1) {
      [child] = childrenOf(pass, child);
      run.append("→", guessChip(pass, child, step));
    }
    list.append(element("li", "", run, branches(pass, child, step)));
  }
  return list;
}

function showTree(pass, step) {
  byId("tree").replaceChildren(
    chip(pass.fed[0], "cache", "the last token"),
    branches(pass, 0, step),
  );

  const used = new Set(pass.guesses.map((_, i) => originOf(pass, i + 1)));
  const notes = [...used].flatMap((name) => [
    element("b", "", name),
    `: ${ORIGINS[name] ?? "as the drafter calls it"}. `,
  ]);
  notes.push("␣ is a space, and ↵ a new line. ");
  if (pass.probabilities.length)
    notes.push("A percentage is the drafter's estimate that a guess is kept. ");
  if (pass.origins_are_inferred)
    notes.push("This drafter does not say where it copies from, so that was looked up afterwards.");
  byId("origins").replaceChildren(...(used.size ? notes : ["There is no guess in this pass."]));
}
