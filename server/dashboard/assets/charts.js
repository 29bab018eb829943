// Drawing over time. An age is in seconds before now, and `span` is the age at the left edge.

export function duration(seconds) {
  const short = (value) => String(Number(value.toPrecision(3)));
  if (seconds < 0.00005) return "0 ms";
  if (seconds < 0.9995) return `${short(Number((seconds * 1000).toFixed(1)))} ms`;
  if (seconds < 120) return `${short(seconds)} s`;
  return seconds < 7200 ? `${short(seconds / 60)} min` : `${short(seconds / 3600)} h`;
}

export function figure(value) {
  const size = Math.abs(value);
  const extreme = Number.isFinite(value) && (size >= 1e6 || (size > 0 && size < 1e-3));
  return extreme ? value.toExponential(2) : String(Number(value.toPrecision(4)));
}

function shape(parent, tag, attributes, text) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  if (text !== undefined) node.textContent = text;
  parent.append(node);
  return node;
}

function canvas(holder) {
  holder.replaceChildren();
  const [width, height] = [holder.clientWidth, holder.clientHeight];
  return { svg: shape(holder, "svg", { width, height }), width, height };
}

function timeLabels(svg, span, left, right, y) {
  const steps = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600];
  const step = steps.find((each) => (each / span) * (right - left) >= 80) ?? span;
  for (let age = 0; age <= span; age += step) {
    const x = right - (age / span) * (right - left);
    const anchor = age === 0 ? "end" : "middle";
    shape(svg, "text", { x, y, "text-anchor": anchor }, age === 0 ? "now" : `−${duration(age)}`);
  }
}

export function drawAxis(holder, span) {
  const { svg, width } = canvas(holder);
  timeLabels(svg, span, 0, width, 12);
}

// A bar for each bucket's commits, and a mark above for its aborts.
export function drawSteps(holder, timeline, span) {
  const { svg, width, height } = canvas(holder);
  const most = Math.max(1, ...timeline.buckets.map(([, commits]) => commits));
  const bucket = (timeline.width / span) * width;
  for (const [age, commits, aborts] of timeline.buckets) {
    if (age > span) continue;
    const x = width - (age / span) * width;
    if (commits > 0) {
      const size = Math.max(2, (commits / most) * (height - 12));
      const bar = { x, y: height - size, width: Math.max(1, bucket - 1), height: size };
      shape(shape(svg, "rect", { class: "commit", ...bar }), "title", {}, `${commits} committed`);
    }
    if (aborts > 0) {
      const mark = { class: "abort", d: `M${x + bucket / 2 - 5} 0h10l-5 10z` };
      shape(shape(svg, "path", mark), "title", {}, `${aborts} aborted`);
    }
  }
}

// Draws a line chart. `lines` maps each line's CSS class to a column of the buckets.
export function drawChart(holder, timeline, span, { lines, format, fromZero }) {
  const { svg, width, height } = canvas(holder);
  const [left, top, bottom] = [58, 6, height - 18];
  const buckets = timeline.buckets.filter(([age]) => age <= span);
  const values = Object.values(lines)
    .flatMap((column) => buckets.map((bucket) => bucket[column]))
    .filter(Number.isFinite);
  timeLabels(svg, span, left, width, height - 2);
  if (values.length === 0) {
    shape(svg, "text", { x: left, y: height / 2 }, "Nothing in this time");
    return;
  }
  let [low, high] = [fromZero ? 0 : Math.min(...values), Math.max(...values)];
  if (low === high) [low, high] = [low - Math.abs(low || 1) / 2, high + Math.abs(high || 1) / 2];
  const x = (age) => width - (Math.max(0, age - timeline.width / 2) / span) * (width - left);
  const y = (value) => bottom - ((value - low) / (high - low)) * (bottom - top);
  for (const value of [low, (low + high) / 2, high]) {
    shape(svg, "path", { class: "grid", d: `M${left} ${y(value)}H${width}` });
    shape(svg, "text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, format(value));
  }
  for (const [age, , aborts] of buckets) {
    if (aborts > 0) shape(svg, "path", { class: "abort-line", d: `M${x(age)} ${top}V${bottom}` });
  }
  for (const [name, column] of Object.entries(lines)) {
    const points = buckets
      .filter((bucket) => Number.isFinite(bucket[column]))
      .map((bucket) => `${x(bucket[0]).toFixed(1)} ${y(bucket[column]).toFixed(1)}`);
    if (points.length > 0) shape(svg, "path", { class: name, d: `M${points.join("L")}h0` });
  }
}
