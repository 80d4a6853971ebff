// The text so far, with the chosen guess's match and source lit.

const AROUND = 350; // of a long text, this many tokens are shown at its end and around the match
let showsAll = false;

function classesOfText(i) {
  const names = [i < trace.prompt_length ? "prompt" : ""];
  if (wasGuessed[i - trace.prompt_length]) names.push("kept");
  if (controls.has(trace.ids[i])) names.push("control");
  return names.join(" ");
}

// The match is lit twice: before the guess's source, and at the text's end.
function lightOf(pass, row) {
  const origin = originOf(pass, row);
  if (!hasPlace(origin)) return () => "";
  const { place, matched, length } = origin;
  const inText = matched - (pathTo(pass, row).length - 2); // the rest of it is earlier guesses
  return (i) => {
    if (place <= i && i < place + length) return "copied";
    return (place - matched <= i && i < place) || i >= pass.start - inText ? "match" : "";
  };
}

// Neighbours that look alike share an element, so that even a very long text has few.
function stretch(from, to, classesOf) {
  const runs = [];
  let held = ""; // a character is drawn with its last token, and lit if any of its tokens is
  for (let i = from; i < to; i++) {
    const className = `${classesOfText(i)} ${classesOf(i) || held}`;
    held = trace.text[i] ? "" : classesOf(i) || held;
    const text = trace.text[i] || (i === to - 1 && parts.has(trace.ids[i]) ? UNFINISHED : "");
    if (className === runs.at(-1)?.className) runs.at(-1).text += text;
    else if (text) runs.push({ className, text });
  }
  return runs.map(({ className, text }) => {
    const isInvisible = /match|copied/.test(className) && /^[\r\n]+$/.test(text);
    return element("span", className + (isInvisible ? " line-break" : ""), text);
  });
}

function showText(pass, step, row) {
  const end = pass.start + (step >= ACCEPT ? pass.tokens.length : 0);
  const light = lightOf(pass, row);
  const classesOf = (i) => (i >= pass.start ? "new" : light(i));
  const from = showsAll ? 0 : Math.max(end - AROUND, 0);
  const text = byId("text");
  const earlier = byId("earlier");
  text.replaceChildren(...stretch(from, end, classesOf));
  if (from) {
    const opener = element("button", "gap", `Show the ${count(from, "token")} before these`);
    opener.onclick = () => {
      showsAll = true;
      showText(pass, step, row);
      text.querySelector("span").scrollIntoView({ block: "nearest" });
      text.focus();
    };
    text.prepend(opener);
  }
  earlier.hidden = true;
  text.scrollTop = text.scrollHeight;

  // The text's end stays in view. If the source is not, it gets a window of its own.
  const origin = originOf(pass, row);
  if (!hasPlace(origin)) return;
  const source = origin.place >= from && text.querySelector(".copied");
  if (source && source.offsetTop >= text.scrollTop + source.getClientRects()[0].height) return;
  if (source && !text.scrollTop) return;
  const around = [Math.max(origin.place - AROUND / 2, 0), Math.min(origin.place + AROUND / 2, end)];
  earlier.hidden = false;
  earlier.replaceChildren(...stretch(...around, classesOf));
  earlier.scrollTop = earlier.querySelector(".copied").offsetTop - earlier.clientHeight / 2;
  text.scrollTop = text.scrollHeight;
}
