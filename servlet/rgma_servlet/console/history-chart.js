// A table's history chart. The servlet aggregates the tuples into time buckets, a few hundred per line.

import { quoteIdentifier, runQuery } from "./api.js";
import { Chart, groupSeries, MAX_SERIES } from "./chart.js";
import { createButton, createCard, createDiv, createLabel, createSelect, patchChildren, startPolling } from "./dom.js";
import { createResultNotices, formatCount, formatDuration, isNumeric } from "./formatting.js";
import { saveParameters } from "./route.js";

const MAX_POINTS = 400;
const BUCKET_WIDTHS_SECONDS = [1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 10_800, 21_600, 43_200, 86_400];
const RANGE_OPTIONS = [["15m", "15 minutes"], ["1h", "1 hour"], ["24h", "24 hours"], ["7d", "7 days"], ["all", "all"]];
// A pseudo-column name. The prefix Rgma is reserved, so it cannot collide with a real column.
const TUPLE_COUNT = "RgmaTupleCount";
const MIN_INTERVAL_COUNT = 5;

const roundUpWidth = (seconds) =>
  BUCKET_WIDTHS_SECONDS.find((width) => seconds <= width) ?? Math.ceil(seconds / 86_400) * 86_400;
const parseEpochSeconds = (text) => Date.parse(text) / 1000;

/** Return the lower quartile of the seconds between the buckets that have tuples, or 0 if they are too few. */
function estimatePublishingInterval(rows) {
  const times = [...new Set(rows.map((row) => row.x))].map(parseEpochSeconds);
  const intervals = times.slice(1).map((time, index) => time - times[index]).sort((a, b) => a - b);
  return intervals.length < MIN_INTERVAL_COUNT ? 0 : intervals[Math.floor(intervals.length / 4)];
}

/** Return the start of each bucket in `rows`, and of each empty one that lies completely from `start` to `end`. */
function listBuckets(rows, width, start, end) {
  const [first, last] = [rows[0], rows.at(-1)].map((row) => parseEpochSeconds(row.x));
  const leadingCount = Math.max(Math.floor((first - start) / width), 0);
  const length = leadingCount + Math.max((last - first) / width + 1, Math.floor((end - first) / width));
  return Array.from({ length }, (_element, index) => first + (index - leadingCount) * width);
}

function buildCountLine(rows, buckets) {
  const counts = new Map(rows.map((row) => [parseEpochSeconds(row.x), row.y]));
  return {
    times: buckets.map((time) => new Date(time * 1000).toISOString()),
    values: buckets.map((time) => counts.get(time) ?? 0),
  };
}

function buildMeanLine(rows, hasBand) {
  const getColumn = (name) => rows.map((row) => row[name]);
  const band = hasBand && { lows: getColumn("low"), highs: getColumn("high") };
  return { times: getColumn("x"), values: getColumn("y"), ...band };
}

async function fetchLines(name, { value, by, range }, signal) {
  const isCount = value === TUPLE_COUNT;
  const [column, series] = [quoteIdentifier(value), by ? `CAST(${quoteIdentifier(by)} AS TEXT)` : "''"];
  const source = `${quoteIdentifier(name)} WHERE ${isCount ? "true" : `${column} IS NOT NULL`}`;
  const queryHistory = (sql, params) => runQuery({ type: "history", sql, params, ...range }, signal);
  const summary = await queryHistory(`SELECT ${series} AS series, count(*) AS total,
    epoch(min(RgmaTimestamp)) AS earliest, epoch(max(RgmaTimestamp)) AS newest, epoch(now()) AS now FROM ${source}
    GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT ${MAX_SERIES + 1}`);
  const topSeries = summary.rows.slice(0, MAX_SERIES);
  const noun = isCount ? "tuple" : "value";
  const emptyChart = { result: summary, lines: [], caption: `No ${noun}s in this range.` };
  if (!topSeries.length) return emptyChart;

  // A count also covers the end of the range, and the start of a zoom, where an outage may be.
  let start = Math.min(...topSeries.map((row) => row.earliest));
  let end = Math.max(...topSeries.map((row) => row.newest));
  const [{ now }] = topSeries;
  if (isCount && range.until) start = Math.min(start, parseEpochSeconds(range.since) || start);
  if (isCount && range.since) end = Math.max(end, Math.min(parseEpochSeconds(range.until) || now, now));

  const isTruncated = summary.rows.length > topSeries.length;
  const labels = topSeries.map((row) => row.series);
  const filter = isTruncated ? `AND coalesce(${series} IN (?), ${series} IS NULL AND ${labels.includes(null)})` : "";
  const aggregates = isCount
    ? "count(*) AS y"
    : `avg(${column}) AS y, min(${column}) AS low, max(${column}) AS high`;
  const fetchBuckets = (seconds) => queryHistory(
    `SELECT time_bucket(INTERVAL '${seconds} seconds', RgmaTimestamp) AS x, ${series} AS series, ${aggregates}
    FROM ${source} ${filter} GROUP BY 1, 2 ORDER BY 1`,
    isTruncated ? [labels.filter((label) => label !== null)] : undefined,
  );
  let width = roundUpWidth((end - start) / MAX_POINTS);
  let result = await fetchBuckets(width);
  // In buckets shorter than the publishing interval, a healthy count would alternate with 0.
  const interval = isCount ? estimatePublishingInterval(result.rows) : 0;
  if (interval > width) result = await fetchBuckets((width = roundUpWidth(interval)));
  if (!result.rows.length) return { ...emptyChart, result };

  const hasBand = !isCount && !by;
  const buckets = isCount && listBuckets(result.rows, width, start, end);
  const lines = groupSeries(result.rows, (row) => row.series).map(([label, rows]) => ({
    name: by ? label : isCount ? "tuples" : value,
    ...(isCount ? buildCountLine(rows, buckets) : buildMeanLine(rows, hasBand)),
  }));
  const total = formatCount(topSeries.reduce((sum, row) => sum + row.total, 0), noun);
  const aggregateName = hasBand ? "Mean and range" : isCount ? "Count" : "Mean";
  const scope = isTruncated ? `, for the ${MAX_SERIES} most frequent values of ${by}` : "";
  const caption = `${aggregateName} of ${total} in buckets of ${formatDuration(width)}${scope}. Times are UTC.`;
  return { result, lines, caption };
}

/** `parameters` are the URL's, and restore the selected value, split, range and zoom. */
export function createHistoryChartCard({ name, columns, key }, parameters, pageSignal) {
  const toOptions = (subset) => subset.map((column) => [column.name, column.name]);
  const valueColumns = columns.filter((column) => isNumeric(column) && !key.includes(column.name));
  const labelColumns = columns.filter((column) => key.includes(column.name) || /char|text|bool/i.test(column.type));
  const saved = Object.fromEntries(parameters);
  const valueOptions = [...toOptions(valueColumns), [TUPLE_COUNT, "number of tuples"]];
  const valueSelect = createSelect(valueOptions, applyChoices, saved.value);
  const splitSelect = createSelect([["", "none"], ...toOptions(labelColumns)], applyChoices, saved.by);
  const rangeSelect = createSelect(RANGE_OPTIONS, () => zoomTo(null), saved.range ?? "24h");
  const chart = new Chart(pageSignal, zoomTo);
  const zoomOutButton = createButton("Zoom out", () => zoomTo(null));
  const [errorContainer, noticeContainer] = [createDiv("container"), createDiv("stack")];
  let pollingController;
  let zoom = saved.since && saved.until ? { since: saved.since, until: saved.until } : null;
  let canWidenRange = !saved.range && !zoom;

  // The zoomed range is queried again, with narrower buckets.
  function zoomTo(zoomRange) {
    zoom = zoomRange;
    applyChoices();
  }

  function applyChoices() {
    canWidenRange = false;
    saveParameters({
      value: valueSelect.value, by: splitSelect.value, range: rangeSelect.value, since: zoom?.since, until: zoom?.until,
    });
    restartPolling();
  }

  function restartPolling() {
    zoomOutButton.hidden = !zoom;
    pollingController?.abort();
    pollingController = new AbortController();
    const signal = AbortSignal.any([pageSignal, pollingController.signal]);
    const refresh = async () => {
      const bounds = zoom ?? (rangeSelect.value === "all" ? {} : { since: rangeSelect.value });
      const view = { value: valueSelect.value, by: splitSelect.value, range: bounds };
      const { result, lines, caption } = await fetchLines(name, view, signal);
      const shouldWidenRange = canWidenRange && !lines.length;
      canWidenRange = false;
      if (shouldWidenRange) {
        rangeSelect.value = "all";
        return refresh();
      }
      patchChildren(noticeContainer, createResultNotices(result));
      await chart.draw(lines, caption, JSON.stringify(view), { fromZero: view.value === TUPLE_COUNT });
    };
    errorContainer.replaceChildren(startPolling(chart.node, 5, signal, refresh));
  }

  restartPolling();
  const controls = createDiv(
    "row",
    createLabel("Value", valueSelect),
    createLabel("Split by", splitSelect),
    createLabel("Range", rangeSelect),
    zoomOutButton,
  );
  return createCard("Over time", controls, errorContainer, noticeContainer, chart.node);
}
