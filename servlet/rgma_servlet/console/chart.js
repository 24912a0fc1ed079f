// Time series line charts. Plotly is large, so it is loaded only for a page with a chart.

import { createDiv, createElement, createMutedText, patchChildren } from "./dom.js";

export const MAX_SERIES = 8;
const MAX_POINTS_WITH_MARKERS = 60;
// An interval longer than this many typical intervals is a gap, across which no line is drawn.
const GAP_THRESHOLD_INTERVALS = 3;
const LABEL_SUFFIX_LENGTH = 12;
const DAY_MILLISECONDS = 86_400_000;
let plotlyPromise;

function loadPlotly() {
  plotlyPromise ??= new Promise((resolve, reject) => {
    const onerror = () => {
      plotlyPromise = undefined;
      reject(new Error("the chart library plotly.min.js failed to load"));
    };
    const onload = () => resolve(window.Plotly);
    document.head.append(createElement("script", { src: "console/plotly.min.js", onload, onerror }));
  });
  return plotlyPromise;
}

// Plotly interprets tags and entities in trace names.
const escapeMarkup = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const getThemeColor = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
export const toFiniteNumber = (value) => (value === null || !Number.isFinite(Number(value)) ? null : Number(value));

/** Return pairs of a label and its rows, sorted by label. NULL comes first, and is distinct from any text. */
export function groupSeries(rows, getLabel) {
  const compareLabels = ([a], [b]) => (b === null) - (a === null) || a.localeCompare(b, "en", { numeric: true });
  return [...Map.groupBy(rows, getLabel)].sort(compareLabels);
}

const formatLabel = (label) => (label === null ? "(NULL)" : label || "(empty)");

/** Return the indexes of `times`, grouped into segments that contain no gap. */
function splitAtGaps(times) {
  const timestamps = times.map(Date.parse);
  const intervals = timestamps.slice(1).map((timestamp, index) => timestamp - timestamps[index]);
  // Not the median, since tuples may arrive in bursts. Of 5 or more intervals, the longest is never the typical one.
  const typicalIndex = Math.floor((intervals.length < 5 ? intervals.length : intervals.length - 1) * 0.9);
  const typicalInterval = intervals.toSorted((a, b) => a - b)[typicalIndex];
  const segments = [[]];
  times.forEach((_time, index) => {
    if (intervals[index - 1] > GAP_THRESHOLD_INTERVALS * Math.max(typicalInterval, 1000)) segments.push([index]);
    else segments.at(-1).push(index);
  });
  return segments;
}

function buildTraces({ name, times, values, lows, highs }, seriesIndex) {
  const color = getThemeColor(`series-${seriesIndex}`);
  const segments = splitAtGaps(times);
  const joinSegments = (mapSegment) => segments.flatMap((segment) => [...mapSegment(segment), null]).slice(0, -1);
  const insertGaps = (list) => joinSegments((segment) => segment.map((index) => list[index]));
  const hasMarkers = times.length <= MAX_POINTS_WITH_MARKERS || segments.some((segment) => segment.length === 1);
  const line = {
    name: escapeMarkup(formatLabel(name)),
    x: insertGaps(times),
    y: insertGaps(values).map(toFiniteNumber),
    mode: hasMarkers ? "lines+markers" : "lines",
    line: { color, width: 2 },
    marker: { size: 4 },
  };
  if (!lows) return [line];
  const traceOutline = (forward, backward) => (segment) => {
    const indexes = segment.filter(
      (index) => toFiniteNumber(lows[index]) !== null && toFiniteNumber(highs[index]) !== null,
    );
    return [...indexes.map((index) => forward[index]), ...indexes.toReversed().map((index) => backward[index])];
  };
  const outline = {
    x: joinSegments(traceOutline(times, times)),
    y: joinSegments(traceOutline(highs, lows)).map(toFiniteNumber),
  };
  const fillcolor = `${color}28`;
  const band = { ...outline, mode: "lines", line: { width: 0 }, hoverinfo: "skip", fill: "toself", fillcolor };
  return [band, line];
}

/** Over a few days Plotly would label hours, which dates do not have. */
function getDateAxisOptions(series) {
  const times = series.flatMap((line) => line.times).sort();
  if (times.some((time) => time.includes("T"))) return {};
  const dayCount = (Date.parse(times.at(-1)) - Date.parse(times[0])) / DAY_MILLISECONDS;
  return { hoverformat: "%Y-%m-%d", ...(dayCount < 10 && { dtick: DAY_MILLISECONDS }) };
}

function buildLayout(series, viewKey, { fromZero }) {
  const axis = { gridcolor: getThemeColor("border"), zeroline: false, automargin: true, ticklabelstandoff: 4 };
  // With `rangemode: "tozero"`, the plot's edge would clip a line at 0.
  const autorangeoptions = fromZero ? { include: 0 } : {};
  return {
    uirevision: viewKey, // Preserves the zoom across data updates.
    margin: { l: 40, r: 12, t: 8, b: 36 },
    paper_bgcolor: getThemeColor("card"),
    plot_bgcolor: getThemeColor("card"),
    font: { color: getThemeColor("muted"), family: "system-ui, sans-serif" },
    hoverlabel: {
      namelength: 80,
      bgcolor: getThemeColor("card"),
      bordercolor: getThemeColor("border"),
      font: { color: getThemeColor("text") },
    },
    hovermode: "x unified",
    showlegend: false,
    xaxis: { ...axis, type: "date", showgrid: false, ...getDateAxisOptions(series) },
    // A raised exponent would need a style attribute, which the content security policy forbids.
    yaxis: { ...axis, type: "linear", fixedrange: true, exponentformat: "e", minexponent: 6, autorangeoptions },
  };
}

function createLegendEntry({ name }, index) {
  const swatch = createElement("i");
  swatch.style.background = `var(--series-${index})`;
  // CSS truncates the prefix only, since long labels often differ at their end.
  const label = formatLabel(name);
  const graphemes = Array.from(new Intl.Segmenter().segment(label), ({ segment }) => segment);
  const splitIndex = graphemes.length > 2 * LABEL_SUFFIX_LENGTH ? -LABEL_SUFFIX_LENGTH : 0;
  const createPart = (start, end) => createElement("span", {}, graphemes.slice(start, end).join(""));
  const parts = [createPart(0, splitIndex), createPart(splitIndex)];
  return createElement("bdi", { title: label, className: name ? "" : "placeholder" }, swatch, parts);
}

// Plotly omits the zone, and trailing fields that are zero.
const toIsoTime = (text) => new Date(text.includes(" ") ? `${text.replace(" ", "T")}Z` : text).toISOString();

export class Chart {
  #plot = createElement("div", { className: "plot", role: "img", hidden: true });
  #legend = createDiv("row legend");
  #signal;
  #lastDrawArguments;
  #onZoom;
  node = createDiv("chart", this.#plot, this.#legend);

  /** `onZoom` receives the `{ since, until }` range that the user selects, or null when the zoom is reset. */
  constructor(signal, onZoom) {
    this.#signal = signal;
    this.#onZoom = onZoom;
    loadPlotly().catch(() => {}); // Preloads during the query. `draw` retries, and reports a failure.
    // Plotly would handle a swipe as a zoom, and block page scrolling. A tap still arrives as mouse events.
    this.node.addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });
    addEventListener("theme", () => this.#lastDrawArguments && this.draw(...this.#lastDrawArguments), { signal });
    signal.addEventListener("abort", () => window.Plotly?.purge(this.#plot));
  }

  /**
   * Each series has `name`, `times` and `values`, and optionally a band of `lows` and `highs`.
   * The zoom is reset when `viewKey` changes.
   */
  async draw(series, caption, viewKey, axisOptions = {}) {
    this.#lastDrawArguments = [series, caption, viewKey, axisOptions];
    const library = series.length ? await loadPlotly() : null;
    if (this.#signal.aborted || this.#lastDrawArguments[0] !== series) return;
    Object.assign(this.#plot, { hidden: !library, ariaLabel: caption });
    patchChildren(this.#legend, series.map(createLegendEntry), createMutedText(caption));
    const config = { displayModeBar: false, responsive: true, showTips: false, doubleClick: "autosize" };
    const isFirstDraw = !this.#plot.on;
    await library?.react(this.#plot, series.flatMap(buildTraces), buildLayout(series, viewKey, axisOptions), config);
    if (isFirstDraw && this.#onZoom) this.#plot.on?.("plotly_relayout", (change) => this.#notifyZoom(change));
  }

  #notifyZoom({ "xaxis.range[0]": since, "xaxis.range[1]": until, "xaxis.autorange": isAutoRange }) {
    if (isAutoRange) this.#onZoom(null);
    else if (since && until) this.#onZoom({ since: toIsoTime(since), until: toIsoTime(until) });
  }
}
