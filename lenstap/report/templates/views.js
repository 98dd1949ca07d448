// Draws each .view from the JSON inside it. Users' text only ever becomes text nodes.
"use strict";

const page = globalThis.document;
const BLUE = [0, 114, 178], ORANGE = [213, 94, 0];
const SVG_TAGS = new Set(["svg", "g", "path", "circle", "line", "rect", "text", "title"]);

function make(tag, attributes = {}, ...children) {
  const node = SVG_TAGS.has(tag)
    ? page.createElementNS("http://www.w3.org/2000/svg", tag)
    : page.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  for (const child of children.flat(2)) node.append(child);
  return node;
}

function number(value) {
  if (value === null) return "–";
  const size = Math.abs(value);
  return value.toFixed(size >= 100 ? 0 : size >= 10 ? 1 : size >= 0.1 || !size ? 2 : 3);
}

const percent = (share) => `${(100 * share).toFixed(1)}%`;
const chip = (token) => make("code", {}, token);
const clamp = (value, length) => Math.max(0, Math.min(value, length - 1));

// From white at 0 to blue at 1 and orange at -1.
function paint(node, level) {
  const depth = Math.min(Math.abs(level ?? 0), 1);
  const mixed = (level < 0 ? ORANGE : BLUE).map((part) => Math.round(255 + (part - 255) * depth));
  node.style.background = level === null ? "" : `rgb(${mixed})`;
  node.style.color = depth > 0.72 ? "#fff" : "";
}

function range(values) {
  const known = values.filter((value) => value !== null);
  return [Math.min, Math.max].map((pick) => known.reduce((a, b) => pick(a, b), known[0] ?? 0));
}

// Gives a value's level for `paint`, and has the colour bar as `key`.
function scaleOf(values, kind) {
  let [low, high] = range(values);
  const reach = Math.max(-low, high) || 1;
  let level = (value) => value / reach;
  if (kind === "share") [low, high, level] = [0, 1, (value) => value];
  else if (kind === "log" && 0 < low && low < high) {
    level = (value) => Math.log(value / low) / Math.log(high / low);
  } else [low, high] = [low < 0 ? -reach : 0, reach];
  const scale = (value) => value === null ? null : level(value);
  const bar = make("i", { class: low < 0 ? "signed" : "" });
  scale.key = [number(low), bar, number(high), kind === "log" ? ", log scale" : ""];
  return scale;
}

function picker(label, onChange) {
  const select = make("select", { "aria-label": label, change: onChange });
  return {
    node: make("label", {}, label, select),
    get at() {
      return select.selectedIndex;
    },
    offer(names, at = 0) {
      select.replaceChildren(...names.map((name) => make("option", {}, name)));
      select.selectedIndex = clamp(at, names.length);
    },
  };
}

function panel(name, title, controls, ...body) {
  const bar = make("div", { class: "bar" }, make("h3", {}, title), controls);
  return make("section", { class: `panel ${name}` }, bar, ...body);
}

// One of `nodes` is picked, and is the group's only stop for Tab. The arrow keys move it.
function pickable(holder, nodes, onPick, across = nodes.length) {
  let picked = 0;
  const choose = (at) => {
    onPick(at);
    nodes[picked].focus();
  };
  nodes.forEach((node, at) => node.addEventListener("click", () => choose(at)));
  holder.addEventListener("keydown", (event) => {
    const column = picked % across, row = picked - column;
    const at = {
      ArrowLeft: row + clamp(column - 1, across),
      ArrowRight: row + clamp(column + 1, across),
      ArrowUp: picked - across,
      ArrowDown: picked + across,
      Home: row,
      End: row + across - 1,
    }[event.key];
    if (!(at in nodes)) return;
    event.preventDefault();
    choose(at);
  });
  return (at) => {
    nodes[picked].removeAttribute("tabindex");
    nodes[picked].removeAttribute("aria-selected");
    picked = at;
    nodes[at].tabIndex = 0;
    nodes[at].setAttribute("aria-selected", "true");
  };
}

// Running text whose tokens are coloured by a value. Those in `choices` can be picked.
function textView(tokens, onPick, choices = tokens.map((_, at) => at)) {
  const nodes = tokens.map((token) => make("span", { role: "option" }, token));
  const lines = nodes.map((node, at) => tokens[at].endsWith("\\n") ? [node, make("br")] : node);
  const node = make(
    "div",
    { class: "text", role: "listbox", "aria-label": "Tokens" },
    lines,
  );
  const colour = (values, scale, format) =>
    nodes.forEach((token, at) => {
      paint(token, scale(values[at]));
      token.title = values[at] === null ? "" : format(values[at]);
    });
  const outline = pickable(node, choices.map((at) => nodes[at]), onPick);
  function mark(at) {
    outline(at);
    const top = nodes[choices[at]].offsetTop;
    node.scrollTop = Math.max(top + 28 - node.clientHeight, Math.min(node.scrollTop, top - 4));
  }
  return { node, nodes, colour, mark };
}

function barRow(name, level, value, signed) {
  const width = (signed ? 50 : 100) * Math.abs(level), bar = make("i");
  const left = !signed ? 0 : level < 0 ? 50 - width : 50;
  paint(bar, level < 0 ? -0.85 : 0.85);
  Object.assign(bar.style, { width: `${width}%`, marginLeft: `${left}%` });
  return make("li", {}, name, make("span", { class: "track" }, bar), make("b", {}, value));
}

function curve(label, values, state) {
  const [low, high] = range(values);
  const x = (at) => 38 + 134 * at / (values.length - 1);
  const y = (value) => 62 - 54 * (high > low ? (value - low) / (high - low) : 0.5);
  const known = (at) => (values[at] ?? null) !== null;
  const steps = values.map((v, at) =>
    known(at) ? `${known(at - 1) ? "L" : "M"}${x(at)} ${y(v)}h0` : ""
  );
  const tick = (at, height, text, side) =>
    make("text", { x: at, y: height, "text-anchor": side }, text);
  const drawing = make(
    "svg",
    {
      viewBox: "0 0 180 80",
      role: "img",
      "aria-label": `${label}: ${values.map(number).join(", ")}`,
    },
    make("line", { x1: x(state), x2: x(state), y1: 4, y2: 66 }),
    make("path", { class: "axis", d: "M34 4V66H176" }),
    make("path", { d: steps.join("") }),
    known(state) ? make("circle", { cx: x(state), cy: y(values[state]), r: 3 }) : [],
    tick(30, 12, number(high), "end"),
    tick(30, 65, number(low), "end"),
    [0, values.length - 1].map((at) => tick(x(at), 77, `${at}`, "middle")),
  );
  return make("div", {}, make("p", {}, `${label} `, make("b", {}, number(values[state]))), drawing);
}

function gridPanel(data, pick) {
  const { positions, text, measures, states } = data;
  const cells = states.map(() => positions.map(() => make("td")));
  const tops = positions.map((at) =>
    make("th", { scope: "col", title: `position ${at}` }, text[at])
  );
  for (const at of data.generated) tops[positions.indexOf(at)]?.classList.add("generated");
  const rows = cells.map((row, at) =>
    make("tr", {}, make("th", { scope: "row" }, states[at]), row)
  );
  const heading = make("thead", {}, make("tr", {}, make("th", {}, "state"), tops));
  const table = make("table", { role: "grid" }, heading, make("tbody", {}, rows));
  const across = positions.length, key = make("span", { class: "key" });
  const mark = pickable(
    table,
    cells.flat(),
    (at) => pick(at % across, Math.floor(at / across)),
    across,
  );
  const measure = picker("Measure", fill), holder = make("div", { class: "cells" }, table);

  function fill() {
    const { name, values, scale: kind } = measures[measure.at],
      scale = scaleOf(values.flat(), kind);
    cells.forEach((row, state) =>
      row.forEach((cell, column) => {
        const value = values[column][state], best = data.predictions[column][state][0];
        cell.textContent = name === "top_prob" && best ? data.words[best[0]] : number(value);
        cell.title = `${cell.textContent}: ${number(value)}`;
        paint(cell, scale(value));
      })
    );
    key.replaceChildren(...scale.key);
  }
  measure.offer(measures.map((one) => one.label));
  fill();
  return {
    node: panel("grid", "Each token, through depth", [measure.node, key], holder),
    show(column, state) {
      mark(state * across + column);
      tops.forEach((top, at) => top.classList.toggle("picked", at === column));
      const { offsetLeft: left, offsetWidth: width } = tops[column];
      const least = left + width - holder.clientWidth, most = left - tops[0].offsetLeft;
      holder.scrollLeft = Math.max(least, Math.min(holder.scrollLeft, most));
    },
  };
}

function tokenPanel(data) {
  const title = make("span"), curves = make("div", { class: "curves" });
  const top = make("ol", { class: "bars predictions", "aria-label": "Top predictions" });
  return {
    node: panel("token", title, [], make("div", { class: "split" }, curves, top)),
    show(column, state) {
      const position = data.positions[column];
      title.replaceChildren(chip(data.text[position]), ` at position ${position}, state ${state}`);
      const drawn = data.measures.filter((one) => one.name !== "top_prob");
      curves.replaceChildren(...drawn.map((one) => curve(one.label, one.values[column], state)));
      const best = data.predictions[column][state];
      top.replaceChildren(
        ...best.map(([word, p]) => barRow(chip(data.words[word]), p, percent(p))),
      );
    },
  };
}

function attentionPanel(data, pick) {
  const layers = Object.keys(data.attention), text = textView(data.running, pick, data.positions);
  const block = picker("Block", () => choose(layers[block.at], head.at)),
    head = picker("Head", draw);
  const keys = make("ol", { class: "bars", "aria-label": "Strongest keys" });
  const note = make("p", { class: "aside" });
  let position = data.positions[0];
  for (const at of data.generated) text.nodes[at].classList.add("generated");

  function draw() {
    const pairs = data.attention[layers[block.at]][head.at][position];
    const weights = data.text.map(() => pairs ? 0 : null), strongest = [];
    for (let at = 0; at < pairs?.length; at += 2) {
      weights[pairs[at]] = pairs[at + 1] / 1000;
      strongest.push(pairs[at]);
    }
    strongest.sort((a, b) => weights[b] - weights[a]);
    text.colour(weights, scaleOf(weights), percent);
    const name = (key) => make("span", {}, chip(data.text[key]), make("small", {}, ` ${key}`));
    const rows = strongest.slice(0, 6).map((k) => barRow(name(k), weights[k], percent(weights[k])));
    keys.replaceChildren(...rows);
    const sum = strongest.reduce((total, key) => total + weights[key], 0);
    const part = sum < 0.95 ? ` The weights shown add up to ${Math.round(100 * sum)}%.` : "";
    note.textContent = pairs
      ? `Where the outlined token looks.${part}`
      : "No weights were kept for this token.";
  }
  function choose(layer, at) {
    if (!(layer in data.attention)) return;
    block.offer(layers, layers.indexOf(`${layer}`));
    head.offer(data.attention[layer].map((_, own) => `${own}`), at);
    draw();
  }
  choose(layers[0], 0);
  return {
    node: panel("attention", "Attention", [block.node, head.node], note, text.node, keys),
    choose,
    show(column) {
      position = data.positions[column];
      text.mark(column);
      draw();
    },
  };
}

function attributionPanel(data, showHead) {
  const reach = Math.max(...data.attribution.map((part) => Math.abs(part.logit))) || 1;
  const rows = data.attribution.map(({ component, logit, layer, head }) => {
    const name = head === null || !(layer in data.attention)
      ? make("span", {}, component)
      : make("button", {
        title: "Show its attention",
        click: () => showHead(layer, head),
      }, component);
    return barRow(name, logit / reach, number(logit), true);
  });
  const question = make("p", { class: "aside" }, data.question);
  return panel(
    "attribution",
    "Direct attribution",
    [],
    question,
    make("ol", { class: "bars" }, rows),
  );
}

function look(root, data) {
  let state = data.states.length - 1;
  function pick(column, at = state) {
    state = at;
    for (const part of parts) part.show(column, state);
  }
  const read = data.positions.indexOf(data.read),
    first = read < 0 ? data.positions.length - 1 : read;
  const attention = Object.keys(data.attention).length ? attentionPanel(data, pick) : null;
  const parts = [gridPanel(data, pick), tokenPanel(data), attention].filter(Boolean);
  function showHead(layer, head) {
    attention?.choose(layer, head);
    pick(first);
  }
  root.append(...parts.map((part) => part.node));
  if (data.attribution.length) root.append(attributionPanel(data, showHead));
  const main = data.attribution.find((part) => part.head !== null);
  showHead(main?.layer, main?.head);
}

function generations(root, data) {
  const setting = picker("Setting", draw), measure = picker("Colour", draw);
  const key = make("span", { class: "key" }), list = make("div", { class: "texts" });
  function draw() {
    const name = data.measures[measure.at], own = data.settings[setting.at];
    // One scale for a state's settings, so that their colours can be compared.
    const peers = data.settings.filter((other) => other.state === own.state);
    const scale = scaleOf(peers.flatMap((other) => other.texts.flatMap((one) => one[name])));
    key.replaceChildren(...scale.key);
    list.replaceChildren(...own.texts.map((one) => {
      const said = make("output"),
        text = textView(one.token, (at) => {
          text.mark(at);
          said.replaceChildren(chip(one.token[at]), ` ${name} ${number(one[name][at])}`);
        });
      text.colour(one[name], scale, number);
      text.mark(0);
      const about = make(
        "p",
        { class: "aside" },
        make("bdi", {}, one.prompt),
        ` · score ${number(one.score)} `,
        said,
      );
      return make("div", {}, about, text.node);
    }));
  }
  setting.offer(data.settings.map((one) => one.name), data.first);
  measure.offer(data.measures);
  root.append(panel("generations", "Generated texts", [setting.node, measure.node, key], list));
  draw();
}

function circuit(root, data) {
  const limits = { min: 0, max: data.sizes.length - 1, value: data.first };
  const slider = make("input", { type: "range", ...limits, input: draw });
  const said = make("output", { class: "aside" }), graph = make("svg", { role: "img" });
  function draw() {
    const size = data.sizes[slider.valueAsNumber],
      edges = data.edges.filter((edge) => edge.enters <= size);
    const used = new Set(edges.flatMap((edge) => [edge.sender, edge.node])), place = new Map();
    const rows = data.rows.map((row) => row.filter((name) => used.has(name))).filter((row) =>
      row.length
    );
    const height = 40 * rows.length,
      width = Math.max(720, ...rows.map((row) => 56 * row.length + 56));
    rows.forEach((row, y) => {
      // Lone nodes take turns at each side, or their edges would all lie on one line.
      const shift = row.length === 1 && 0 < y && y < rows.length - 1 ? (y % 2 ? 0.12 : -0.12) : 0;
      const x = (at) => width * ((at + 1) / (row.length + 1) + shift);
      row.forEach((name, at) => place.set(name, [x(at), height - 20 - 40 * y]));
    });
    const lines = edges.toReversed().map(({ sender, receiver, node, inlet, weight }) => {
      const [x0, y0] = place.get(sender), [x1, y1] = place.get(node);
      const bend = (y0 - y1 > 40) * (y0 - y1) * (x0 + x1 > width ? 0.25 : -0.25);
      const [, stroke, side] = data.inlets[inlet], aside = 14 * side / Math.hypot(x1 - x0, y1 - y0);
      const x = (x0 + x1) / 2 + bend + aside * (y0 - y1), y = (y0 + y1) / 2 + aside * (x1 - x0);
      const line = {
        d: `M${x0} ${y0}Q${x} ${y} ${x1} ${y1}`,
        stroke,
        "stroke-width": 0.5 + 5 * weight,
      };
      return make("path", line, make("title", {}, `${sender} → ${receiver}`));
    });
    const boxes = [...place].map(([name, [x, y]]) => {
      const box = make("rect", { x: x - 25, y: y - 10, width: 50, height: 20, rx: 5 });
      return make("g", {}, box, make("text", { x, y: y + 4, "text-anchor": "middle" }, name));
    });
    graph.replaceChildren(make("g", {}, lines, boxes));
    const count = new Set(edges.map((line) => line.edge)).size;
    said.textContent = `Size ${size}: ${count} edges on a path. ${
      data.kept[size] ?? "Not tested."
    }`;
    graph.setAttribute("viewBox", `0 0 ${width} ${height}`);
    slider.setAttribute("aria-valuetext", size);
    graph.setAttribute("aria-label", said.textContent);
  }
  const keys = Object.values(data.inlets).map(([name, colour]) =>
    make(
      "span",
      { class: "key" },
      make("i", { class: "inlet", style: `background: ${colour}` }),
      name,
    )
  );
  const legend = make("div", { class: "bar" }, keys);
  root.append(
    panel("circuit", "The circuit", make("label", {}, "Size", slider), said, graph, legend),
  );
  draw();
}

for (const root of page.querySelectorAll(".view")) {
  const data = JSON.parse(root.querySelector("script").textContent);
  ({ look, generations, circuit })[root.dataset.kind](root, data);
}
