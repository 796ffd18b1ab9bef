// Draws series over time into an SVG element, on one scale from zero to their peak.
import { rate } from "./figures.js";

const LABEL_PIXELS = 13;

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => node.setAttribute(name, value));
  node.append(...children);
  return node;
}

// `positions` run from 0 at the left edge to 1 at the right, and each series has a value for each.
export function drawChart(svg, positions, ...series) {
  const { width, height } = svg.getBoundingClientRect();
  const peak = Math.max(...series.flat());
  const x = (index) => positions[index] * width;
  const y = (value) => height - (value / (peak || 1)) * (height - LABEL_PIXELS);
  const curves = series.map((values) => {
    const points = values.map((value, index) => `${x(index)},${y(value)}`).join(" ");
    const area = `${x(0)},${height} ${points} ${width},${height}`;
    return shape("g", {}, shape("polygon", { points: area }), shape("polyline", { points }));
  });
  svg.replaceChildren(...curves, shape("text", { y: 9 }, peak > 0 ? `peak ${rate(peak)}` : ""));
}
