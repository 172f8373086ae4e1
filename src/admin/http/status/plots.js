// The status page's three plots.

import { label, millis, number } from "./text.js";

// Okabe and Ito's colours, which stay apart under colour blindness, and two more.
const PALETTE = ["#d55e00", "#0072b2", "#009e73", "#e69f00", "#cc79a7", "#56b4e9", "#7a5cc7", "#8c6d31"];
const OTHERS = "#9aa4b5";
const MARGIN = { left: 50, right: 6, top: 8, bottom: 20 };

function shape(tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

// A tenant keeps its colour for as long as it is plotted, however the ranking changes.
const colours = new Map();
export function assignColours(plotted) {
  const names = plotted.map((tenant) => tenant.name);
  for (const name of colours.keys()) if (!names.includes(name)) colours.delete(name);
  for (const name of names.filter((name) => !colours.has(name))) {
    colours.set(name, PALETTE.find((colour) => ![...colours.values()].includes(colour)));
  }
}
export const colourOf = (tenant) => colours.get(tenant.name) ?? OTHERS;

function linearScale(values, leastStep) {
  const highest = Math.max(...values, leastStep);
  const magnitude = 10 ** Math.floor(Math.log10(highest / 5));
  const step = Math.max(leastStep, [1, 2, 5, 10].map((m) => m * magnitude).find((s) => s * 5 >= highest));
  const steps = Math.ceil(highest / step);
  const ticks = Array.from({ length: steps + 1 }, (_, i) => i * step);
  return { ticks, format: number, place: (value) => value / (steps * step) };
}

function logScale(values) {
  const logs = values.length ? values.map((value) => Math.log10(Math.max(value, 0.01))) : [0];
  const low = Math.floor(Math.min(...logs));
  const decades = Math.max(1, Math.ceil(Math.max(...logs)) - low);
  const ticks = Array.from({ length: decades + 1 }, (_, i) => 10 ** (low + i));
  return { ticks, format: millis, place: (value) => Math.max(0, (Math.log10(value) - low) / decades) };
}

// Clears a plot and draws its axes. Returns a function from a sample's index and value to a point.
function axes(svg, scale, status) {
  const { width, height } = svg.getBoundingClientRect();
  const x = (age) => MARGIN.left + (width - MARGIN.left - MARGIN.right) * (1 - age / status.window);
  const y = (value) => MARGIN.top + (height - MARGIN.top - MARGIN.bottom) * (1 - scale.place(value));
  svg.replaceChildren();
  for (const tick of scale.ticks) {
    svg.append(
      shape("line", { x1: x(status.window), x2: x(0), y1: y(tick), y2: y(tick) }),
      shape("text", { x: MARGIN.left - 6, y: y(tick) + 4, "text-anchor": "end" }, scale.format(tick)),
    );
  }
  for (const [age, anchor] of [[status.window, "start"], [status.window / 2, "middle"], [0, "end"]]) {
    svg.append(shape("text", { x: x(age), y: height - 3, "text-anchor": anchor }, age ? `${age} s ago` : "now"));
  }
  return (index, value) => `${x(Math.min(status.ages[index], status.window))},${y(value)}`;
}

function trace(svg, name, attributes) {
  svg.appendChild(shape("path", attributes)).append(shape("title", {}, name));
}

// The busiest goes on top, so that a surge does not bend the bands of the others.
function drawStack(svg, status, plotted) {
  const layers = plotted.map((tenant) => [label(tenant), colourOf(tenant), tenant.busy]);
  layers.push(["all others", OTHERS, status.others_busy]);
  const totals = status.ages.map((_, i) => layers.reduce((sum, [, , busy]) => sum + busy[i], 0));
  const point = axes(svg, linearScale(totals, 0.01), status);
  let floor = status.ages.map(() => 0);
  for (const [name, fill, busy] of layers.reverse()) {
    const roof = floor.map((below, i) => below + busy[i]);
    const outline = [...roof.map((v, i) => point(i, v)), ...floor.map((v, i) => point(i, v)).reverse()];
    if (outline.length) trace(svg, name, { d: `M${outline.join("L")}Z`, fill });
    floor = roof;
  }
}

// A second without a value breaks the line, and a lone value shows as a dot.
function drawLines(svg, status, plotted, key, scaleOf) {
  const values = plotted.flatMap((tenant) => tenant[key]).filter((value) => value !== null);
  const point = axes(svg, scaleOf(values), status);
  for (const tenant of [...plotted].reverse()) {
    const series = tenant[key];
    const step = (value, i) => (i > 0 && series[i - 1] !== null ? `L${point(i, value)}` : `M${point(i, value)}h0`);
    const d = series.map((value, i) => (value === null ? "" : step(value, i))).join("");
    const pen = { "stroke-width": 2, "stroke-linecap": "round", "stroke-linejoin": "round" };
    trace(svg, label(tenant), { d, fill: "none", stroke: colourOf(tenant), ...pen });
  }
}

export function drawPlots(status) {
  const [busy, waiting, p99] = ["busy", "waiting", "p99"].map((id) => document.getElementById(id));
  drawStack(busy, status, status.plots);
  drawLines(waiting, status, status.plots, "waiting", (values) => linearScale(values, 1));
  drawLines(p99, status, status.plots, "p99", logScale);
}
