// The run's data, and some small helpers. Text goes into the page only as text, never as markup.
"use strict";

const trace = JSON.parse(document.getElementById("trace").textContent);
const passes = trace.passes; // pass 0 is the prompt's
const controls = new Set(trace.controls);
const parts = new Set(trace.parts); // the tokens that hold only a part of some character
const STEPS = ["draft", "verify", "accept", "rewind"];
const [DRAFT, VERIFY, ACCEPT, REWIND] = STEPS.keys();

// For each token of the reply: the pass that made it, and whether it had been guessed.
const madeBy = [];
const wasGuessed = [];
for (const [number, pass] of passes.entries()) {
  pass.start = trace.prompt_length + madeBy.length; // the length of the text before the pass
  pass.fed = [trace.ids[pass.start - 1], ...pass.guesses]; // the token in each row
  for (const i of pass.tokens.keys()) {
    madeBy.push(number);
    wasGuessed.push(i < pass.tokens.length - 1);
  }
}

const byId = (id) => document.getElementById(id);
const count = (n, one, many = one + "s") => `${n.toLocaleString("en")} ${n === 1 ? one : many}`;

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

function childrenOf(pass, row) {
  return pass.parents.flatMap((parent, i) => (parent === row ? [i + 1] : []));
}

// The rows that lead to this one, from row 0 on. They are the ones that it may see.
function pathTo(pass, row) {
  return row === 0 ? [0] : [...pathTo(pass, pass.parents[row - 1]), row];
}

const originOf = (pass, row) => pass.origins[row - 1];
const verdictOf = (pass, row) => pass.verdicts[row - 1];
const hasPlace = (origin) => origin?.place !== undefined;
