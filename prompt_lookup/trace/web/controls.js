// Buttons, keys and the address, which all choose a pass and one of its steps.

const PLAY_MS = 1400;
const LAST = passes.length * STEPS.length - 1;
let moment = 0; // counts the steps of all passes
let playing = null;

function show(wanted) {
  moment = Math.max(0, Math.min(wanted, LAST));
  const number = Math.floor(moment / STEPS.length);
  const step = moment % STEPS.length;
  const pass = passes[number];
  byId("number").value = number;
  for (const [i, button] of [...byId("steps").children].entries()) {
    if (i === step) button.setAttribute("aria-current", "step");
    else button.removeAttribute("aria-current");
  }
  // A button that was really disabled would lose the keyboard's focus.
  for (const [id, end] of Object.entries({ previous: 0, next: LAST })) {
    for (const node of [byId(id), byId(`${id}-pass`)]) node.setAttribute("aria-disabled", moment === end);
  }
  showTree(pass, step);
  showStep(pass, step);
  markInOverview(pass);
  history.replaceState(null, "", `#pass=${number}&step=${STEPS[step]}`);
}

function showAddress() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const number = parseInt(fields.get("pass"));
  const firstDraft = Math.max(
    passes.findIndex((pass) => hasPlace(pass.origins[0])),
    0,
  );
  const step = Math.max(STEPS.indexOf(fields.get("step")), 0);
  show((Number.isNaN(number) ? firstDraft : number) * STEPS.length + step);
}

function play(isOn) {
  clearInterval(playing);
  if (isOn && moment === LAST) show(0);
  playing = isOn
    ? setInterval(() => (moment === LAST ? play(false) : show(moment + 1)), PLAY_MS)
    : null;
  byId("play").textContent = isOn ? "Pause" : "Play";
}

function move(by) {
  play(false);
  show(moment + by);
}

function goTo(number) {
  move(Math.max(0, Math.min(number, passes.length - 1)) * STEPS.length - moment);
}

function onKey(event) {
  if (event.altKey || event.ctrlKey || event.metaKey || event.target === byId("number")) return;
  const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  const isScrolling = event.target.matches?.(".tokens");
  if (direction) move(direction * (event.shiftKey ? STEPS.length : 1));
  else if (event.key === "Home" && !isScrolling) goTo(0);
  else if (event.key === "End" && !isScrolling) goTo(passes.length);
  else if (event.key.toLowerCase() === "g") byId("number").focus();
  else if (event.key === " " && event.target.tagName !== "BUTTON") play(!playing);
  else return;
  event.preventDefault();
}

function start() {
  for (const [i, name] of STEPS.entries()) {
    const button = element("button", "", `${i + 1} ${name}`);
    button.onclick = () => move(i - (moment % STEPS.length));
    byId("steps").append(button);
  }
  byId("previous").onclick = () => move(-1);
  byId("next").onclick = () => move(1);
  byId("previous-pass").onclick = () => move(-STEPS.length);
  byId("next-pass").onclick = () => move(STEPS.length);
  byId("play").onclick = () => play(!playing);
  addEventListener("hashchange", showAddress);
  addEventListener("keydown", onKey);
  const number = byId("number");
  byId("last").textContent = number.max = passes.length - 1;
  number.onfocus = () => number.select();
  number.onchange = () => goTo(parseInt(number.value) || 0);
  number.onkeydown = (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    byId("next").focus();
  };
  buildOverview((chosen) => {
    goTo(chosen);
    byId("keys").scrollIntoView({ block: "center" });
  });
  buildRace();
  showAddress();
}

function summary() {
  const who = `Model: ${trace.model}. Drafter: ${trace.drafter}.`;
  if (!passes.length) return `${who} This run was stopped before its first token, so there is no pass to show.`;
  const made = `${count(madeBy.length - 1, "token")} in ${count(passes.length - 1, "pass", "passes")}`;
  const guesses = trace.drafted
    ? `Of ${count(trace.drafted, "guess", "guesses")}, the model accepted ${trace.accepted.toLocaleString("en")}.`
    : "It made no guess, so this is plain decoding.";
  const stopped = trace.ending === "interrupted" ? " It was stopped before its end." : "";
  return `${who} After pass 0, which reads the prompt, this run made ${made}. ${guesses}${stopped} ${howPicked()}`;
}

byId("summary").textContent = summary();
if (passes.length) start();
else for (const node of document.querySelectorAll("nav, #keys, main")) node.remove();
