// The four steps of decoder.py. Each gives one sentence, and a picture of what it did.

const note = (text) => element("p", "note", text);
const code = (token) => element("code", "", label(token));

function table(heading, rows) {
  const line = (tag, cells, className) =>
    element("tr", className, ...cells.map((cell) => element(tag, "", cell)));
  const lines = rows.map(({ cells, className }) => line("td", cells, className));
  return element("div", "scroll", element("table", "", line("th", heading), ...lines));
}

function draftStep(pass) {
  const copy = copyOf(pass);
  const n = pass.guesses.length;
  let sentence;
  if (pass === passes[0]) {
    sentence = "The first pass only reads the prompt (the prefill), so nothing is guessed yet.";
  } else if (!n) {
    sentence =
      `Nothing is guessed after ${quote([pass.fed[0]])}` +
      (pass.reason ? `: ${pass.reason}.` : ".");
  } else if (copy && copy.matched) {
    const match = quote(trace.ids.slice(pass.start - copy.matched, pass.start));
    const others = n - copy.rows.length;
    sentence = `The text ends in ${match}, which it has had before, so we guess what followed there: `;
    sentence += quote(copy.rows.map((row) => pass.fed[row]));
    sentence += others ? `, and ${count(others, "other token")} too.` : ".";
  } else {
    sentence = `We guess ${count(n, "token")} after ${quote([pass.fed[0]])}. The first is ${quote([pass.fed[1]])}: `;
    sentence += `${ORIGINS[originOf(pass, 1)] ?? "the drafter's own choice"}.`;
  }
  if (pass.sizing) return [sentence, ...sizing(pass)];
  const why =
    pass === passes[0]
      ? "A drafter starts once the model has picked its first token."
      : "A drafter guesses from the text so far. A wrong guess costs time, and never changes the reply.";
  return [sentence, note(why)];
}

// Why that many guesses: each size's expected tokens, over what its rows cost.
function sizing(pass) {
  const rates = pass.sizing.map(([tokens, cost]) => tokens / cost);
  const rows = pass.sizing.map(([tokens, cost], n) => {
    const meter = element("span", "meter");
    meter.style.width = `${(4 * rates[n]) / Math.max(...rates)}rem`;
    const isChosen = n === pass.sized;
    const rate = element("span", "", rates[n].toFixed(2), meter);
    return {
      cells: [isChosen ? `${n} ✓` : `${n}`, tokens.toFixed(2), cost.toFixed(2), rate],
      className: isChosen ? "chosen" : "",
    };
  });
  return [
    element("h3", "", `Why ${count(pass.sized, "guess", "guesses")}?`),
    note(
      "Each guess adds its probability to the tokens that we expect, and its row to the cost of the pass. " +
        "The costs are learnt on this machine. A plain pass costs 1, and a size that has seldom been timed counts as a little cheaper, so that it gets tried. " +
        "The best ratio wins. The list ends where no further guess could pay, or the drafter has none.",
    ),
    table(["Guesses", "Expected tokens", "Cost", "Tokens ÷ cost"], rows),
  ];
}

// With sampling or a schema, a pick is made only for the rows on the accepted path.
const pickAfter = (pass, row) => pass.tokens[pass.kept_rows.indexOf(row)] ?? pass.likeliest[row];

function verifyStep(pass) {
  if (pass === passes[0]) {
    const reused = trace.cached_tokens
      ? ` The cache already held ${count(trace.cached_tokens, "token")}.`
      : "";
    return [
      `The prompt's ${count(pass.start, "token")} go through the model, which picks ${quote(pass.tokens)} after the last.`,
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
    return {
      cells: [
        `${row}`,
        `${pass.start - 2 + path.length}`,
        code(token),
        code(pickAfter(pass, row)),
        mask,
      ],
    };
  });
  const guesses = pass.guesses.length
    ? `and ${count(pass.guesses.length, "guess", "guesses")} go`
    : "goes alone";
  const unpicked =
    trace.is_sampled || trace.has_grammar
      ? " Off the accepted path no pick is needed, so the likeliest token is shown."
      : "";
  return [
    `The last token, ${quote([pass.fed[0]])}, ${guesses} through the model in one pass, and it picks a token after each row.`,
    table(["Row", "Position", "Fed", "Model's pick", "Mask"], rows),
    note(
      "Every row sees the earlier text. In the mask, ■ marks the rows of this pass that it also sees: itself, and " +
        "those that lead to it. So rival guesses share a position, and neither knows of the other." +
        unpicked,
    ),
  ];
}

function acceptStep(pass) {
  const kept = pass.tokens.slice(0, -1);
  const own = pass.tokens.slice(-1);
  const rivals = childrenOf(pass, pass.kept_rows.at(-1)).map((row) => pass.fed[row]);
  const isWrong = rivals.length && !rivals.includes(own[0]);
  const ending = isWrong
    ? `picks ${quote(own)} and not ${rivals
        .slice(0, 3)
        .map((token) => quote([token]))
        .join(" or ")}`
    : `adds ${quote(own)}`;
  const sentence = kept.length
    ? `The model agrees with ${quote(kept)}, and then ${ending}`
    : `The model ${ending}`;

  const rows = pass.kept_rows.map((row, i) => {
    const next = pass.kept_rows[i + 1];
    const verdict =
      next !== undefined
        ? `✓ guessed: on to row ${next}`
        : isWrong
          ? "✗ not guessed: stop"
          : "the end: stop";
    return { cells: [`${row}`, code(pass.fed[row]), code(pass.tokens[i]), verdict] };
  });
  return [
    `${sentence}, so this pass makes ${count(pass.tokens.length, "token")}.`,
    table(["Row", "Fed", "Model's pick", "Was it guessed?"], rows),
    note(
      "We walk down the tree from row 0, for as long as the model's pick is one of the guesses. " +
        "Every token that comes out is the model's own pick, so the reply is that of plain decoding.",
    ),
  ];
}

function rewindStep(pass) {
  const dropped = pass.fed.length - pass.kept_rows.length;
  const earlier = () =>
    element(
      "span",
      "chip cache",
      element("code", "", "…"),
      element("small", "", count(pass.start - 1, "earlier row")),
    );
  const rowChip = (row) =>
    pass.kept_rows.includes(row)
      ? chip(pass.fed[row], "accepted", `✓ row ${row}`)
      : chip(pass.fed[row], "rejected", `✗ row ${row}`);
  const last = quote(pass.tokens.slice(-1));
  const sentence = dropped
    ? `The cache keeps ${count(pass.kept_rows.length, "row")} of this pass, and drops the ${dropped} that the reply did not take`
    : "No row was wrong, so the cache keeps them all";
  return [
    `${sentence}; ${last} ${pass === passes.at(-1) ? "is the reply's last token" : "will be row 0 of the next pass"}.`,
    element("h3", "", `Before: ${count(pass.start - 1 + pass.fed.length, "row")}`),
    element("p", "run", earlier(), ...pass.fed.map((_, row) => rowChip(row))),
    element("h3", "", `After: ${count(pass.start - 1 + pass.kept_rows.length, "row")}`),
    element("p", "run", earlier(), ...pass.kept_rows.map(rowChip)),
    note(
      "The cache holds the keys and values of every token that has been fed, so that no pass computes them again. " +
        `The model's last pick, ${last}, has not been fed yet, so it has no row.`,
    ),
  ];
}

function showStep(pass, step) {
  const [sentence, ...picture] = [draftStep, verifyStep, acceptStep, rewindStep][step](pass);
  byId("sentence").textContent = sentence;
  byId("step-title").textContent = `Step ${step + 1}: ${STEPS[step]}`;
  byId("step").replaceChildren(...picture);
}
