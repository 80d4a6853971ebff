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
  byId("where").textContent = `Pass ${number} of ${passes.length - 1}`;
  for (const [i, button] of [...byId("steps").children].entries()) {
    if (i === step) button.setAttribute("aria-current", "step");
    else button.removeAttribute("aria-current");
  }
  byId("previous").disabled = byId("previous-pass").disabled = moment === 0;
  byId("next").disabled = byId("next-pass").disabled = moment === LAST;
  showText(pass, step);
  showTree(pass, step);
  showStep(pass, step);
  markInOverview(pass);
  history.replaceState(null, "", `#pass=${number}&step=${STEPS[step]}`);
}

function showAddress() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const number = parseInt(fields.get("pass"));
  const firstDraft = Math.max(
    passes.findIndex((pass) => copyOf(pass)),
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
  addEventListener("keydown", (event) => {
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (direction) move(direction * (event.shiftKey ? STEPS.length : 1));
    else if (event.key === " " && event.target.tagName !== "BUTTON") play(!playing);
    else return;
    event.preventDefault();
  });
  buildOverview((number) => {
    move(number * STEPS.length - moment);
    document.querySelector("header").scrollIntoView();
  });
  buildRace();
  showAddress();
}

const wasStopped = trace.finish_reason === "interrupted" ? " It was stopped before its end." : "";
byId("about").textContent = `Model: ${trace.model}. Drafter: ${trace.drafter}.`;
if (passes.length) {
  const made = `${count(madeBy.length - 1, "token")} in ${count(passes.length - 1, "pass", "passes")}`;
  byId("summary").textContent =
    `After the prompt's pass, this run made ${made}.${wasStopped} Step with the arrow keys.`;
  start();
} else {
  byId("summary").textContent =
    "This run was stopped before its first token, so there is no pass to show.";
  for (const node of document.querySelectorAll("nav, main")) node.remove();
}
