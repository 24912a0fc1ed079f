// Insert rates of a table, computed from the history rows that the token may read.

import { ignoreForbidden, quoteIdentifier, runQuery } from "./api.js";

const BUCKET_SECONDS = 10;
const BUCKET_COUNT = 30;
const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

/** Return the tuples per second in each bucket of the last 5 minutes, oldest first, or null if reading is forbidden. */
export async function fetchInsertRates(name, signal) {
  const sql = `SELECT floor((epoch(now()) - epoch(RgmaInsertTime)) / ${BUCKET_SECONDS}) AS bucket,
    count(*) AS tuples FROM ${quoteIdentifier(name)}
    WHERE RgmaInsertTime > now() - INTERVAL '${BUCKET_SECONDS * BUCKET_COUNT} seconds' GROUP BY 1`;
  const result = await ignoreForbidden(runQuery({ type: "history", sql }, signal));
  if (!result) return null;
  const rates = Array(BUCKET_COUNT).fill(0);
  for (const { bucket, tuples } of result.rows) {
    if (bucket < BUCKET_COUNT) rates[BUCKET_COUNT - 1 - Math.max(bucket, 0)] += tuples / BUCKET_SECONDS;
  }
  return rates;
}

export function getLastMinuteRate(rates) {
  const recentRates = rates.slice(-60 / BUCKET_SECONDS);
  return recentRates.reduce((sum, rate) => sum + rate) / recentRates.length;
}

export function createSparkline(rates) {
  const [svg, line] = ["svg", "polyline"].map((tag) => document.createElementNS(SVG_NAMESPACE, tag));
  const maxRate = Math.max(...rates) || 1;
  const points = rates.map((rate, bucket) => `${1 + bucket * 4},${19 - (18 * rate) / maxRate}`);
  line.setAttribute("points", points.join(" "));
  svg.classList.add("sparkline");
  svg.ariaHidden = "true";
  svg.append(line);
  return svg;
}
