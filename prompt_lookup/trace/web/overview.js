// The whole reply at a glance, and a replay of it beside plain decoding.

const REPLAY_SECONDS = 8; // plain decoding is replayed in this time, unless it really took less
const replyText = trace.text.slice(trace.prompt_length);

function buildOverview(goTo) {
  const tallest = passes.reduce((most, pass) => Math.max(most, pass.fed.length), 1);
  for (const [number, pass] of passes.entries()) {
    const made = element("div");
    const fed = element("div", "", made);
    fed.style.height = `${(100 * pass.fed.length) / tallest}%`;
    made.style.height = `${(100 * pass.tokens.length) / pass.fed.length}%`;
    pass.bar = element("div", "bar", fed);
    pass.bar.title = `Pass ${number}: ${count(pass.tokens.length, "token")} from ${count(pass.fed.length, "row")}`;
    pass.spans = pass.tokens.map((_, i) =>
      element("span", classesOfText(pass.start + i), trace.text[pass.start + i]),
    );
    for (const node of [pass.bar, ...pass.spans]) node.onclick = () => goTo(number);
    byId("bars").append(pass.bar);
    byId("reply").append(...pass.spans);
  }
}

function markInOverview(pass) {
  for (const node of document.querySelectorAll(".current")) node.classList.remove("current");
  for (const node of [pass.bar, ...pass.spans]) node.classList.add("current");
  byId("bars").scrollLeft = pass.bar.offsetLeft - byId("bars").clientWidth / 2;
}

// When each token arrives, from the first on: in seconds if plain decoding was timed, else in passes.
function buildRace() {
  if (!trace.drafted) return byId("race").remove();
  const isTimed = Boolean(trace.plain_seconds);
  let clock = 0;
  const ours = passes.flatMap((pass, number) => {
    if (number) clock += isTimed ? pass.seconds : 1;
    return pass.tokens.map(() => clock);
  });
  const plain = replyText.map((_, i) => i * (trace.plain_seconds || 1));
  const total = Math.max(ours.at(-1), plain.at(-1));

  function showAt(now) {
    for (const [id, name, times] of [
      ["race-ours", "With guesses", ours],
      ["race-plain", "Plain decoding", plain],
    ]) {
      const n = times.filter((time) => time <= now).length;
      const spent = Math.min(now, times.at(-1));
      byId(`${id}-title`).textContent =
        `${name}: ${isTimed ? spent.toFixed(2) + " s" : count(Math.floor(spent), "pass", "passes")}`;
      byId(`${id}-bar`).value = n / times.length;
      byId(id).textContent = replyText.slice(0, n).join("");
      byId(id).scrollTop = byId(id).scrollHeight;
    }
  }

  let frame;
  byId("replay").onclick = () => {
    const began = performance.now();
    const duration = 1000 * Math.min(isTimed ? total : total / 15, REPLAY_SECONDS);
    const tick = () => {
      const share = duration ? (performance.now() - began) / duration : 1;
      showAt(Math.min(share, 1) * total);
      if (share < 1) frame = requestAnimationFrame(tick);
    };
    cancelAnimationFrame(frame);
    tick();
  };
  byId("race-note").textContent = isTimed
    ? "These are the times that --compare measured, after the first token."
    : "This counts passes, and not time: a pass with guesses takes longer than a plain one. Add --compare to measure both.";
  showAt(total);
}
