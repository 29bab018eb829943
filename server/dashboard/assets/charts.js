// Drawing over time. An age is in seconds before now, and `span` is the age at the left edge.

export function duration(seconds) {
  const short = (value) => String(Number(value.toPrecision(3)));
  if (seconds < 0.00005) return "0 ms";
  if (seconds < 0.9995) return `${short(Number((seconds * 1000).toFixed(1)))} ms`;
  if (seconds < 120) return `${short(seconds)} s`;
  return seconds < 7200 ? `${short(seconds / 60)} min` : `${short(seconds / 3600)} h`;
}

const isExtreme = (size) => size >= 1e6 || (size > 0 && size < 1e-3);

export function figure(value) {
  return isExtreme(Math.abs(value)) ? value.toExponential(2) : String(Number(value.toPrecision(4)));
}

// An axis that covers `values`, with ends that are rounded outwards. Its ticks are the multiples of
// `step` from `first` to `last`, and their labels are exact.
function axisOver(values) {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  // The step is not so fine that labels would need more than five digits. Halves cannot overflow.
  const least = Math.max((high / 2 - low / 2) / 1.5, Math.abs(high) / 5000) || 1;
  const exponent = Math.max(-300, Math.floor(Math.log10(least)));
  const digit = [1, 2, 5].find((each) => each * 10 ** exponent >= least) ?? 10;
  const at = (tick) => Number(`${tick * digit}e${exponent}`);
  let [first, last] = [Math.round(low / at(1)), Math.round(high / at(1))];
  if (at(first) > low) first--;
  if (at(last) < high || last === first) last++;
  const size = Math.max(-at(first), at(last));
  const label = (tick) => (tick !== 0 && isExtreme(size) ? at(tick).toExponential() : String(at(tick)));
  return { first, last, step: at(1), label };
}

// The same for durations. It starts at zero, and its labels have one unit.
function durationAxisOver(values) {
  const high = Math.max(...values);
  const [unit, seconds] = high < 1 ? ["ms", 0.001] : high < 120 ? ["s", 1] : high < 7200 ? ["min", 60] : ["h", 3600];
  const axis = axisOver([0, high / seconds]);
  return { ...axis, step: axis.step * seconds, label: (tick) => `${axis.label(tick)} ${unit}` };
}

// The buckets that reach into `span`. The oldest may have begun before it.
function bucketsWithin(timeline, span) {
  return timeline.buckets.filter(([age]) => age - timeline.width < span);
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
  const place = (age) => width - Math.min(1, Math.max(0, age / span)) * width;
  for (const [age, commits, aborts] of bucketsWithin(timeline, span)) {
    const x = place(age);
    const bucket = place(age - timeline.width) - x;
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

// Draws a line chart. `lines` maps each line's CSS class to a column of the buckets. The axis also
// covers `stated`, the figure that the page gives for now, which no bucket's mean need reach.
export function drawChart(holder, timeline, span, { lines, stated, ofDurations }) {
  const { svg, width, height } = canvas(holder);
  const [left, top, bottom] = [66, 6, height - 18];
  const buckets = bucketsWithin(timeline, span);
  const values = Object.values(lines)
    .flatMap((column) => buckets.map((bucket) => bucket[column]))
    .filter(Number.isFinite);
  timeLabels(svg, span, left, width, height - 2);
  if (values.length === 0) {
    shape(svg, "text", { x: left, y: height / 2 }, "Nothing in this time");
    return;
  }
  if (Number.isFinite(stated)) values.push(stated);
  const { first, last, step, label } = (ofDurations ? durationAxisOver : axisOver)(values);
  const x = (age) => width - Math.min(1, Math.max(0, age - timeline.width / 2) / span) * (width - left);
  const level = (tick) => bottom - ((tick - first) / (last - first)) * (bottom - top);
  const y = (value) => level(value / step);
  for (let tick = first; tick <= last; tick++) {
    shape(svg, "path", { class: "grid", d: `M${left} ${level(tick)}H${width}` });
    shape(svg, "text", { x: left - 6, y: level(tick) + 4, "text-anchor": "end" }, label(tick));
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
