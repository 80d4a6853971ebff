// The four steps of decoder.py. Each gives one sentence, and a picture of what it did.

const note = (text) => element("p", "note", text);

function table(heading, rows) {
  const line = (tag, cells, className) =>
    element("tr", className, ...cells.map((cell) => element(tag, "", cell)));
  const lines = rows.map(({ cells, className }) => line("td", cells, className));
  return element("div", "scroll", element("table", "", line("th", heading), ...lines));
}

function draftStep(pass) {
  if (pass === passes[0]) {
    return [
      "The first pass only reads the prompt (the prefill), so nothing is guessed yet.",
      note("A drafter starts once the model has picked its first token."),
    ];
  }
  const n = pass.guesses.length;
  let sentence = `Nothing is guessed after ${quoteRow(pass, 0)}`;
  if (n) {
    const size = `The draft has ${count(n, "guess", "guesses")}.`;
    sentence = `${size} ${sourceOf(pass, firstChoice(pass))}`;
  } else if (trace.drafter === "none") {
    sentence += ", because this run has no drafter.";
  } else {
    sentence += pass.reason ? `: ${pass.reason}.` : ".";
  }
  const harmless = "A wrong guess costs time, and never changes the reply.";
  return [sentence, note(`${ruleOf(trace.drafter)} ${harmless}`), ...(pass.sizing ? sizing(pass) : [])];
}

function ruleOf(drafter) {
  const rules = {
    auto:
      "combines every earlier match of the text's end with common continuations and with the " +
      "model's earlier predictions. It grows a tree of guesses, the likeliest first",
    lookup:
      "looks for the text's last few tokens earlier in the text, and copies what followed them. " +
      "By default it tries three tokens, and takes the first match that has a whole draft after it",
    ngram:
      "counts what has followed the text's last few tokens, and guesses the most common token. " +
      "It then does the same again, with that guess as part of the text",
    model: "has a smaller model write the next few tokens",
    none: "guesses nothing, so this run is plain decoding",
  };
  return `The drafter, ${drafter}, ${rules[drafter] ?? "is one of your own"}.`;
}

// Why that many guesses: each size's expected tokens, over what its rows cost.
function sizing(pass) {
  const highest = pass.sizing[pass.sized][2];
  const rows = pass.sizing.map(([tokens, cost, ratio], n) => {
    const meter = element("span", "meter");
    meter.style.width = `${(3 * ratio) / highest}rem`;
    const isChosen = n === pass.sized;
    const rate = element("span", "", ratio.toFixed(3), meter);
    return {
      cells: [isChosen ? `${n} ✓` : `${n}`, tokens.toFixed(3), cost.toFixed(3), rate],
      className: isChosen ? "chosen" : "",
    };
  });
  return [
    element("h3", "", `Why ${count(pass.sized, "guess", "guesses")}?`),
    note(
      "Each guess adds its probability to the tokens that we expect, and its row to the cost of the pass. " +
        "The costs are learned on this machine. A plain pass costs 1, and a size that has rarely been timed counts as a little cheaper, so that it gets tried. " +
        "The best ratio wins. The list ends where no further guess could pay, or the drafter has none.",
    ),
    table(["Guesses", "Expected tokens", "Cost", "Tokens ÷ cost"], rows),
  ];
}

// As in "0–3, 5".
function ranges(rows) {
  const runs = [];
  for (const row of rows) {
    if (runs.at(-1)?.at(-1) === row - 1) runs.at(-1).push(row);
    else runs.push([row]);
  }
  return runs.map((run) => (run.length > 1 ? `${run[0]}–${run.at(-1)}` : run[0])).join(", ");
}

// Why a pick may not be the model's likeliest token. It is empty if every pick is.
function howPicked() {
  const causes = [];
  if (trace.temp) {
    causes.push(
      `it is sampled: drawn at random by its probability, at temperature ${trace.temp} and with seed ${trace.seed}`,
    );
  }
  if (trace.has_penalties) causes.push("penalties or a bias apply");
  if (trace.has_grammar) causes.push("a schema forbids some tokens");
  return causes.length ? `A pick may not be the likeliest token, since ${causes.join(", and ")}.` : "";
}

function verifyStep(pass) {
  if (pass === passes[0]) {
    const reused = trace.cached_tokens
      ? ` The cache already held ${count(trace.cached_tokens, "token")}.`
      : "";
    return [
      `The prompt's ${count(pass.start, "token")} ${pass.start > 1 ? "go" : "goes"} through the model, which picks ${quotePick(pass, 0)} after the last.`,
      note("Each token of the prompt is one row, and sees the rows before it." + reused),
    ];
  }
  const rows = pass.fed.map((token, row) => {
    const path = pathTo(pass, row);
    const mask = element(
      "span",
      "mask",
      pass.fed.map((_, other) => (path.includes(other) ? "■" : "□")).join(""),
    );
    const sees = element("span", "", mask, element("span", "ranges", ranges(path)));
    const position = pass.start - 2 + path.length;
    return { cells: [`${row}`, `${position}`, codeOfRow(pass, row), codeOfPick(pass, row), sees] };
  });
  const guesses = pass.guesses.length
    ? `and ${count(pass.guesses.length, "guess", "guesses")} go`
    : "goes alone";
  const unpicked = howPicked()
    ? " Only the accepted rows get a real pick, so the others show their likeliest token."
    : "";
  return [
    `The last token, ${quoteRow(pass, 0)}, ${guesses} through the model in one pass, and it picks a token after each row.`,
    table(["Row", "Position", "Fed", "Model's pick", "Sees rows"], rows),
    note(
      "Every row sees the earlier text. Of this pass, it sees only itself and the rows that lead to it; " +
        "that is the mask. So alternative guesses share a position, and cannot see each other." +
        unpicked,
    ),
  ];
}

function endingOf(pass) {
  if (pass !== passes.at(-1)) return "";
  return {
    "end token": " That is the end token, so the reply ends.",
    "stop string": ` That completes the stop string ${quote(trace.stop_string ?? "")}, so the reply ends before it.`,
    length: " The reply has reached its limit, so it ends.",
    interrupted: " The run was stopped here.",
  }[trace.ending];
}

function acceptStep(pass) {
  const path = pass.kept_rows.slice(0, pass.tokens.length);
  const last = path.at(-1);
  const rivals = childrenOf(pass, last);
  const isRight = rivals.some((row) => verdictOf(pass, row) !== "wrong");
  let ending = `adds ${quotePick(pass, last)}`;
  let stop = "no guess here: stop";
  if (isRight) {
    ending = `picks ${quotePick(pass, last)}, which was guessed too`;
    stop = "■ the reply ends here";
  } else if (rivals.length) {
    const wrong = rivals.slice(0, 3).map((row) => quoteRow(pass, row));
    ending = `picks ${quotePick(pass, last)} and not ${wrong.join(" or ")}`;
    stop = "✗ not guessed: stop";
  }
  const kept = quote(wordsUpTo(pass.start, pass.start + path.length - 1));
  const sentence = path.length > 1 ? `agrees with ${kept}, and then ${ending}` : ending;

  const rows = path.map((row, i) => {
    const verdict = row === last ? stop : `✓ guessed: on to row ${path[i + 1]}`;
    return { cells: [`${row}`, codeOfRow(pass, row), codeOfPick(pass, row), verdict] };
  });
  const drawn = path
    .filter((row) => pass.picks[row] !== pass.likeliest[row])
    .map((row) => `After row ${row}, the likeliest was ${quotePick(pass, row, pass.likeliest[row])}.`);
  return [
    `The model ${sentence}.${endingOf(pass)} This pass makes ${count(path.length, "token")}.`,
    table(["Row", "Fed", "Model's pick", "Was it guessed?"], rows),
    note(
      "We walk down the tree from row 0, for as long as the model's pick is one of the guesses. " +
        "Every token that comes out is the model's own pick, so the reply is that of plain decoding.",
    ),
    note([howPicked(), ...drawn].join(" ")),
  ];
}

function rewindStep(pass) {
  const dropped = pass.fed.length - pass.kept_rows.length;
  const earlier = () => chip("span", "cache", "…", count(pass.start - 1, "earlier row"));
  const rowChip = (row) =>
    pass.kept_rows.includes(row)
      ? chip("span", "accepted", codeOfRow(pass, row), `row ${row} stays`)
      : chip("span", "unused", codeOfRow(pass, row), `row ${row} goes`);
  const last = quotePick(pass, pass.kept_rows.at(-1));
  const sentence = dropped
    ? `The cache keeps ${count(pass.kept_rows.length, "row")} of this pass, and drops the other ${dropped}`
    : "The cache keeps every row of this pass";
  const next = pass === passes.at(-1) ? "no pass follows" : `${last} will be row 0 of the next pass`;
  return [
    `${sentence}; ${next}.`,
    element("h3", "", `Before: ${count(pass.start - 1 + pass.fed.length, "row")}`),
    element("p", "run", earlier(), ...pass.fed.map((_, row) => rowChip(row))),
    element("h3", "", `After: ${count(pass.start - 1 + pass.kept_rows.length, "row")}`),
    element("p", "run", earlier(), ...pass.kept_rows.map(rowChip)),
    note(
      "The KV cache holds what the model computed for each token that it was fed, so that no pass repeats that work. " +
        `The model's last pick, ${last}, has no row there, since it was picked only now.`,
    ),
  ];
}

function showStep(pass, step) {
  const [sentence, ...picture] = [draftStep, verifyStep, acceptStep, rewindStep][step](pass);
  byId("sentence").textContent = sentence;
  byId("step-title").textContent = `Step ${step + 1}: ${STEPS[step]}`;
  byId("step").replaceChildren(...picture);
}
