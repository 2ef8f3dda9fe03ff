// Polls the status and shows it.
import { $, bytes, clock, duration, fill, latency, rate, setText, some } from "./page.text.js";
import { showStack, showTraining } from "./page.training.js";
import { draw } from "./page.tree.js";

const MOST_ROWS = 1000, MOST_STACKS = 3;
const NO_GROUP = { version: "–", members: [], tasks: {}, operators: {}, regions: [], links: [], rounds: [], timeline: [] };
const ENDINGS = {
  finished: "The job has finished.",
  retired: "The job has stopped unfinished: its last tasks retired.",
  died: "The job has died: its last tasks were lost or failed.",
  unknown: "The job has ended at another driver.",
};
let latest = null, trouble = "", trend = [], shown = "", isPicked = false, wereLive = new Set();
let hasClosed = false; // the server has said that `latest` is its last status

function choose(select, names) {
  const chosen = select.value;
  fill(select, "option", names);
  if (names.includes(chosen)) select.value = chosen;
  return select.value;
}

const isRounds = (group) => Object.values(group.tasks).some((task) => task.role);
const state = (task) => (task.silent ? "silent" : task.spare ? "spare" : task.state);

function outcome(group) {
  const present = Object.values(group.tasks).filter((task) => task.connected);
  // A launcher's driver ends with its tasks, before it is sure that they will not reconnect.
  if (group.members.length) return hasClosed && !present.length ? "died" : "";
  const end = group.timeline.findLast((entry) => entry.event === "group ended");
  return present.length ? "" : group.outcome || (end ? end.outcome ?? (end.finished ? "finished" : "died") : "");
}

const isLive = (group) => !outcome(group) && Object.values(group.tasks).some((task) => task.connected || task.silent);

function mood(group, name) {
  const task = group.tasks[name];
  if (task.silent || task.spare) return state(task);
  return name === group.straggler ? "straggler" : task.waiting_in !== null ? "blocked" : task.state;
}

const taskNode = (group, task, label = task) => ({ label, task, mood: mood(group, task), children: [] });

function operatorTree(group, operator) {
  const nodes = new Map(Object.keys(operator.tasks).map((task) => [task, taskNode(group, task)]));
  const root = nodes.get(operator.root) ?? { label: `${operator.root} (absent)`, children: [] };
  for (const [task, node] of nodes) {
    node.children = operator.tasks[task].children.map((child) => nodes.get(child));
    if (node !== root && operator.tasks[task].parent === null) root.children.push(node);
  }
  return root;
}

function hostTrees(group, tasks, slow = []) {
  const hosts = Map.groupBy(tasks, (task) => group.tasks[task].hostname || group.tasks[task].host);
  const leaf = (task) => taskNode(group, task, slow.includes(task) ? `${task} (slow host)` : task);
  return [...hosts].map(([label, inside]) => ({ label, children: inside.map(leaf) }));
}

function membersTree(name, group) {
  const coordinator = group.members.find((task) => group.tasks[task].role === "coordinator");
  if (coordinator) {
    const sites = group.members.filter((task) => task !== coordinator);
    return { ...taskNode(group, coordinator), children: sites.map((task) => taskNode(group, task)) };
  }
  const regions = group.regions.map((region) => ({ label: region.name, children: hostTrees(group, region.tasks, region.slow) }));
  const children = regions.length ? regions : hostTrees(group, group.members);
  return children.length === 1 ? children[0] : { label: name, children };
}

function awaited({ at, count, tasks }) {
  const whom = tasks.length === count ? some(tasks) : `${count} more${tasks.length > count ? ` of ${some(tasks)}` : ""}`;
  return `The group waits at its ${at} for ${whom} to join.`;
}

function waits(group) {
  const waiters = new Map(), slow = group.slow_link, silent = group.members.filter((name) => group.tasks[name].silent);
  if (outcome(group)) return [ENDINGS[outcome(group)]];
  if (silent.length && silent.length === group.members.length) return ["All the tasks are silent: they are frozen, dead or out of the driver's reach."];
  for (const name of group.awaiting ? [] : group.members) {
    const task = group.tasks[name];
    if (task.waiting_in === null) continue;
    const what = `for ${some(task.waiting_for) || "data"} in ${task.waiting_in}`;
    waiters.set(what, [...(waiters.get(what) ?? []), name]);
  }
  const lines = [...waiters].map(([what, names]) => `${some(names)} ${names.length > 1 ? "wait" : "waits"} ${what}`);
  if (silent.length) lines.push(`${some(silent)} ${silent.length > 1 ? "are" : "is"} silent.`);
  if (group.awaits_coordinator) lines.push("The sites wait for a coordinator.");
  if (group.awaiting) lines.push(awaited(group.awaiting));
  if (group.straggler) lines.push(`${group.straggler} is the straggler: it is slower than the others.`);
  if (slow) lines.push(`The link between ${slow.tasks.join(" and ")} is slow: ${rate(slow.rate)}, where ${rate(slow.usual)} is usual.`);
  if (group.measuring) lines.push("The tasks are measuring their links.");
  if (group.no_majority) lines.push(`The group waits: ${group.no_majority}.`);
  else if (group.repairing) lines.push("The driver is repairing the group.");
  return lines.length ? lines : ["Nobody is held up."];
}

function happening(entry) {
  const changes = [entry.joined && `${entry.joined} joined`, entry.left && `${entry.left} left`].filter(Boolean);
  const text = entry.event === "new version" ? `version ${entry.version}: ${changes.join("; ")}`
    : entry.event === "group ended" && !entry.reason ? `the job ${entry.outcome ?? (entry.finished ? "finished" : "died")}`
    : entry.task ? `${entry.task} ${entry.event.replace("task ", "")}: ${entry.reason}`
    : [entry.event, entry.reason].filter(Boolean).join(": ");
  return `${clock(entry.time)} · ${text}`;
}

function showTasks(group) {
  const ranks = new Map(group.members.map((name, rank) => [name, rank]));
  const names = [...group.members, ...Object.keys(group.tasks).filter((name) => !ranks.has(name)).reverse()];
  fill($("tasks"), "tr", names.slice(0, MOST_ROWS), (row, name) => {
    const task = group.tasks[name], straggles = name === group.straggler;
    const way = task.connected ? task.relay && `reaches the driver through ${task.relay}` : "out of the driver's reach";
    const since = task.idle_since && !task.silent ? `idle since ${clock(task.idle_since)}` : "";
    const figures = [
      task.cpus, `${bytes(task.memory_used)} of ${bytes(task.memory)}`, bytes(task.disk), duration(task.uptime),
      task.calls.toLocaleString(), `${Math.round(100 * task.waiting_share)}%`, task.calls ? latency(task.call_latency) : "–",
    ];
    row.className = straggles && !task.silent ? "straggler" : state(task);
    fill(row, "td", [
      ranks.get(name) ?? "–", name, state(task),
      task.hostname || task.host, ...figures.map((figure) => (task.has_reported || task.cpus ? figure : "–")),
      task.reason || way || (straggles ? "straggler" : since),
    ], (cell, text) => fill(cell, "span", [text]));
  });
}

function showLinks(group) {
  const regions = new Map(group.regions.flatMap((region) => region.tasks.map((task) => [task, region.name])));
  $("network").hidden = !group.links.length;
  fill($("links"), "tr", group.links, (row, link) => {
    const within = [...new Set(link.tasks.map((task) => regions.get(task)))].filter(Boolean);
    const remarks = [link.slow && "slow", link.relay && `relayed by ${link.relay}`].filter(Boolean);
    row.className = link.slow ? "straggler" : "";
    fill(row, "td", [link.tasks.join(" – "), within.join(" – ") || "–", link.rate ? rate(link.rate) : "–", remarks.join(", ")]);
  });
}

function showRounds(group) {
  $("recent-rounds").hidden = !group.rounds.length;
  fill($("rounds"), "tr", group.rounds.toReversed(), (row, round) => {
    const times = Object.entries(round.times).sort((a, b) => b[1] - a[1]).map(([site, seconds]) => `${site} (${latency(seconds)})`);
    const missing = Object.entries(round.missing).map(([site, reason]) => `${site}: ${reason}`);
    row.className = round.outcome === "done" ? "" : "failed";
    fill(row, "td", [
      `${round.number} ${round.name}`, clock(round.time), latency(round.duration) + (round.outcome === "done" ? "" : `, ${round.outcome}`),
      times.length ? `${round.contributor_count}: ${times.join(", ")}` : "–", missing.join("; "),
    ]);
  });
}

function showStacks(group) {
  const awaited = new Set(group.members.flatMap((name) => group.tasks[name].waiting_for));
  const stuck = group.members.filter((name) => group.tasks[name].stack && (awaited.has(name) || !awaited.size));
  fill($("stacks"), "details", stuck.slice(0, MOST_STACKS), (details, name) => showStack(details, `Where ${name} is`, group.tasks[name].stack));
}

function showFigures(group) {
  const members = group.members.map((task) => group.tasks[task]), rounds = isRounds(group);
  const sent = members.reduce((sum, task) => sum + task.bytes_per_second, 0);
  const timed = rounds ? members.filter((task) => task.role === "coordinator") : members;
  const calls = Math.max(0, ...timed.map((task) => task.calls_per_second)), seconds = Math.max(0, ...timed.map((task) => task.call_latency));
  setText($("members"), outcome(group) ? 0 : members.length);
  setText($("version"), group.version);
  setText($("calls"), Number(calls.toPrecision(3)).toLocaleString());
  setText($("latency"), (rounds ? seconds : calls) ? latency(seconds) : "–");
  for (const noun of document.querySelectorAll(".noun")) setText(noun, rounds ? "round" : "call");
  setText($("bytes"), bytes(sent));
  setText($("straggler"), group.straggler ?? "none");
  $("straggler").className = group.straggler ? "straggler" : "";
  $("straggler").classList.toggle("long", group.straggler?.length > 12);
  const top = Math.max(1, ...trend);
  $("trend").setAttribute("points", trend.map((value, i) => `${60 - trend.length + i},${20 - (20 * value) / top}`).join(" "));
}

// Leaves a group that has ended for one that runs, unless the user has picked it since that began.
function chooseGroup(groups) {
  const live = Object.keys(groups).filter((name) => isLive(groups[name]));
  const newer = live.find((name) => !isPicked || !wereLive.has(name));
  choose($("group"), Object.keys(groups));
  if (newer && !live.includes($("group").value)) $("group").value = newer;
  wereLive = new Set(live);
  if ($("group").value !== shown) trend = [];
  return (shown = $("group").value);
}

function linkTo({ driver, page }) {
  if (!/^http:\/\//.test(page) || !URL.canParse(page)) return "";
  const url = new URL(page), listed = driver.replace(/^\w+:/, "http:");
  if (["0.0.0.0", "[::]"].includes(url.hostname) && URL.canParse(listed)) url.hostname = new URL(listed).hostname;
  return url.origin;
}

function notify(text, mood = "failed", leader = null) {
  const link = leader && linkTo(leader);
  setText($("notice").firstChild, text + (leader && !link ? leader.driver : ""));
  setText($("leader"), link ? leader.driver : "");
  if (link) $("leader").href = link;
  else $("leader").removeAttribute("href");
  $("notice").className = mood;
}

function showNotice(group) {
  const [leader] = Object.values(latest.served_by), ending = outcome(group);
  if (trouble) notify(`${trouble}; this is as of ${clock(latest.time)}`);
  else if (leader && !isLive(group)) notify(`this driver stands by, and the job is served by ${leader.driver ? "" : "another"}`, "blocked", leader);
  else if (hasClosed) notify(`the driver stopped at ${clock(latest.time)}${ending ? ", after the job had ended" : ""}`, ending ? "idle" : "failed");
  else notify(group === NO_GROUP ? "this driver has no groups yet" : "", "idle");
}

function show() {
  const groups = Object.fromEntries(Object.entries(latest.groups).filter(([name]) => !latest.standing_by.includes(name)));
  const name = chooseGroup(groups), group = groups[name] ?? NO_GROUP, ending = outcome(group);
  document.body.classList.toggle("training", Boolean(group.training));
  document.body.classList.toggle("standby", group === NO_GROUP && latest.standing_by.length > 0);
  Object.assign($("outcome"), { hidden: !ending, className: { finished: "running", died: "failed" }[ending] ?? "retiring" });
  setText($("outcome"), ENDINGS[ending] ?? "");
  $("group").parentElement.hidden = group === NO_GROUP;
  showNotice(group);
  showTraining(group.training, !ending && !hasClosed);
  showFigures(group);
  const operator = choose($("operator"), [...Object.keys(group.operators), "all members"]);
  draw($("tree"), operator === "all members" ? membersTree(name || "no group", group) : operatorTree(group, group.operators[operator]));
  fill($("waits"), "li", waits(group));
  fill($("timeline"), "li", group.timeline.toReversed().map(happening));
  showStacks(group);
  showTasks(group);
  showRounds(group);
  showLinks(group);
}

async function get(path, seconds) {
  // A URL with a password in it cannot be fetched, so take only its path.
  const url = new URL(path, location.origin + location.pathname);
  const answer = await fetch(url, { signal: AbortSignal.timeout(1000 * seconds), headers: { "X-Requested-With": "page" } }).catch(() => null);
  return { isRefused: answer?.status === 401, status: answer?.ok ? await answer.json().catch(() => null) : null };
}

async function refresh() {
  if (!document.hidden || !latest) {
    const { isRefused, status } = await get("status.json", 5);
    if (status && !(hasClosed && status.time < latest.time + 1)) {
      [latest, hasClosed, trouble] = [status, false, ""];
      const group = latest.groups[shown] ?? NO_GROUP;
      trend = [...trend.slice(-59), group.members.reduce((sum, task) => sum + group.tasks[task].bytes_per_second, 0)];
      show();
    } else if (isRefused || !hasClosed) {
      trouble = isRefused ? "the driver refuses the password: reload the page" : "the driver does not answer";
      latest ? show() : notify(trouble);
    }
  }
  setTimeout(refresh, 1000);
}

// The server answers this with its last status as it closes, even to a page that is not polling.
async function awaitEnd() {
  const began = Date.now(), { status } = await get("end", 60);
  if (status) {
    [latest, hasClosed, trouble] = [status, true, ""];
    show();
  }
  setTimeout(awaitEnd, began + 1000 - Date.now());
}

$("group").onchange = () => ((isPicked = true), show());
$("operator").onchange = show;
addEventListener("resize", () => latest && show());
refresh();
awaitEnd();
