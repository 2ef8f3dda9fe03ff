// Draws a tree from left to right, with a row for each leaf. It is never scaled, so its labels
// keep their size and cannot overlap; a large one scrolls.
const SVG = "http://www.w3.org/2000/svg";
const ROW = 24, DOT = 7, INDENT = 13, EDGE = 34, MARGIN = 12;
const ruler = new OffscreenCanvas(1, 1).getContext("2d");
let drawn = "";

function shape(parent, tag, attributes, text = "") {
  const element = parent.appendChild(document.createElementNS(SVG, tag));
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.textContent = text;
  return element;
}

function place(root) {
  const nodes = [], widths = [], stack = [Object.assign(root, { depth: 0 })];
  let leaves = 0;
  while (stack.length) {
    const node = stack.pop();
    nodes.push(node);
    node.width = ruler.measureText(node.label).width;
    widths[node.depth] = Math.max(widths[node.depth] ?? 0, node.width);
    // A parent shares its first leaf's row, so the root is in sight however long the tree is.
    node.y = MARGIN + ROW * leaves;
    if (!node.children.length) leaves++;
    for (const child of node.children.toReversed()) stack.push(Object.assign(child, { depth: node.depth + 1 }));
  }
  const lefts = [MARGIN];
  for (const width of widths) lefts.push(lefts.at(-1) + INDENT + width + EDGE);
  for (const node of nodes) node.x = lefts[node.depth];
  return { nodes, width: Math.ceil(lefts.at(-1) - EDGE + MARGIN), height: 2 * MARGIN + ROW * (leaves - 1) };
}

// A node has a `label` and `children`; a task's node also has `task` and `mood`.
export function draw(tree, root) {
  const style = getComputedStyle(tree);
  ruler.font = `${style.fontSize} ${style.fontFamily}`;
  const { nodes, width, height } = place(root);
  const picture = JSON.stringify(nodes.map((node) => [node.label, node.x, node.y, node.mood]));
  if (picture === drawn) return;
  drawn = picture;
  tree.replaceChildren();
  tree.setAttribute("width", width);
  tree.setAttribute("height", height);
  const [edges, dots, labels] = [0, 1, 2].map(() => shape(tree, "g", {}));
  for (const node of nodes) {
    for (const child of node.children) {
      shape(edges, "path", { d: `M${node.x + INDENT + node.width + 5} ${node.y}H${child.x - 18}V${child.y}H${child.x}` });
    }
    const dot = shape(dots, "circle", { cx: node.x, cy: node.y, r: DOT, class: node.mood ?? "" });
    if (node.task) dot.dataset.task = node.task;
    shape(labels, "text", { x: node.x + INDENT, y: node.y }, node.label);
  }
}
