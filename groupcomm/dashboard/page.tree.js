// Draws a tree from left to right, with a row for each leaf. If that is too wide, each node gets a
// row of its own. It is never scaled, so its labels keep their size and cannot overlap.
import { shape } from "./page.text.js";

const ROW = 24, DOT = 7, INDENT = 13, EDGE = 34, MARGIN = 12, NARROW_STEP = 18;
const ruler = new OffscreenCanvas(1, 1).getContext("2d");
const measure = (text) => ruler.measureText(text).width;
let drawn = "";

function list(root) {
  const nodes = [], stack = [Object.assign(root, { depth: 0 })];
  while (stack.length) {
    const node = stack.pop();
    nodes.push(Object.assign(node, { text: node.label, width: measure(node.label) }));
    for (const child of node.children.toReversed()) stack.push(Object.assign(child, { depth: node.depth + 1 }));
  }
  return nodes;
}

function placeInColumns(nodes) {
  const widths = [], lefts = [MARGIN];
  let leaves = 0;
  for (const node of nodes) {
    widths[node.depth] = Math.max(widths[node.depth] ?? 0, node.width);
    // A parent shares its first leaf's row, so the root is in sight however long the tree is.
    node.y = MARGIN + ROW * leaves;
    if (!node.children.length) leaves++;
  }
  for (const width of widths) lefts.push(lefts.at(-1) + INDENT + width + EDGE);
  for (const node of nodes) node.x = lefts[node.depth];
}

// Names tend to differ at their ends, so a long one loses its middle, unless two would then be alike.
function placeInRows(nodes, room) {
  nodes.forEach((node, row) => {
    Object.assign(node, { x: MARGIN + NARROW_STEP * node.depth, y: MARGIN + ROW * row });
    const free = room - node.x - INDENT - MARGIN, letters = [...node.label];
    for (let kept = Math.ceil((letters.length * free) / node.width); kept >= 12 && measure(node.text) > free; kept--) {
      node.text = `${letters.slice(0, kept >> 2).join("")}…${letters.slice((kept >> 2) - kept).join("")}`;
    }
  });
  for (const alike of Map.groupBy(nodes, (node) => node.text).values()) {
    if (alike.some((node) => node.label !== alike[0].label)) for (const node of alike) node.text = node.label;
  }
  for (const node of nodes) node.width = measure(node.text);
}

const widthOf = (nodes) => Math.ceil(nodes.reduce((most, node) => Math.max(most, node.x + INDENT + node.width), 0) + MARGIN);

// A node has a `label` and `children`; a task's node also has `task` and `mood`.
export function draw(tree, root) {
  const style = getComputedStyle(tree), room = tree.parentElement.clientWidth;
  ruler.font = `${style.fontSize} ${style.fontFamily}`;
  const nodes = list(root);
  placeInColumns(nodes);
  const isNarrow = widthOf(nodes) > room;
  if (isNarrow) placeInRows(nodes, room);
  const picture = JSON.stringify(nodes.map((node) => [node.text, node.x, node.y, node.mood]));
  if (picture === drawn) return;
  drawn = picture;
  tree.replaceChildren();
  tree.setAttribute("width", widthOf(nodes));
  tree.setAttribute("height", nodes.at(-1).y + MARGIN);
  const [edges, dots, labels] = [0, 1, 2].map(() => shape(tree, "g", {}));
  for (const node of nodes) {
    for (const child of node.children) {
      const start = isNarrow ? `M${node.x} ${node.y}` : `M${node.x + INDENT + node.width + 5} ${node.y}H${child.x - 18}`;
      shape(edges, "path", { d: `${start}V${child.y}H${child.x}` });
    }
    const dot = shape(dots, "circle", { cx: node.x, cy: node.y, r: DOT, class: node.mood ?? "" });
    if (node.task) dot.dataset.task = node.task;
    shape(dot, "title", {}, node.label);
    shape(labels, "text", { x: node.x + INDENT, y: node.y }, node.text);
  }
}
