// Whatever comes from the lighthouse goes into the page through textContent, and so stays text.

import { drawAxis, drawChart, drawSteps, duration, figure } from "./charts.js";

const REFRESH_MS = 1000;
const TIMEOUT_MS = 10000;
const ROWS_AT_A_TIME = 40;
const HEALS_SHOWN = 4;
const ROLES = ["contributing", "healing", "spare", "waiting", "starting", "held_back", "lost", "left"];
const TROUBLE = ["lost", "abort", "rollback", "failover", "divergence", "hold_back", "failure", "store_down", "slow"];

const $ = (id) => document.getElementById(id);
const collator = new Intl.Collator(undefined, { numeric: true });
// The table's rows by replica name. They are reused, so that a refresh does not swallow a click.
const rows = new Map();
let view = null;
let rowLimit = ROWS_AT_A_TIME;
let requests = 0;
let timer = 0;

// Turns "ROLE_HELD_BACK" into "held_back".
const word = (enumerator) => enumerator.slice(enumerator.indexOf("_") + 1).toLowerCase();
const spoken = (text) => text.replace("_", " ");
const printable = (text) =>
  text.replace(/\p{Cc}/gu, (c) => `\\x${c.charCodeAt(0).toString(16).padStart(2, "0")}`);
const keyOf = (job) => String(new URLSearchParams({ job: job.job, run_id: job.run_id }));

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function say(id, text) {
  $(id).textContent = text;
  $(id).hidden = !text;
}

function bytes(count) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  const unit = Math.max(0, Math.min(4, Math.floor(Math.log10(count) / 3)));
  return `${Number((count / 1000 ** unit).toPrecision(3))} ${units[unit]}`;
}

async function call(path, options = {}) {
  const token = options.token || sessionStorage.getItem("token");
  const response = await fetch(path, {
    method: options.body ? "POST" : "GET",
    body: options.body && JSON.stringify(options.body),
    headers: {
      ...(options.body && { "Content-Type": "application/json" }),
      ...(token && { Authorization: `Bearer ${token}` }),
    },
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
  if (response.ok) return response.json();
  throw Object.assign(new Error((await response.text()).trim()), { code: response.status });
}

// Resolves to what was typed as the token, or to null if the user backs out.
function ask(question, verb) {
  $("question").textContent = question;
  $("confirm").textContent = verb;
  $("token").value = $("ask").returnValue = "";
  $("ask").showModal();
  return new Promise((resolve) => {
    $("ask").onclose = () => resolve($("ask").returnValue ? $("token").value.trim() : null);
  });
}

async function act(action, replica) {
  const { job, run_id = "" } = view.job;
  const name = printable(replica);
  const question =
    action === "drain"
      ? `Drain ${name}? It leaves after its next commit, and no step is aborted.`
      : `Evict ${name}? It is dropped at once, even if it has the only copy of the state.`;
  const verb = action === "drain" ? "Drain" : "Evict";
  $("token").placeholder = "The operator's, if one is set";
  const token = await ask(question, verb);
  if (token === null) return;
  try {
    const { warning } = await call(`api/${action}`, { body: { job, run_id, replica }, token });
    if (token) sessionStorage.setItem("token", token);
    const done = action === "drain" ? `${name} has been asked to leave.` : `${name} was evicted.`;
    say("outcome", warning ? `${done} Warning: ${warning}` : done);
  } catch (error) {
    const why = error.code === 401 ? "that needs the operator token" : error.message;
    say("outcome", `Could not ${action} ${name}: ${why}.`);
  }
  refresh();
}

function cost(event) {
  if (event.cost_seconds === undefined) return "";
  return duration(event.cost_seconds) + (event.pending && !event.heal ? " so far" : "");
}

// The events of the run being shown. The server sends those of all the job's runs.
function events() {
  const run = view.job?.run_id ?? "";
  return view.events.events
    .filter((event) => !view.job || !event.job || (event.run_id ?? "") === run)
    .sort((a, b) => Date.parse(a.time) - Date.parse(b.time));
}

function showJobs() {
  const { jobs } = view.status;
  const options = jobs.map((job) => {
    const run = job.run_id && jobs.some((other) => other !== job && other.job === job.job);
    const title = printable(run ? `${job.job}, run ${job.run_id}` : job.job);
    return new Option(jobs.length > 1 ? `${title}: ${word(job.state)}` : title, keyOf(job));
  });
  $("jobs").hidden = jobs.length === 0;
  if (document.activeElement === $("jobs")) return;
  $("jobs").replaceChildren(...options);
  $("jobs").value = view.job ? keyOf(view.job) : "";
}

// Names the slow replicas and what they cost. Empty if there is none.
function slowNote({ slow_replicas: slow, slow_cost: share }) {
  if (slow.length === 0) return "";
  const who = printable(slow[0]) + (slow.length > 1 ? ` and ${slow.length - 1} more are` : " is");
  return `${who} slow, and the others wait for ${Math.round(100 * share)}% of each step.`;
}

// Says how far a heal has come, and leaves out what is not known.
function healSoFar(heal) {
  const [received, total] = [Number(heal.bytes), Number(heal.total_bytes)];
  if (!received && !total) return "nothing received yet";
  return [
    total ? `${Math.floor((100 * Number(heal.done_bytes)) / total)}% of ${bytes(total)}` : `${bytes(received)} received`,
    heal.bytes_per_second > 0 && `${bytes(heal.bytes_per_second)}/s`,
    heal.seconds_left !== undefined && `${duration(Math.ceil(heal.seconds_left))} left`,
  ].filter(Boolean).join(", ");
}

function showHeals(replicas) {
  const healing = replicas.filter((replica) => replica.heal);
  healing.sort((a, b) => (a.heal.share_done ?? 0) - (b.heal.share_done ?? 0));
  const items = healing.slice(0, HEALS_SHOWN).map(({ name, rolling, heal }) =>
    element(
      "li",
      {},
      element("progress", heal.share_done === undefined ? {} : { value: heal.share_done }),
      element("span", { className: "name" }, printable(name)),
      `is ${rolling ? "rolling in" : "healing"}: ${healSoFar(heal)}`,
    ),
  );
  if (healing.length > HEALS_SHOWN) items.push(element("li", {}, `and ${healing.length - HEALS_SHOWN} more`));
  $("heals").replaceChildren(...items);
}

function quorumNote(job) {
  const spares = job.hot_spares > 0 ? `, ${job.hot_spares} hot spare${job.hot_spares > 1 ? "s" : ""}` : "";
  return `needs ${job.min_replicas}${spares}`;
}

function showSummary(job) {
  const state = word(job.state);
  const headline = state[0].toUpperCase() + state.slice(1);
  document.title = `${printable(job.job)}: ${state} · Lightship`;
  $("summary").dataset.state = state;
  $("state").textContent =
    state === "stalled" ? `${headline} for ${duration(job.idle_seconds)}` : headline;
  $("cause").textContent = job.cause;
  say("slow", slowNote(job));
  showHeals(job.replicas);

  const failure = events().findLast(
    (event) => TROUBLE.includes(word(event.kind)) && event.cost_seconds !== undefined,
  );
  const ago = failure && Math.max(1, Math.round((Date.now() - Date.parse(failure.time)) / 1000));
  const hasRecord = job.ranks_per_replica > 0;
  const figures = [
    ["Step", hasRecord ? Number(job.step).toLocaleString() : "–"],
    ["Quorum", job.quorum, hasRecord ? quorumNote(job) : ""],
    ["Step time", job.step_seconds ? duration(job.step_seconds) : "–"],
    ["Goodput", job.commits > 0 ? `${(Math.floor(1000 * job.goodput) / 10).toFixed(1)}%` : "–"],
    ["Time lost", duration(job.lost_seconds), `${job.aborts} aborted`],
    ["The last failure cost", failure ? cost(failure) : "–", failure && `${duration(ago)} ago`],
  ];
  $("figures").replaceChildren(
    ...figures.map(([name, value, note]) =>
      element("div", {}, element("dt", {}, name), element("dd", {}, `${value} `, element("small", {}, note ?? ""))),
    ),
  );
}

function makeRow(name) {
  const button = (action, label) =>
    element("button", { className: action, onclick: () => act(action, name) }, label);
  const part = (className, ...children) => element("span", { className }, ...children);
  return element(
    "div",
    { className: "row" },
    part("label", part("name", printable(name)), part("node")),
    element("div", { className: "track" }),
    part("role"),
    part("detail"),
    part("actions", button("drain", "Drain"), button("evict", "Evict")),
  );
}

// A cause that blames a rank begins with its name.
const blamed = (replica) => view.job.cause.startsWith(`${printable(replica.name)}/`);

function roleText(replica) {
  if (replica.hot) return "hot spare";
  return replica.rolling ? "rolling in" : spoken(word(replica.role));
}

function detail(replica) {
  const role = word(replica.role);
  if (role !== "left" && replica.heartbeat_seconds >= 1) {
    return `silent for ${duration(replica.heartbeat_seconds)}`;
  }
  if (blamed(replica)) return "holds up the step";
  if (replica.heal?.share_done !== undefined) return `${Math.floor(100 * replica.heal.share_done)}% done`;
  if (role !== "contributing") return "";
  if (replica.slowdown > 0) return `${replica.slowdown.toFixed(1)} times slower`;
  return `votes ${duration(replica.lateness_seconds)} late`;
}

function fillRow(row, replica, spans, span) {
  const part = (name) => row.querySelector(`.${name}`);
  const role = word(replica.role);
  row.dataset.role = role;
  part("node").textContent = replica.node;
  part("label").title =
    `${printable(replica.name)} on ${replica.node || "no node"}, at step ${replica.step}, ` +
    `last heard ${duration(replica.heartbeat_seconds)} ago` +
    (replica.batch_seconds > 0 ? `, batches: ${replica.batches} of ${duration(replica.batch_seconds)} each` : "");
  part("role").textContent = replica.draining ? "draining" : roleText(replica) + (replica.cordoned ? ", cordoned" : "");
  part("detail").textContent = detail(replica);
  row.classList.toggle("blamed", blamed(replica));
  row.classList.toggle("slow", replica.slowdown > 0);
  part("actions").hidden = replica.ranks_alive === 0 || role === "left";
  part("track").replaceChildren(
    ...spans.flatMap(([age, role], index) => {
      const [from, to] = [Math.min(age, span), spans[index + 1]?.[0] ?? 0];
      if (to >= span) return [];
      const bar = element("i", { title: `${spoken(role)} for ${duration(age - to)}` });
      bar.dataset.role = role;
      bar.style.left = `${100 * (1 - from / span)}%`;
      bar.style.width = `${(100 * (from - to)) / span}%`;
      return [bar];
    }),
  );
}

// Ranks a replica for when not all fit on the page: those in trouble come first, then those whose
// role changed lately, then those that vote late.
function urgency(replica, spans) {
  const role = word(replica.role);
  if (blamed(replica)) return 8;
  if (role === "left") return 0;
  if (!["contributing", "spare"].includes(role)) return 6;
  if (replica.slowdown > 0) return 5;
  if (spans.some(([, past]) => past === "lost")) return 4;
  return role === "spare" ? 1 : 2 + replica.lateness_seconds / (1 + replica.lateness_seconds);
}

function showReplicas(replicas, timeline, span) {
  $("legend").replaceChildren(
    ...ROLES.map((role) => {
      const count = replicas.filter((replica) => word(replica.role) === role).length;
      const item = element("li", {}, spoken(role), element("b", {}, count ? String(count) : ""));
      item.dataset.role = role;
      return item;
    }),
  );
  const spansOf = new Map(timeline.rows);
  const wanted = $("filter").value.trim().toLowerCase();
  const matching = replicas
    .filter((each) =>
      [each.name, each.node, spoken(word(each.role)), roleText(each)].some((text) => text.toLowerCase().includes(wanted)),
    )
    .sort((a, b) => collator.compare(a.name, b.name));
  if (matching.length > ROWS_AT_A_TIME) {
    const rank = new Map(matching.map((each) => [each, urgency(each, spansOf.get(each.name) ?? [])]));
    // Rounded, so that rows do not trade places over a millisecond.
    matching.sort((a, b) => Math.round(20 * rank.get(b)) - Math.round(20 * rank.get(a)));
  }
  const shown = matching.slice(0, rowLimit);
  const names = new Set(shown.map(({ name }) => name));
  for (const [name, row] of rows) {
    if (!names.has(name) && rows.delete(name)) row.remove();
  }
  shown.forEach((replica, index) => {
    if (!rows.has(replica.name)) rows.set(replica.name, makeRow(replica.name));
    const row = rows.get(replica.name);
    fillRow(row, replica, spansOf.get(replica.name) ?? [], span);
    const there = $("rows").children[index] ?? null;
    if (there !== row) $("rows").insertBefore(row, there);
  });
  $("filter").hidden = replicas.length < 10 && !wanted;
  $("rest").hidden = shown.length === matching.length;
  $("hidden-rows").textContent = `${shown.length} of ${matching.length} shown, the troubled first.`;
}

function showCharts(job, timeline, span) {
  const charts = [
    { title: "Step time", note: "mean and longest", lines: { longest: 4, mean: 3 }, stated: job.step_seconds, ofDurations: true },
    ...timeline.names.map((name, index) => {
      const now = Object.hasOwn(job.metrics, name) ? figure(Number(job.metrics[name])) : undefined;
      return { title: printable(name), note: now ? `now ${now}` : "", lines: { mean: 5 + index }, stated: Number(now) };
    }),
  ];
  const plots = charts.map(() => element("div", { className: "plot" }));
  $("charts").replaceChildren(
    ...charts.map(({ title, note }, index) => {
      const heading = element("div", { className: "heading" }, element("h2", {}, title), element("span", {}, note));
      return element("section", {}, heading, plots[index]);
    }),
  );
  charts.forEach((chart, index) => drawChart(plots[index], timeline, span, chart));
}

function describe({ text, heal }) {
  if (!heal) return text;
  const [moved, total] = [Number(heal.bytes), Number(heal.total_bytes)];
  const source = heal.donors.every((name) => name === heal.donor) ? `${text} at ${heal.address}` : text;
  if (!moved && !total) return source;
  // A rolling heal moves some parts more than once.
  const size = bytes(moved) + (total ? ` ${moved > total ? "for a state of" : "of"} ${bytes(total)}` : "");
  const time = heal.seconds ? ` in ${duration(heal.seconds)}` : "";
  const rate = heal.bytes_per_second ? `, ${bytes(heal.bytes_per_second)}/s` : "";
  return `${source}: ${size}${time}${rate}`;
}

function showEvents(events) {
  $("events").replaceChildren(
    ...[...events].reverse().map((event) => {
      const time = new Date(event.time).toLocaleTimeString([], { hourCycle: "h23" });
      const kind = word(event.kind);
      const cells = [time, spoken(kind), event.job ? event.step : "", describe(event), cost(event)];
      const look = { className: TROUBLE.includes(kind) ? "trouble" : "", title: event.time };
      return element("tr", look, ...cells.map((text) => element("td", {}, text)));
    }),
  );
}

function noticeFor({ status, job }) {
  if (status.redirect?.address) {
    return `This lighthouse is a standby. Open the dashboard of the leader, whose trainers' address is ${status.redirect.address}.`;
  }
  if (status.store_error) return `The store is failing: ${status.store_error}`;
  if (status.redirect) return "No lighthouse leads at the moment.";
  if (job) return "";
  return status.jobs.length > 0 ? "That job is not here. Choose another above." : "No job has connected.";
}

function render() {
  if (!view) return;
  const { job, timeline } = view;
  showJobs();
  $("job").hidden = !job;
  $("history").hidden = false;
  showEvents(events());
  if (!job) return;
  // A job younger than the window is stretched to fill the width.
  const oldest = Math.max(10, ...timeline.rows.map(([, spans]) => spans[0][0]));
  const span = Math.min(timeline.window, oldest);
  showSummary(job);
  showReplicas(job.replicas, timeline, span);
  drawSteps($("steps"), timeline, span);
  drawAxis($("axis"), span);
  showCharts(job, timeline, span);
}

async function refresh() {
  clearTimeout(timer);
  const request = ++requests;
  const query = new URLSearchParams(location.hash.slice(1));
  query.set("window", $("window").value);
  query.set("routine", $("routine").checked);
  const answer = await call(`api/view?${query}`).catch((error) => error);
  if (request !== requests) return;
  if (!document.hidden) timer = setTimeout(refresh, REFRESH_MS);
  document.body.classList.toggle("stale", answer instanceof Error);
  if (answer.code === 401) {
    say("notice", "This lighthouse needs a job's, viewer's or operator's token. Press Token to give one.");
  } else if (answer instanceof Error) {
    say("notice", answer.code ? answer.message : "The lighthouse does not answer. Still trying.");
  } else {
    view = answer;
    // Stay with this job, even if another becomes more urgent.
    if (view.job && !location.hash && view.status.jobs.length > 1) {
      history.replaceState(null, "", `#${keyOf(view.job)}`);
    }
    say("notice", noticeFor(view));
    render();
  }
}

$("set-token").onclick = async () => {
  $("token").placeholder = "";
  const token = await ask("A job's token shows that job. The viewer's and the operator's show all. It is kept until this tab is closed.", "Use");
  if (token === null) return;
  // Only printable ASCII can be sent in a header.
  sessionStorage.setItem("token", token.replace(/[^ -~]/g, ""));
  refresh();
};
$("jobs").onchange = () => (location.hash = $("jobs").value);
$("more").onclick = () => {
  rowLimit += 4 * ROWS_AT_A_TIME;
  render();
};
$("outcome").onclick = () => say("outcome", "");
$("filter").oninput = window.onresize = render;
$("window").onchange = $("routine").onchange = refresh;
window.onhashchange = document.onvisibilitychange = refresh;
refresh();
