// Words figures, and puts them on the page. Text from tasks is set as textContent, never as HTML.
export const $ = (id) => document.getElementById(id);
const SVG = "http://www.w3.org/2000/svg";

export function setText(element, text) {
  if (element.textContent !== String(text)) element.textContent = text;
}

// Reuses the children, so that a quiet job costs the browser next to nothing.
export function fill(parent, tag, items, show = setText) {
  while (parent.children.length > items.length) parent.lastChild.remove();
  items.forEach((item, i) => show(parent.children[i] ?? parent.appendChild(document.createElement(tag)), item));
}

export function shape(parent, tag, attributes, text = "") {
  const element = parent.appendChild(document.createElementNS(SVG, tag));
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.textContent = text;
  return element;
}

export function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(count, 1)) / 10));
  return `${Number((count / 1024 ** power).toPrecision(3))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([s]) => seconds >= 2 * s) ?? [1, "s"];
  return `${Math.floor(seconds / size)} ${unit}`;
}

function scaled(number, base, units) {
  const rounded = Number(number.toPrecision(3));
  const power = Math.min(units.length - 1, Math.floor(Math.log10(Math.max(rounded / base, 1)) / 3));
  return `${Number((rounded / base / 1000 ** power).toPrecision(3))} ${units[power]}`;
}

export const rate = (bytesPerSecond) => scaled(8 * bytesPerSecond, 1e3, ["kbit/s", "Mbit/s", "Gbit/s"]);
export const latency = (seconds) => (seconds >= 120 ? duration(seconds) : scaled(seconds, 1e-6, ["µs", "ms", "s"]));
export const clock = (time) => new Date(time * 1000).toLocaleTimeString();
export const some = (names) => names.slice(0, 6).join(", ") + (names.length > 6 ? ` and ${names.length - 6} more` : "");
export const count = (number, noun) => `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;
