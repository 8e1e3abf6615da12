// Small charts of a model's last minutes. The pointer or the arrow keys read an earlier value.

import { byId, duration, element, percent, setText, whole } from "./dom.js";

const SHORTEST_SPAN_S = 60;
// `p95` adds a second line, `level` a line to compare with, and `top` fixes the scale.
const SERIES = [
  { title: "Tokens per second", field: "tokens_per_s", format: (n) => (n && n < 10 ? n.toFixed(1) : whole(n)) },
  { title: "Time to first token", field: "first_token_ms", p95: "first_token_p95_ms", format: duration },
  { title: "Pause between tokens", field: "inter_token_ms", p95: "inter_token_p95_ms", format: duration },
  { title: "Queue depth", field: "waiting", format: whole },
  { title: "Cache hit rate", field: "cache_hit_rate", format: percent, top: 1 },
  { title: "Draft acceptance", field: "acceptance", format: percent, top: 1 },
  { title: "Gamma", field: "gamma", format: (n) => n.toFixed(1) },
  { title: "Speculation speed-up", field: "speedup", format: (n) => `${n.toFixed(2)}×`, level: 1 },
];

function shape(tag, className) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  if (className) node.classList.add(className);
  return node;
}

/** A round number that is at least `value`, so that the scale seldom changes. */
function ceiling(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return unit * [1, 2, 3, 5, 10].find((multiple) => unit * multiple >= value);
}

/** The stretches of points that have a value. */
function runsOf(points, field) {
  const runs = [[]];
  for (const point of points) {
    if (point[field] === null) runs.push([]);
    else runs.at(-1).push(point);
  }
  return runs.filter((run) => run.length);
}

class Chart {
  points = [];
  cursorS = null; // the time being read, or null for the latest

  constructor(series) {
    this.series = series;
    this.paths = Object.fromEntries(["area", "second", "line", "cursor"].map((n) => [n, shape("path", n)]));
    this.plot = shape("svg");
    this.plot.setAttribute("viewBox", "0 0 100 100");
    this.plot.setAttribute("preserveAspectRatio", "none");
    this.plot.setAttribute("aria-hidden", "true");
    this.plot.append(...Object.values(this.paths));
    [this.value, this.aside, this.when, this.range] = ["value", "aside", "when", ""].map((n) => element("span", n));
    this.figure = element(
      "figure",
      "card chart",
      element("figcaption", "", series.title),
      element("div", "", this.value, this.aside),
      this.plot,
      element("div", "scale", this.when, this.range),
    );
    this.figure.tabIndex = 0;
    this.figure.addEventListener("keydown", (event) => this.step(event));
    this.figure.addEventListener("blur", () => this.read(null));
    this.plot.addEventListener("pointerleave", () => this.read(null));
    this.plot.addEventListener("pointermove", (event) => {
      const { right, width } = this.plot.getBoundingClientRect();
      this.read(this.endS - (this.spanS * (right - event.clientX)) / width);
    });
  }

  x(point) {
    return (100 - (100 * (this.endS - point.time_s)) / this.spanS).toFixed(1);
  }

  draw(points) {
    const { field, p95, level, format } = this.series;
    this.points = points;
    this.endS = points.at(-1)?.time_s ?? 0;
    this.spanS = Math.max(SHORTEST_SPAN_S, this.endS - (points[0]?.time_s ?? 0));
    const top = this.series.top ?? ceiling(Math.max(0, ...points.map((point) => point[p95 ?? field])));
    const trace = (run, name) => run.map((p) => `${this.x(p)},${(100 - (100 * p[name]) / top).toFixed(1)}`).join(" ");
    // "h0" gives a lone point a dot.
    const line = (name) => runsOf(points, name).map((run) => `M${trace(run, name)}h0`).join("");
    const areas = runsOf(points, field).map((run) => `M${this.x(run[0])},100 ${trace(run, field)}V100`);
    this.paths.area.setAttribute("d", areas.join(""));
    this.paths.line.setAttribute("d", line(field));
    if (p95) this.paths.second.setAttribute("d", line(p95));
    if (level) this.paths.second.setAttribute("d", `M0,${100 - (100 * level) / top}H100`);
    setText(this.range, `0 to ${format(top)}`);
    this.read(this.cursorS);
  }

  /** The point nearest to the cursor. */
  pointed() {
    if (this.cursorS === null) return undefined;
    const distance = (point) => Math.abs(point.time_s - this.cursorS);
    return this.points.reduce((best, point) => (distance(point) < distance(best) ? point : best), this.points[0]);
  }

  step(event) {
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!direction || event.altKey) return;
    event.preventDefault();
    const index = this.points.indexOf(this.pointed() ?? this.points.at(-1));
    this.read(this.points[Math.max(0, index + direction)]?.time_s ?? null);
  }

  read(timeS) {
    const { field, p95, format } = this.series;
    this.cursorS = timeS;
    const pointed = this.pointed();
    const point = pointed ?? this.points.findLast((point) => point[field] !== null);
    const known = point !== undefined && point[field] !== null;
    setText(this.value, known ? format(point[field]) : "–");
    setText(this.aside, known && p95 ? `p95 ${format(point[p95])}` : "");
    const past = point !== undefined && point !== this.points.at(-1);
    this.value.classList.toggle("past", past || !known);
    const span = `last ${Math.round(this.spanS / 60)} min`;
    setText(this.when, past ? `${whole(this.endS - point.time_s)} s ago` : span);
    this.paths.cursor.setAttribute("d", pointed ? `M${this.x(pointed)},0V100` : "");
  }
}

const charts = SERIES.map((series) => new Chart(series));
byId("charts").append(...charts.map((chart) => chart.figure));

export function showCharts({ history }) {
  for (const chart of charts) chart.draw(history);
}
