// The page's controls. Its whole state is in the address: #step=2&rank=5&dims=0,2&at=1:3

const all = selector => [...document.querySelectorAll(selector)];
const byId = id => document.getElementById(id);
const buttons = all("nav button");
const ndim = data.shape.length;
const MOST_LISTED = 64;
let state;

function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const numbers = text => (text?.match(/\d+/g) ?? []).map(Number);
  const [step = 1] = numbers(given.get("step") ?? location.hash.match(/^#\d+$/)?.[0]);
  const [rank = stages[0].ranks[0]] = numbers(given.get("rank"));
  const dims = [...new Set(numbers(given.get("dims")))].filter(dim => dim < ndim);
  const at = (given.get("at") ?? "").split(",").map(numbers).filter(([dim, index]) => index < data.shape[dim]);
  state = { step: step - 1, rank, dims: dims.length === Math.min(ndim, 2) ? dims : null, at: new Map(at) };
  show();
}

function change(changes) {
  Object.assign(state, changes);
  show();
  const parts = [`step=${state.step + 1}`, `rank=${state.rank}`];
  if (state.dims) parts.push(`dims=${state.dims}`);
  if (state.at.size) parts.push(`at=${[...state.at].map(pair => pair.join(":"))}`);
  history.replaceState(null, "", `#${parts.join("&")}`);
}

// As planner/units.py words it.
function bytesText(count) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
  const power = Math.min(Math.floor(Math.log2(count || 1) / 10), units.length - 1);
  const value = count / 1024 ** power;
  return `${value >= 100 ? Math.round(value) : +value.toPrecision(3)} ${units[power]}`;
}

// List each peer. Of very many, neighbours that trade the same bytes share a line.
function peerList(verb, direction, peers) {
  const lines = [];
  for (const [peer, bytes] of peers) {
    const last = lines.at(-1);
    if (peers.length > MOST_LISTED && last?.bytes === bytes && last.stop === peer - 1) last.stop = peer;
    else lines.push({ start: peer, stop: peer, bytes });
  }
  const total = bytesText(peers.reduce((sum, [, bytes]) => sum + bytes, 0));
  const who = `${peers.length} rank${peers.length === 1 ? "" : "s"}`;
  const heading = `In step ${state.step + 1} it ${verb} ${peers.length ? `${total} ${direction} ${who}` : "nothing"}`;
  const items = lines.map(({ start, stop, bytes }) =>
    element("li", {}, start === stop ? `rank ${start}: ${bytesText(bytes)}` : `ranks ${start}-${stop}: ${bytesText(bytes)} each`),
  );
  const list = element("ul", { class: "peers", "aria-label": heading, ...(items.length > 12 && { tabindex: 0 }) });
  for (const item of items) list.append(item);
  return element("div", { id: verb }, element("h3", {}, heading), list);
}

function holdingRow(stage, index) {
  const position = stage.position(state.rank);
  const shape = position < 0 ? null : stage.localShape(position);
  const ops = [...new Set(stage.partials.map(([, op]) => op))].join(", ");
  const addend = ops && shape && product(shape) ? `, as one addend of the ${ops}` : "";
  const region = !shape ? "not in this mesh" : product(shape) ? regionText(stage.region(position)) : "an empty shard";
  const runs = shape ? Math.max(...stage.region(position).map(dim => dim.length)) : 0;
  const rest = [];
  if (runs > FEW_RUNS && product(shape)) {
    const summary = runs > MOST_RUNS ? `the first ${MOST_RUNS} of ${runs} runs` : `all ${runs} runs`;
    rest.push(element("details", {}, element("summary", {}, summary), regionText(stage.region(position), MOST_RUNS + 1)));
  }
  return element(
    "tr",
    [state.step, state.step + 1].includes(index) ? { "aria-current": "step" } : {},
    element("td", {}, stageTitle(index)),
    element("td", { class: "long", "data-name": "region" }, region + addend, ...rest),
    element("td", { "data-name": "local shape" }, shape ? shape.join("x") || "scalar" : "-"),
  );
}

const stageTitle = index => (index ? `after step ${index}` : "source");

// Unless the reader fixes an index, a picture shows a slice in which the chosen rank has a part.
function indices(...candidates) {
  const regions = candidates.filter(stage => stage?.position(state.rank) >= 0).map(stage => stage.region(stage.position(state.rank)));
  const held = regions.find(region => region.every(runs => runs.length));
  return data.shape.map((_, dim) => (shownDims().includes(dim) ? null : state.at.get(dim)) ?? held?.[dim][0][0] ?? 0);
}

const shownDims = () => state.dims ?? (data.steps[state.step] ?? data).dims;

function show() {
  const step = (state.step = Math.max(0, Math.min(buttons.length - 1, state.step)));
  const { rank } = state;
  for (const part of all("[data-step]")) part.hidden = +part.dataset.step !== step;
  buttons.forEach((button, index) => button.setAttribute("aria-pressed", index === step));
  if (document.activeElement !== byId("rank")) byId("rank").value = rank;
  all("select").forEach((select, index) => (select.value = shownDims()[index]));
  for (const input of all("[data-dim]")) {
    input.parentElement.hidden = shownDims().includes(+input.dataset.dim);
    if (document.activeElement !== input) input.value = state.at.get(+input.dataset.dim) ?? "";
  }
  const pair = stages.slice(step, step + 2);
  const figures = pair.map((stage, at) => picture(stage, stageTitle(step + at), shownDims(), indices(stage, pair[1 - at]), rank));
  all("#pictures > figure").forEach(figure => figure.remove());
  byId("pictures").prepend(...figures);
  const takesPart = stages.some(stage => stage.position(rank) >= 0);
  byId("who").textContent = takesPart ? `What rank ${rank} does` : `Rank ${rank} takes no part in this plan`;
  byId("holdings").replaceChildren(...stages.map(holdingRow));
  if (data.steps.length) {
    const [sent, received] = peersOf(step, rank);
    byId("peers").replaceChildren(peerList("sends", "to", sent), peerList("receives", "from", received));
  }
}

buttons.forEach((button, step) => (button.onclick = () => change({ step })));

// A box never keeps a number that the page does not show, such as -1 or 1.5.
const isIndex = input => /^\d+$/.test(input.value) && input.validity.valid;
byId("rank").oninput = ({ target }) => {
  if (isIndex(target)) change({ rank: +target.value });
  else if (target.value) target.value = state.rank;
};
byId("rank").onblur = ({ target }) => (target.value = state.rank);
byId("pictures").onclick = ({ target }) => {
  const rank = target.closest("[data-rank]")?.dataset.rank;
  if (rank) change({ rank: +rank });
};
all("select").forEach((select, index) => {
  select.onchange = () => {
    const dims = [...shownDims()];
    if (dims[1 - index] === +select.value) dims.reverse();
    dims[index] = +select.value;
    change({ dims });
  };
});
for (const input of all("[data-dim]")) {
  const dim = +input.dataset.dim;
  input.oninput = () => {
    if (isIndex(input)) state.at.set(dim, +input.value);
    else if (input.value) input.value = state.at.get(dim) ?? "";
    else state.at.delete(dim);
    change({});
  };
  input.onblur = () => (input.value = state.at.get(dim) ?? "");
}

// Left and right change the step, also in a box, where up and down change its number.
onkeydown = event => {
  const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!move || event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  change({ step: state.step + move });
  if (!event.target.matches("input, select")) buttons[state.step]?.focus({ preventScroll: true });
};
onhashchange = readAddress;
readAddress();
