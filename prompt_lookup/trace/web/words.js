// Tokens as words. A token is some bytes, and may begin or end in the middle of a character.

const UNFINISHED = "▯";
const utf8 = new TextDecoder("utf-8", { ignoreBOM: true });

// The characters that these tokens have a part in. The tokens around them complete those.
function spell(before, tokens, after) {
  const bytesOf = (some) => some.flatMap((token) => trace.bytes[token]);
  const bytes = bytesOf([...before, ...tokens, ...after]);
  const goesOn = (i) => (bytes[i] & 0xc0) === 0x80;
  let from = bytesOf(before).length;
  let to = from + bytesOf(tokens).length;
  while (from > 0 && goesOn(from)) from -= 1;
  while (goesOn(to)) to += 1;
  return utf8.decode(new Uint8Array(bytes.slice(from, to))).replace(/\ufffd+/g, UNFINISHED);
}

function wordsAt(from, to) {
  const ids = trace.ids;
  return spell(ids.slice(Math.max(from - 3, 0), from), ids.slice(from, to), ids.slice(to, to + 3));
}

// For a quotation of several tokens. It leaves its last character unfinished, as the text does.
function wordsUpTo(from, to) {
  return spell(trace.ids.slice(Math.max(from - 3, 0), from), trace.ids.slice(from, to), []);
}

// What a row has seen: the text's last few tokens, and the guesses up to and with its own.
function seenBy(pass, row) {
  const guesses = pathTo(pass, row).slice(1).map((each) => pass.fed[each]);
  return [...trace.ids.slice(Math.max(pass.start - 4, 0), pass.start), ...guesses];
}

function wordOfRow(pass, row) {
  const depth = pass.kept_rows.indexOf(row);
  if (0 <= depth && depth < pass.tokens.length) {
    return wordsAt(pass.start + depth - 1, pass.start + depth);
  }
  const after = [];
  for (let next = row; after.length < 3 && (next = childrenOf(pass, next)[0]); ) {
    after.push(pass.fed[next]);
  }
  return spell(seenBy(pass, row).slice(0, -1), [pass.fed[row]], after);
}

function wordOfPick(pass, row, token = pass.picks[row]) {
  const depth = pass.kept_rows.indexOf(row);
  if (token === pass.tokens[depth]) return wordsAt(pass.start + depth, pass.start + depth + 1);
  return spell(seenBy(pass, row), [token], []);
}

// White space and control characters, made visible.
function visible(words) {
  const marks = { " ": "␣", "\n": "↵", "\t": "⇥" };
  const unseen = /[\x00-\x20\u202a-\u202e\u2066-\u2069]/g;
  // A joiner or a variation selector is visible only as a part of the character before it.
  const blank = /(?! )\p{Z}|(?<=^|\s)\p{Default_Ignorable_Code_Point}+/gu;
  const name = (character) => `‹U+${character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}›`;
  const named = words.replace(blank, (found) => [...found].map(name).join(""));
  return named.replace(unseen, (character) => marks[character] ?? "␦");
}

// For use in a sentence. The marks around it keep its direction from spreading to the sentence.
function quote(words) {
  const line = words.trim() ? words.replace(/\n */g, "\n").replace(/^ +| +$/g, "") : "";
  const text = line ? line.split(" ").map(visible).join(" ") : visible(words);
  const characters = [...new Intl.Segmenter().segment(text)].map((each) => each.segment);
  const start = characters.slice(0, 30).join("").replace(/ \S{0,12}$/u, "");
  const end = characters.slice(-22).join("").replace(/^\S{0,12} /u, "");
  return `“\u2068${characters.length <= 56 ? text : `${start} … ${end}`}\u2069”`;
}

const quoteToken = (token, word) => (parts.has(token) ? "a part of " : "") + quote(word);
const quoteRow = (pass, row) => quoteToken(pass.fed[row], wordOfRow(pass, row));
const quotePick = (pass, row, token = pass.picks[row]) =>
  quoteToken(token, wordOfPick(pass, row, token));

// One token by itself.
function code(token, word) {
  const node = element("code", parts.has(token) ? "part" : "", visible(word));
  node.dir = "auto";
  return node;
}

const codeOfRow = (pass, row) => code(pass.fed[row], wordOfRow(pass, row));
const codeOfPick = (pass, row) => code(pass.picks[row], wordOfPick(pass, row));
