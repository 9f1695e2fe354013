"use strict";
// Text from the model reaches the page only as text nodes, never as markup.

const WIDTH = 200, HEIGHT = 38, ACROSS = 216, DOWN = 56, LANE = 18, GUTTER = 56;
const LETTERS = 30, WIDEST = 10, ASPECT = 1.3;
const DEVICE_COLOURS = ["#bfdbfe", "#fde68a", "#bbf7d0", "#fbcfe8", "#ddd6fe", "#fed7aa"];

const byId = (id) => document.getElementById(id);
const { model, summary, timed, boxes } = JSON.parse(byId("data").textContent);
const byKey = new Map(boxes.map((box) => [box.key, box]));
const devices = [...new Set(boxes.map((box) => box.device).filter(Boolean))];
const largestShare = boxes.reduce((most, box) => Math.max(most, box.share), 0);
const listed = timed ? [...boxes].sort((a, b) => b.share - a.share) : boxes;
const graph = byId("graph");
const camera = { x: 0, y: 0, scale: 1 };
let selected = null;

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes, ...children) => build(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  build(document.createElementNS(graph.namespaceURI, tag), attributes, children);
const swatch = (colour) => html("i", { class: "swatch", style: `background: ${colour}` });
const clipped = (text) => (text.length > LETTERS ? `${text.slice(0, LETTERS - 1)}…` : text);

// Layout. Each box goes one layer below its deepest source, as near as it can to under its sources.

function assignLayers() {
  for (const box of boxes) Object.assign(box, { layer: 0, users: [], edges: [] });
  for (const box of boxes) {
    box.sources = box.after.map((key) => byKey.get(key)).filter(Boolean);
    box.waiting = box.sources.length;
    for (const source of box.sources) source.users.push(box);
  }
  // A file may list an operator before its sources. This list grows as it is read.
  const ordered = boxes.filter((box) => !box.waiting);
  for (const box of ordered) {
    for (const user of box.users) {
      user.layer = Math.max(user.layer, box.layer + 1);
      if (!--user.waiting) ordered.push(user);
    }
  }
  // A box that feeds as many as it reads moves down to its users, so that side chains sit
  // where they are needed.
  for (const box of ordered.reverse()) {
    if (box.users.length && box.users.length >= box.sources.length) {
      box.layer = box.users.reduce((least, user) => Math.min(least, user.layer), Infinity) - 1;
    }
  }
  const layers = [];
  for (const box of boxes) (layers[box.layer] ??= []).push(box);
  // One very wide layer would shrink all the rest, so it takes several rows.
  return layers.flatMap((layer) => Array.from(
    { length: Math.ceil(layer.length / WIDEST) },
    (_, row) => layer.slice(row * WIDEST, (row + 1) * WIDEST),
  ));
}

function placeAcross(layer) {
  for (const box of layer) {
    const near = box.sources.filter((source) => source.layer === box.layer - 1);
    const guides = near.length ? near : box.sources;
    const under = guides.reduce((sum, source) => sum + source.x, 0) / (guides.length || 1);
    // A little pull to the middle keeps a long, lopsided graph from wandering off.
    box.x = near.length === 1 && layer.length === 1 ? under : 0.8 * under;
  }
  layer.sort((a, b) => a.x - b.x);
  let drift = 0, least = -Infinity;
  for (const box of layer) {
    drift += Math.max(least - box.x, 0);
    box.x = Math.max(box.x, least);
    least = box.x + ACROSS;
  }
  for (const box of layer) box.x -= drift / layer.length;
}

// Networks are long and thin, so the layers wrap into columns, as lines of text do. A column ends
// at the layer, among those near its foot, that the fewest edges cross.
function columnsOf(layers, rows) {
  const crossing = [], columns = [];
  for (const layer of layers) {
    const change = layer.reduce((sum, box) => sum + box.users.length - box.sources.length, 0);
    crossing.push((crossing.at(-1) ?? 0) + change);
  }
  for (let start = 0, end; start < layers.length; start = end) {
    end = start + rows * 1.15 < layers.length ? start + rows : layers.length;
    for (let cut = end - 1; end < layers.length && cut > start + rows * 0.7; cut--) {
      if (crossing[cut - 1] < crossing[end - 1]) end = cut;
    }
    const own = layers.slice(start, end);
    const least = own.reduce((x, layer) => Math.min(x, layer[0].x), Infinity);
    const most = own.reduce((x, layer) => Math.max(x, layer.at(-1).x), -Infinity);
    columns.push({ layers: own, least, width: most - least + WIDTH + GUTTER });
  }
  return columns;
}

// Columns grow until the drawing has the shape of the window.
function wrapColumns(layers) {
  const widthOf = (columns) => columns.reduce((sum, column) => sum + column.width, 0);
  let rows = 12, left = 0;
  while (rows < layers.length && widthOf(columnsOf(layers, rows)) > ASPECT * rows * DOWN) {
    rows = Math.ceil(rows * 1.05);
  }
  for (const column of columnsOf(layers, rows)) {
    const gutter = left - GUTTER / 2;
    column.layers.forEach((layer, row) => {
      for (const box of layer) Object.assign(box, { x: box.x - column.least + left, y: row * DOWN, gutter });
    });
    left += column.width;
  }
}

function route(from, to) {
  const [x0, y0, x1, y1] = [from.x + WIDTH / 2, from.y + HEIGHT, to.x + WIDTH / 2, to.y];
  const turn = (DOWN - HEIGHT) / 2;
  if (from.gutter !== to.gutter) return `M${x0} ${y0}v${turn}H${to.gutter}V${y1 - turn}H${x1}V${y1}`;
  if (y1 - y0 < DOWN) return `M${x0} ${y0}C${x0} ${y1} ${x1} ${y0} ${x1} ${y1}`;
  // An edge that skips layers goes round the boxes between, by the side that it is nearer to.
  const lane = to.x > from.x ? from.x - LANE * 0.7 : from.x + WIDTH + LANE * 0.7;
  const side = Math.sign(lane - x0) * WIDTH * 0.35;
  return `M${x0 + side} ${y0}Q${lane} ${y0} ${lane} ${y0 + 2 * turn}V${y1 - 2 * turn}` +
    `C${lane} ${y1} ${x1 + side} ${y1 - 2 * turn} ${x1 + side} ${y1}`;
}

// Drawing.

function draw() {
  const edges = svg("g", {}), shapes = svg("g", {});
  for (const box of boxes) {
    for (const source of box.sources) {
      const edge = edges.appendChild(svg("path", { class: "edge", d: route(source, box) }));
      source.edges.push(edge);
      box.edges.push(edge);
    }
    box.rect = svg("rect", { width: WIDTH, height: HEIGHT, rx: box.device ? 5 : HEIGHT / 2 });
    box.shape = shapes.appendChild(svg(
      "g",
      { class: box.refusals.length ? "box refused" : "box", transform: `translate(${box.x} ${box.y})` },
      box.rect,
      svg("text", { class: "title", x: WIDTH / 2, y: 16 }, clipped(box.title)),
      svg("text", { x: WIDTH / 2, y: 30 }, clipped(box.subtitle)),
    ));
    box.shape.onclick = () => select(box);
    const refused = box.refusals.map((why) => `refused ${Object.values(why).join(" ")}`);
    box.text = [box.title, box.device, ...box.facts.map(([, fact]) => fact), ...refused].join("\n").toLowerCase();
  }
  byId("view").append(edges, shapes);
  for (const box of listed) {
    box.swatch = swatch("white");
    const note = box.cost ? `${box.cost} ${(100 * box.share).toFixed(1)}%` : box.device;
    const button = html("button", {}, box.swatch, html("span", {}, box.title), html("small", {}, note));
    button.onclick = () => reveal(box);
    box.item = byId("list").appendChild(html("li", {}, button));
  }
}

const heat = (fraction) => `hsl(${45 - 38 * fraction} 95% ${98 - 32 * Math.sqrt(fraction)}%)`;
const deviceColour = (device) => DEVICE_COLOURS[devices.indexOf(device) % DEVICE_COLOURS.length] ?? "white";

function paint() {
  const byTime = timed && byId("colour").value === "time";
  for (const box of boxes) {
    const colour = byTime ? heat(box.share / (largestShare || 1)) : deviceColour(box.device);
    box.rect.setAttribute("fill", colour);
    box.swatch.style.background = colour;
  }
  const keys = byTime
    ? [0, 0.5, 1].map((part) => [heat(part), `${(100 * part * largestShare).toFixed(1)}%`])
    : devices.map((device) => [deviceColour(device), device]);
  byId("legend").replaceChildren(...keys.map(([colour, name]) => html("span", {}, swatch(colour), name)));
}

function select(box) {
  const parts = (b) => (b ? [b.shape, b.item, ...b.edges] : []);
  for (const part of parts(selected)) part.classList.remove("selected");
  for (const part of parts(box)) part.classList.add("selected");
  selected = box;
  box.item.scrollIntoView({ block: "nearest" });
  const facts = html("dl", {});
  const add = (title, text, style = "") => text && facts.append(html("dt", { class: style }, title), html("dd", {}, text));
  add("Device", box.device);
  for (const { device, needs, found, remedy } of box.refusals) {
    add(`Refused by ${device}`, `It needs ${needs}, and found ${found}.`, "refusal");
    add("Remedy", remedy);
  }
  add("Reads", box.sources.map((source) => `${source.title}: ${source.subtitle}`).join("\n"));
  for (const [title, text] of box.facts) add(title, text);
  byId("details").replaceChildren(html("h2", {}, box.title), facts);
}

function search() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  for (const box of boxes) {
    box.item.hidden = !words.every((word) => box.text.includes(word));
    box.shape.classList.toggle("unmatched", box.item.hidden);
  }
  const found = listed.filter((box) => !box.item.hidden);
  byId("count").textContent = `${found.length} of ${boxes.length}${timed ? ", slowest first" : ""}`;
  return found;
}

// The camera.

function moveTo(x, y, scale) {
  Object.assign(camera, { x, y, scale });
  byId("view").setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
  graph.classList.toggle("distant", scale < 0.3);
}

function centreOn(x, y, scale) {
  moveTo(graph.clientWidth / 2 - x * scale, graph.clientHeight / 2 - y * scale, scale);
}

function zoom(factor, x = graph.clientWidth / 2, y = graph.clientHeight / 2) {
  const change = Math.min(Math.max(camera.scale * factor, 0.005), 4) / camera.scale;
  moveTo(x - (x - camera.x) * change, y - (y - camera.y) * change, camera.scale * change);
}

function fit() {
  const { x, y, width, height } = byId("view").getBBox();
  const scale = Math.min(1, graph.clientWidth / (width + GUTTER), graph.clientHeight / (height + GUTTER));
  centreOn(x + width / 2, y + height / 2, scale);
}

function reveal(box) {
  select(box);
  centreOn(box.x + WIDTH / 2, box.y + HEIGHT / 2, Math.max(camera.scale, 0.9));
}

function listen() {
  graph.onpointermove = (event) => {
    if (event.buttons) moveTo(camera.x + event.movementX, camera.y + event.movementY, camera.scale);
  };
  graph.onwheel = (event) => {
    event.preventDefault();
    const { left, top } = graph.getBoundingClientRect();
    zoom(Math.exp(-event.deltaY / 400), event.clientX - left, event.clientY - top);
  };
  byId("in").onclick = () => zoom(1.5);
  byId("out").onclick = () => zoom(1 / 1.5);
  byId("fit").onclick = fit;
  byId("colour").onchange = paint;
  byId("search").oninput = search;
  byId("search").onkeydown = (event) => {
    const found = event.key === "Enter" ? search() : [];
    if (found.length) reveal(found[(found.indexOf(selected) + 1) % found.length]);
  };
  document.onkeydown = (event) => {
    if (event.key === "/" && event.target !== byId("search")) {
      event.preventDefault();
      byId("search").focus();
    }
  };
}

document.title = `${model} - Ranvier`;
byId("model").textContent = model;
byId("summary").textContent = summary;
byId("colouring").hidden = !timed;
const layers = assignLayers();
layers.forEach(placeAcross);
wrapColumns(layers);
draw();
paint();
search();
listen();
fit();
if (boxes.length) select(listed.find((box) => !timed && box.refusals.length) ?? listed[0]);
