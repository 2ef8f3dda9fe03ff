// Shows a training run: how far it is, its two curves, and what each incident has cost.
import { $, clock, count, duration, fill, latency, setText, shape, some } from "./page.text.js";

const HEIGHT = 150, LEFT = 62, RIGHT = 8, TOP = 10, BOTTOM = 20;
const WIDE_RANGE = 20; // beyond which the lower values would all lie on the axis
const KINDS = {
  "death": "died", "hang": "hung", "error": "left with an error", "eviction": "was evicted", "bad batch": "met a bad batch",
  "replica": "had another state", "audit": "failed an audit", "turned away": "was turned away", "repeat": "had to repeat a step",
  "arrival": "joined", "retirement": "retired",
};

const number = (value) => (value && !(Math.abs(value) >= 1e-3 && Math.abs(value) < 1e6) ? value.toExponential(2) : String(Number(value.toPrecision(4))));
const cost = (seconds, steps) => `${seconds ? latency(seconds) : "0 s"} and ${count(steps, "step")}`;
const headline = (incident) => `${some(incident.tasks) || "the run"} ${KINDS[incident.kind] ?? incident.kind}`;

function plot(svg, points, faults, word) {
  const width = svg.parentElement.clientWidth, picture = JSON.stringify([width, points, faults.map((each) => each.step)]);
  if (picture === svg.picture) return;
  svg.picture = picture;
  svg.replaceChildren();
  svg.setAttribute("width", width);
  svg.setAttribute("height", HEIGHT);
  if (!points.length) return;
  const values = points.map(([, value]) => value), low = Math.min(...values), high = Math.max(...values);
  const isLogarithmic = low > 0 && high > WIDE_RANGE * low, scale = isLogarithmic ? Math.log : Number;
  const steps = [points[0][0], points.at(-1)[0], ...faults.map((each) => each.step + 1)];
  const first = Math.min(...steps), last = Math.max(...steps);
  const x = (step) => LEFT + (width - LEFT - RIGHT) * ((step - first) / (last - first) || 0);
  const y = (value) => HEIGHT - BOTTOM - (HEIGHT - TOP - BOTTOM) * ((scale(value) - scale(low)) / (scale(high) - scale(low)) || 0);
  for (const value of new Set([low, isLogarithmic ? Math.sqrt(low * high) : (low + high) / 2, high])) {
    shape(svg, "line", { class: "grid", x1: LEFT, x2: width - RIGHT, y1: y(value), y2: y(value) });
    shape(svg, "text", { x: LEFT - 6, y: y(value), "text-anchor": "end" }, word(value));
  }
  shape(svg, "text", { x: LEFT, y: HEIGHT - 7 }, `step ${first.toLocaleString()}`);
  shape(svg, "text", { x: width - RIGHT, y: HEIGHT - 7, "text-anchor": "end" }, last.toLocaleString());
  for (const fault of faults) {
    const at = x(fault.step + 1), mark = shape(svg, "line", { class: "fault failed", x1: at, x2: at, y1: TOP - 6, y2: HEIGHT - BOTTOM });
    shape(mark, "title", {}, `step ${fault.step.toLocaleString()}: ${headline(fault)}`);
  }
  // The repeated point gives a curve of one step a dot.
  shape(svg, "polyline", { points: [points[0], ...points].map(([step, value]) => `${x(step).toFixed(1)},${y(value).toFixed(1)}`).join(" ") });
}

export function showStack(details, title, stack) {
  if (!details.children.length) details.append(document.createElement("summary"), document.createElement("pre"));
  details.hidden = !stack;
  setText(details.firstChild, title);
  setText(details.lastChild, stack ?? "");
}

function showIncident(item, incident, isLive) {
  if (!item.children.length) item.append(...["time", "b", "span", "em", "details"].map((tag) => document.createElement(tag)));
  const [when, who, why, price, stack] = item.children;
  item.className = incident.is_fault ? "failed" : "idle";
  setText(when, `${clock(incident.time)} · step ${incident.step.toLocaleString()} · `);
  setText(who, headline(incident));
  setText(why, `: ${incident.reason}. `);
  setText(price, `It cost ${cost(incident.seconds, incident.steps)}${incident.is_open && isLive ? " so far" : ""}.`);
  showStack(stack, "Where it hung", incident.stack);
}

function showMark(id, mark, isLive) {
  setText($(id), !mark ? "none" : isLive ? `${duration(mark.age)} ago` : clock(mark.time));
  setText($(`${id}-step`), mark ? `, at step ${mark.step.toLocaleString()}` : "");
}

export function showTraining(run, isLive) {
  $("training").hidden = !run;
  if (!run) return;
  const isDone = run.step >= (run.steps ?? Infinity), isStalled = isLive && !isDone && run.step_age > Math.max(5, 3 * run.step_seconds);
  setText($("step"), `Step ${run.step.toLocaleString()}${run.steps ? ` of ${run.steps.toLocaleString()}` : ""}`);
  setText($("stall"), isStalled ? `no step for ${duration(run.step_age)}` : "");
  Object.assign($("progress"), { hidden: !run.steps, max: run.steps ?? 1, value: run.step });
  setText($("left"), !isLive || run.seconds_left === null ? "–" : duration(Math.ceil(run.seconds_left)));
  setText($("loss"), !run.is_loss_finite ? "not finite" : run.loss === null ? "–" : number(run.loss));
  setText($("step-time"), run.step_seconds ? latency(run.step_seconds) : "–");
  setText($("useful"), `${Math.floor(1000 * run.useful_share) / 10}%`);
  showMark("checkpoint", run.checkpoint, isLive);
  showMark("snapshot", run.snapshot, isLive);
  $("snapshot").parentElement.hidden = !run.snapshot;
  const faults = run.incidents.filter((each) => each.is_fault);
  const column = (place) => run.curve.filter((point) => point[place] !== null).map((point) => [point[0], point[place]]);
  plot($("loss-curve"), column(1), faults, (value) => number(Number(value.toPrecision(3))));
  plot($("time-curve"), column(2), faults, latency);
  setText($("cost"), run.incidents.length ? `${count(run.faults, "fault")}, ${cost(run.lost_seconds, run.lost_steps)} lost` : isLive ? "none so far" : "none reported");
  fill($("incidents"), "li", run.incidents.toReversed(), (item, incident) => showIncident(item, incident, isLive));
}
