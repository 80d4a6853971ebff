// The run's data, and some small helpers. Text goes into the page only as text, never as markup.
"use strict";

const trace = JSON.parse(document.getElementById("trace").textContent);
const passes = trace.passes; // pass 0 is the prompt's
const controls = new Set(trace.controls);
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

// One token by itself, with its white space made visible.
function label(token) {
  const marks = { " ": "␣", "\n": "↵", "\t": "⇥" };
  return trace.spellings[token].replace(/[\x00-\x20]/g, (character) => marks[character] ?? "�");
}

// Some tokens for use in a sentence.
function quote(tokens) {
  const whole = tokens.map((token) => trace.spellings[token]).join("");
  const text = whole.trim() ? whole.replace(/\n */g, "↵").trim() : tokens.map(label).join("");
  if (text.length <= 56) return `“${text}”`;
  return `“${text.slice(0, 30).replace(/ \S*$/, "")} … ${text.slice(-22).replace(/^\S* /, "")}”`;
}

function chip(token, className, caption) {
  return element(
    "span",
    `chip ${className}`,
    element("code", "", label(token)),
    element("small", "", caption),
  );
}

function childrenOf(pass, row) {
  return pass.parents.flatMap((parent, i) => (parent === row ? [i + 1] : []));
}

// The rows that lead to this one, from row 0 on. They are the ones that it may see.
function pathTo(pass, row) {
  return row === 0 ? [0] : [...pathTo(pass, pass.parents[row - 1]), row];
}
