// Writes rows as `rgma query --format spreadsheet` does.

import { createElement } from "./dom.js";
import { formatValue } from "./formatting.js";

// A spreadsheet would run text that starts like a formula, also after another delimiter than the comma.
const BEFORE_FORMULA = /(?:^|(?<=[;\t\r\n]))(?=(?:[^\S\t\r\n]|")*[-=+@－＝＋＠])|^(?=[\t\r\n])/g;
// It would also rewrite what looks like a number or a date, unless that is a short and plain integer.
const BEFORE_NUMBER = /^(?!(?:0|[1-9]\d{0,14})$)(?= *[.,]?\d[\d.,:/eE%+ -]*$)/;
const NON_FINITE_FLOATS = { NaN: "nan", Infinity: "inf", "-Infinity": "-inf" };

function escapeText(text) {
  const escaped = text.replace(BEFORE_FORMULA, "'").replace(BEFORE_NUMBER, "'");
  return /^$|[,"\r\n]/.test(escaped) ? `"${escaped.replaceAll('"', '""')}"` : escaped;
}

/** Format as Python's `repr` does, so that `rgma insert --create` infers DOUBLE for 1.0. */
function formatFloat(value) {
  if (typeof value === "string") return NON_FINITE_FLOATS[value];
  const magnitude = Math.abs(value);
  if (magnitude >= 1e16 || (magnitude && magnitude < 1e-4)) {
    return value.toExponential().replace(/(?<=e[-+])\d$/, "0$&");
  }
  return Number.isInteger(value) ? `${Object.is(value, -0) ? "-0" : value}.0` : String(value);
}

function formatField({ type }, value) {
  if (value === null) return "";
  if (type === "double" || type === "interval") return formatFloat(value);
  return type === "text" || type === "list" ? escapeText(formatValue(value)) : String(value);
}

/** Download `rows`, which are objects keyed by column name, as the file rgma.csv. */
export function downloadCsv(columns, rows) {
  const header = columns.map((column) => escapeText(column.name));
  const records = rows.map((row) => columns.map((column) => formatField(column, row[column.name])));
  // `rgma insert` reads an unquoted row of the column names as the header of a concatenated file.
  const sortedHeader = String(header.toSorted());
  for (const fields of records) {
    if (!fields[0].startsWith('"') && String(fields.toSorted()) === sortedHeader) fields[0] = `"${fields[0]}"`;
  }
  const lines = [header, ...records].map((fields) => `${fields.join(",")}\n`);
  // Without the byte order mark, Excel does not read UTF-8.
  const href = URL.createObjectURL(new Blob(["\ufeff", lines.join("")], { type: "text/csv" }));
  createElement("a", { href, download: "rgma.csv" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
