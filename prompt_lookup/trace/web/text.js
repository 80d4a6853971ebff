// The text so far, with the match and the copied stretch lit.

const AROUND = 350; // of a long text, this many tokens are shown at its end and around the match

// The copy to show: the one that was kept, or else the first. An origin that is a number is the
// place in the text that a guess was copied from.
function copyOf(pass) {
  const isCopied = (row) => typeof pass.origins[row - 1] === "number";
  const first = [...pass.kept_rows.slice(1, 2), ...childrenOf(pass, 0)].find(isCopied);
  if (first === undefined) return null;

  const place = pass.origins[first - 1];
  const rows = [];
  for (let row = first; row !== undefined;) {
    rows.push(row);
    row = childrenOf(pass, row).find((child) => pass.origins[child - 1] === place + rows.length);
  }
  let matched = 0;
  while (
    matched < place &&
    trace.ids[place - 1 - matched] === trace.ids[pass.start - 1 - matched]
  ) {
    matched += 1;
  }
  return { place, rows, matched };
}

function tokenOfText(i) {
  const span = element("span", i < trace.prompt_length ? "prompt" : "", trace.text[i]);
  if (wasGuessed[i - trace.prompt_length]) span.classList.add("kept");
  if (controls.has(trace.ids[i])) span.classList.add("control");
  return span;
}

function showText(pass, step) {
  const copy = copyOf(pass);
  const end = pass.start + (step >= ACCEPT ? pass.tokens.length : 0);
  const within = (i, from, to) => from <= i && i < to;
  const isShown = (i) => i >= end - AROUND || (copy && Math.abs(i - copy.place) < AROUND / 2);

  const nodes = [];
  let skipped = 0;
  for (let i = 0; i < end; i++) {
    if (!isShown(i)) {
      skipped += 1;
      continue;
    }
    if (skipped) nodes.push(element("span", "gap", `… ${count(skipped, "token")} not shown …`));
    skipped = 0;
    const span = tokenOfText(i);
    if (i >= pass.start) {
      span.classList.add("new");
    } else if (copy && within(i, copy.place, copy.place + copy.rows.length)) {
      span.classList.add("copied");
    } else if (copy && [copy.place, pass.start].some((to) => within(i, to - copy.matched, to))) {
      span.classList.add("match");
    }
    nodes.push(span);
  }

  // While drafting, look at the earlier place. After that, look at the end.
  const box = byId("text");
  box.replaceChildren(...nodes);
  const copied = step === DRAFT && box.querySelector(".copied");
  box.scrollTop = box.scrollHeight;
  if (copied && copied.offsetTop < box.scrollTop) box.scrollTop = copied.offsetTop - 60;
}
