// The page of one table: its history chart, latest tuples, columns and producers.

import { describeTable, quoteIdentifier, runQuery } from "./api.js";
import {
  createBadge, createCard, createDiv, createElement, createMutedText, createTable, patchChildren, startPolling,
} from "./dom.js";
import { createResultNotices, createResultTable, formatDuration } from "./formatting.js";
import { createHistoryChartCard } from "./history-chart.js";
import { createIncompleteNotice, createProducerTable, InstanceLister } from "./instances.js";
import { formatRoute } from "./route.js";

const MAX_DISPLAYED_TUPLES = 100;

function createColumnCard({ columns, key }) {
  const tableColumns = [
    { title: "Column", renderCell: (column) => column.name },
    {
      title: "Type",
      renderCell: (column) =>
        createElement("code", {}, column.length ? `${column.type}(${column.length})` : column.type),
    },
    {
      title: "Constraint",
      renderCell: (column) =>
        key.includes(column.name) ? createBadge("neutral", "key") : column.required ? "required" : "",
    },
  ];
  return createCard("Columns", createTable(tableColumns, columns, "None.", Infinity));
}

function createPollingCard(title, signal, render) {
  const content = createDiv("stack", createMutedText("Loading…"));
  const errorContainer = startPolling(content, 5, signal, async () => patchChildren(content, await render()));
  return createCard(title, errorContainer, content);
}

export async function createTablePage(parameters, signal) {
  const definition = await describeTable(parameters.get("name") ?? "", signal);
  const { name, key, owner, history_retention: retention } = definition;
  const order = ["RgmaTimestamp DESC", ...key.map(quoteIdentifier)].join(", ");
  const sql = `SELECT * FROM ${quoteIdentifier(name)} ORDER BY ${order} LIMIT ${MAX_DISPLAYED_TUPLES}`;
  const latestRequest = { type: key.length ? "latest" : "history", sql };
  const properties = [
    key.length ? `key ${key.join(", ")}` : "no key",
    owner && `owner ${owner}`,
    retention && `history retention ${formatDuration(retention)}`,
  ];
  const renderTuples = async () => {
    const result = await runQuery(latestRequest, signal);
    const truncationNote = result.rows.length === MAX_DISPLAYED_TUPLES &&
      createMutedText(`Showing the newest ${MAX_DISPLAYED_TUPLES} tuples.`);
    const table = createResultTable(result.columns, result.rows, "No tuples.");
    return [...createResultNotices(result), table, truncationNote];
  };
  const lister = new InstanceLister();
  const renderProducers = async () => {
    const report = await lister.fetchReport(signal);
    const producers = (await lister.listProducers(report, signal))
      .filter(({ tables }) => tables.split(", ").includes(name));
    const table = createProducerTable(producers, "No open producers that you can access.");
    return [createIncompleteNotice(report.missing), table];
  };
  return [
    createDiv(
      "row",
      createElement("h1", {}, name),
      createMutedText(properties.filter(Boolean).join(" · ")),
      createElement("a", { href: formatRoute("/query", latestRequest) }, "Query this table"),
    ),
    createHistoryChartCard(definition, parameters, signal),
    createPollingCard("Latest tuples", signal, renderTuples),
    createDiv("columns", createColumnCard(definition), createPollingCard("Published by", signal, renderProducers)),
  ];
}
