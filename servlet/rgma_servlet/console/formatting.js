// Formats values and query results for display.

import { createElement, createNotice, createTable, createWrappedText } from "./dom.js";

export const isNumeric = (column) => /^(integer|bigint|hugeint|double|real|float)$/i.test(column.type);
export const isTimestamp = (column) => /^timestamp$/i.test(column.type);
export const formatNumber = (number) => number.toLocaleString("en", { maximumFractionDigits: number < 10 ? 2 : 0 });
/** Return `number` and `noun`, pluralized: "1 row", "2 rows". */
export const formatCount = (number, noun) => `${formatNumber(number)} ${noun}${number === 1 ? "" : "s"}`;
const serializeBigInt = (_key, value) =>
  typeof value === "bigint" ? JSON.rawJSON?.(String(value)) ?? String(value) : value;
export const formatValue = (value) =>
  typeof value === "object" ? JSON.stringify(value, serializeBigInt) : String(value);

export function formatDuration(seconds) {
  if (seconds === null || seconds === undefined) return "–";
  const units = [[86_400, "d"], [3600, "h"], [60, "min"]];
  const [size, unit] = units.find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.round(seconds / size)}\u00a0${unit}`;
}

/** Format `milliseconds` since the epoch in UTC, without the date if that is today. */
export function formatClockTime(milliseconds) {
  const [date, time] = new Date(milliseconds).toISOString().slice(0, 19).split("T");
  return new Date().toISOString().startsWith(date) ? time : `${date} ${time}`;
}

/** Return an element with the age and the clock time of a timestamp, given in `milliseconds` since the epoch. */
export function createAgeLabel(milliseconds) {
  const age = `${formatDuration(Math.max(Date.now() - milliseconds, 0) / 1000)} ago`;
  const clockTime = createElement("time", { className: "muted" }, formatClockTime(milliseconds));
  return createElement("span", {}, age, " ", clockTime);
}

function renderValue(column, value) {
  if (value === null) return createElement("i", { className: "muted" }, "NULL");
  if (isTimestamp(column)) {
    return createElement("span", { title: value }, value.replace("T", " ").replace(/(\.\d{3})\d*Z$|Z$/, "$1"));
  }
  return isNumeric(column) ? String(value) : createWrappedText(formatValue(value));
}

export function createResultTable(columns, rows, emptyMessage) {
  const tableColumns = columns.map((column) => ({
    title: isTimestamp(column) ? `${column.name} (UTC)` : column.name,
    isNumber: isNumeric(column),
    renderCell: (row) => renderValue(column, row[column.name]),
  }));
  return createTable(tableColumns, rows, emptyMessage);
}

export const describeMissingSites = (names) => names.length > 0 && `Incomplete: no response from ${names.join(", ")}.`;

/** Return the notices for a query result's `missing` sites and `warnings`. */
export function createResultNotices({ missing = [], warnings = [] }) {
  const missingNotice = missing.length && createNotice("error", describeMissingSites(missing));
  return [missingNotice, ...warnings.map((warning) => createNotice("warning", formatValue(warning)))].filter(Boolean);
}
