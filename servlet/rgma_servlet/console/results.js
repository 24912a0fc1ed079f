// Displays a query's result rows with their chart, or the mediator's plan.

import { Chart, groupSeries, MAX_SERIES, toFiniteNumber } from "./chart.js";
import {
  createBadge, createCard, createDiv, createElement, createLabel, createSelect, createTable, createWrappedText,
  patchChildren,
} from "./dom.js";
import { createResultTable, isNumeric, isTimestamp } from "./formatting.js";
import { parseRoute, saveParameters } from "./route.js";

export function createPlanCard(rows) {
  const columns = [
    { title: "Table", renderCell: (step) => step.table },
    { title: "Source", renderCell: (step) => (step.archiver ? `${step.site} (archiver ${step.archiver})` : step.site) },
    {
      title: "Decision",
      renderCell: (step) => (step.chosen ? createBadge("success", "chosen") : createBadge("neutral", "skipped")),
    },
    { title: "Reason", renderCell: (step) => createWrappedText(step.reason) },
    { title: "Executes", renderCell: (step) => createElement("code", { className: "wrapped-text" }, step.runs) },
  ];
  return createCard("Plan", createTable(columns, rows, "No site is queried."));
}

const MAX_CHART_ROWS = 10_000;
// In the URL, where an absent `by` selects the first text column.
const NO_SPLIT = "(nothing)";

/** Rows with equal times, such as those of a site's hosts, become one point: their mean, with a min-max band. */
function buildLine(points, column) {
  const pointsByTime = [...Map.groupBy(points, (point) => point.time)];
  const valueGroups = pointsByTime.map(([_time, group]) =>
    group.map((point) => toFiniteNumber(point.row[column])).filter((value) => value !== null),
  );
  const aggregateGroups = (aggregate) => valueGroups.map((values) => (values.length ? aggregate(values) : null));
  const buildBand = () => ({
    lows: aggregateGroups((values) => Math.min(...values)),
    highs: aggregateGroups((values) => Math.max(...values)),
  });
  return {
    times: pointsByTime.map(([time]) => time),
    values: aggregateGroups((values) => values.reduce((sum, value) => sum + value) / values.length),
    ...(pointsByTime.length < points.length && buildBand()),
  };
}

export class ResultView {
  #tableContainer = createDiv("container");
  #points = [];
  #isTruncated = false;
  #timeColumnName;
  #columns;
  #isStream;
  #drawChart = async () => {};

  constructor(columns, isStream, signal) {
    this.#columns = columns;
    this.#isStream = isStream;
    const timeColumn = columns.find(({ name }) => name === "RgmaTimestamp") ?? columns.find(isTimestamp);
    const dateColumn = isStream ? undefined : columns.find(({ type }) => type === "date");
    this.#timeColumnName = (timeColumn ?? dateColumn)?.name;
    const isChartable = columns.some(isNumeric) && (isStream || this.#timeColumnName);
    this.nodes = [isChartable && this.#createChartCard(signal), createCard("Rows", this.#tableContainer)]
      .filter(Boolean);
  }

  /** Add `rows` to the chart of the next `render`. Sites replay sequentially, so rows may arrive out of time order. */
  addChartRows(rows) {
    const arrivalTime = new Date().toISOString();
    for (const row of rows) {
      const time = this.#timeColumnName ? row[this.#timeColumnName] : arrivalTime;
      if (time) this.#points.push({ row, time, timestamp: Date.parse(time) });
    }
    if (this.#points.length > 2 * MAX_CHART_ROWS) this.#truncatePoints();
  }

  #truncatePoints() {
    this.#isTruncated ||= this.#points.length > MAX_CHART_ROWS;
    this.#points = this.#points.sort((a, b) => a.timestamp - b.timestamp).slice(-MAX_CHART_ROWS);
  }

  render(rows) {
    const emptyMessage = this.#isStream ? "Waiting for tuples…" : "No rows.";
    const orderedRows = this.#isStream ? rows.toReversed() : rows;
    patchChildren(this.#tableContainer, createResultTable(this.#columns, orderedRows, emptyMessage));
    return this.#drawChart();
  }

  #createChartCard(signal) {
    const getColumnOptions = (predicate) => this.#columns.filter(predicate).map(({ name }) => [name, name]);
    const labelOptions = getColumnOptions((column) => column.type === "text");
    const applyChoices = () => {
      saveParameters({ value: valueSelect.value, by: splitSelect.value || NO_SPLIT });
      this.#drawChart();
    };
    const { parameters } = parseRoute();
    const savedSplit = parameters.get("by") === NO_SPLIT ? "" : parameters.get("by");
    const valueSelect = createSelect(getColumnOptions(isNumeric), applyChoices, parameters.get("value"));
    const splitSelect = createSelect([...labelOptions, ["", "none"]], applyChoices, savedSplit);
    const chart = new Chart(signal);
    this.#drawChart = () => {
      this.#truncatePoints();
      const points = this.#points.filter(({ row }) => row[valueSelect.value] !== null);
      const groups = groupSeries(points, ({ row }) => (splitSelect.value ? row[splitSelect.value] : ""));
      const buildSeries = ([label, seriesPoints]) => ({
        name: splitSelect.value ? label : valueSelect.value,
        ...buildLine(seriesPoints, valueSelect.value),
      });
      const lines = groups.slice(0, MAX_SERIES).map(buildSeries);
      const caption = [
        `${valueSelect.value} by ${this.#timeColumnName ?? "arrival time"}, in UTC.`,
        lines.some((line) => line.lows) && "Mean and range of the rows that share a time.",
        groups.length > lines.length && `The first ${lines.length} of ${groups.length} lines.`,
        this.#isTruncated && `The newest ${MAX_CHART_ROWS.toLocaleString("en")} rows.`,
      ];
      return chart.draw(lines, caption.filter(Boolean).join(" "), `${valueSelect.value}/${splitSelect.value}`);
    };
    const controls = createDiv("row", createLabel("Value", valueSelect), createLabel("Split by", splitSelect));
    return createCard("Chart", controls, chart.node);
  }
}
