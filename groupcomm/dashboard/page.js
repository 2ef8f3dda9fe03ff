// Polls the status and shows it. Text from tasks is set as textContent, never as HTML.
import { draw } from "./page.tree.js";

const MOST_ROWS = 1000;
const $ = (id) => document.getElementById(id);
const NO_GROUP = { version: "–", members: [], tasks: {}, operators: {}, regions: [], links: [], rounds: [], timeline: [] };
let latest = null, trend = [];

function setText(element, text) {
  if (element.textContent !== String(text)) element.textContent = text;
}

// Reuses the children, so that a quiet job costs the browser next to nothing.
function fill(parent, tag, items, show = setText) {
  while (parent.children.length > items.length) parent.lastChild.remove();
  items.forEach((item, i) => show(parent.children[i] ?? parent.appendChild(document.createElement(tag)), item));
}

function choose(select, names) {
  const chosen = select.value;
  fill(select, "option", names);
  if (names.includes(chosen)) select.value = chosen;
  return select.value;
}

function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(count, 1)) / 10));
  return `${Number((count / 1024 ** power).toPrecision(3))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function duration(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([s]) => seconds >= 2 * s) ?? [1, "s"];
  return `${Math.floor(seconds / size)} ${unit}`;
}

function scaled(number, base, units) {
  const rounded = Number(number.toPrecision(3));
  const power = Math.min(units.length - 1, Math.floor(Math.log10(Math.max(rounded / base, 1)) / 3));
  return `${Number((rounded / base / 1000 ** power).toPrecision(3))} ${units[power]}`;
}

const rate = (bytesPerSecond) => scaled(8 * bytesPerSecond, 1e3, ["kbit/s", "Mbit/s", "Gbit/s"]);
const latency = (seconds) => scaled(seconds, 1e-6, ["µs", "ms", "s"]);
const clock = (time) => new Date(time * 1000).toLocaleTimeString();
const some = (names) => names.slice(0, 6).join(", ") + (names.length > 6 ? ` and ${names.length - 6} more` : "");

function mood(group, name) {
  const task = group.tasks[name];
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
  const waiters = new Map(), slow = group.slow_link;
  for (const name of group.awaiting ? [] : group.members) {
    const task = group.tasks[name];
    if (task.waiting_in === null) continue;
    const what = `for ${some(task.waiting_for) || "data"} in ${task.waiting_in}`;
    waiters.set(what, [...(waiters.get(what) ?? []), name]);
  }
  const lines = [...waiters].map(([what, names]) => `${some(names)} ${names.length > 1 ? "wait" : "waits"} ${what}`);
  if (group.awaiting) lines.push(awaited(group.awaiting));
  if (group.straggler) lines.push(`${group.straggler} is the straggler: the others spend their time waiting for it.`);
  if (slow) lines.push(`The link between ${slow.tasks.join(" and ")} is slow: ${rate(slow.rate)}, where ${rate(slow.usual)} is usual.`);
  if (group.measuring) lines.push("The tasks are measuring their links.");
  if (group.no_majority) lines.push(`The group waits: ${group.no_majority}.`);
  else if (group.repairing) lines.push("The driver is repairing the group.");
  return lines.length ? lines : ["Nobody is held up."];
}

function happening(entry) {
  const changes = [entry.joined && `${entry.joined} joined`, entry.left && `${entry.left} left`].filter(Boolean);
  const text = entry.event === "new version" ? `version ${entry.version}: ${changes.join("; ")}`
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
    const figures = [
      task.cpus, `${bytes(task.memory_used)} of ${bytes(task.memory)}`, bytes(task.disk), duration(task.uptime),
      task.calls.toLocaleString(), `${Math.round(100 * task.waiting_share)}%`, task.calls ? latency(task.call_latency) : "–",
    ];
    row.className = straggles ? "straggler" : task.state;
    fill(row, "td", [
      ranks.get(name) ?? "–", name, task.idle_since ? `idle since ${clock(task.idle_since)}` : task.state,
      task.hostname || task.host, ...figures.map((figure) => (task.has_reported || task.cpus ? figure : "–")),
      task.reason || way || (straggles ? "straggler" : ""),
    ]);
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

function show() {
  const size = (name) => latest.groups[name].members.length;
  const names = Object.keys(latest.groups).sort((a, b) => Math.sign(size(b)) - Math.sign(size(a)));
  const name = choose($("group"), names), group = latest.groups[name] ?? NO_GROUP;
  const members = group.members.map((task) => group.tasks[task]);
  const sent = members.reduce((sum, task) => sum + task.bytes_per_second, 0);
  const calls = Math.max(0, ...members.map((task) => task.calls_per_second));
  setText($("members"), members.length);
  setText($("version"), group.version);
  setText($("calls"), Number(calls.toPrecision(3)).toLocaleString());
  setText($("latency"), calls ? latency(Math.max(...members.map((task) => task.call_latency))) : "–");
  setText($("bytes"), bytes(sent));
  setText($("straggler"), group.straggler ?? "none");
  $("straggler").className = group.straggler ? "straggler" : "";
  trend = [...trend.slice(-59), sent];
  const top = Math.max(1, ...trend);
  $("trend").setAttribute("points", trend.map((value, i) => `${60 - trend.length + i},${20 - (20 * value) / top}`).join(" "));
  const operator = choose($("operator"), [...Object.keys(group.operators), "all members"]);
  draw($("tree"), operator === "all members" ? membersTree(name || "no group", group) : operatorTree(group, group.operators[operator]));
  fill($("waits"), "li", waits(group));
  fill($("timeline"), "li", group.timeline.toReversed().map(happening));
  showTasks(group);
  showRounds(group);
  showLinks(group);
}

async function refresh() {
  if (!document.hidden || !latest) {
    // A URL with a password in it cannot be fetched, so take only its path.
    const url = new URL("status.json", location.origin + location.pathname);
    const answer = await fetch(url, { signal: AbortSignal.timeout(5000), headers: { "X-Requested-With": "page" } }).catch(() => null);
    const status = answer?.ok && (await answer.json().catch(() => null));
    if (status) {
      latest = status;
      show();
      const idle = status.standing_by.length ? "this driver stands by, and another serves the job" : "this driver has no groups yet";
      setText($("notice"), Object.keys(status.groups).length ? "" : idle);
    } else {
      const trouble = answer?.status === 401 ? "the driver refuses the password: reload the page" : "the driver does not answer";
      setText($("notice"), trouble + (latest ? `; this is as of ${clock(latest.time)}` : ""));
    }
  }
  setTimeout(refresh, 1000);
}

$("group").onchange = () => ((trend = []), show());
$("operator").onchange = show;
refresh();
