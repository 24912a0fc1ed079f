// The overview page: the alarms, then the state of everything that the token may see.

import { createAlarmBanner } from "./alarms.js";
import { fetchJson, ignoreForbidden, isStandbyError, listTables } from "./api.js";
import {
  createCard, createDiv, createElement, createMutedText, createNotice, createTable, createTableLink, createWrappedText,
  patchChildren, startPolling,
} from "./dom.js";
import {
  createAgeLabel, describeMissingSites, formatClockTime, formatCount, formatDuration, formatNumber,
} from "./formatting.js";
import { createGettingStartedCard } from "./getting-started.js";
import {
  createIncompleteNotice, createProducerTable, getDisplayName, getSeverity, InstanceLister, isStalled, sortBySeverity,
  stateColumn,
} from "./instances.js";
import { createSparkline, fetchInsertRates, getLastMinuteRate } from "./rates.js";

const MAX_RATE_QUERIES = 50;
const isUserTable = (table) => !table.name.startsWith("Rgma");
const lagColumn = { title: "Lag", isNumber: true, renderCell: (item) => formatDuration(item.lag) };

async function listRepublishers(signal) {
  const fetchList = async (path) => (await fetchJson(path, signal))[path];
  const lists = await Promise.all(["archivers", "rollups", "watches"].map(fetchList));
  return lists.flat();
}

function classifyRepublishers(republishers, status) {
  // If the grid-wide requests failed, `status` still has the local republishers.
  const convertStatusEntry = ({ type, table: source, error, ...rest }) =>
    ({ ...rest, sort: type, source, last_error: error, site: status.name });
  const classifyRepublisher = (republisher) =>
    republisher.state === "running" && isStalled(republisher) ? { ...republisher, state: "stalled" } : republisher;
  return sortBySeverity((republishers ?? status.republishers.map(convertStatusEntry)).map(classifyRepublisher));
}

async function listSubmissions(signal) {
  const classifySubmission = (submission) =>
    submission.state === "queued" && submission.reason ? { ...submission, state: "waiting" } : submission;
  const submissions = (await fetchJson("submissions", signal)).submissions.reverse().map(classifySubmission);
  return submissions.sort((a, b) => (getSeverity(b) === "error") - (getSeverity(a) === "error"));
}

/** Return the data of each section. It is null if its request failed or was forbidden. */
async function fetchGridState(lister, signal) {
  const status = await fetchJson("status", signal);
  const statusTime = Date.now();
  const pendingReport = lister.fetchReport(signal);
  const pendingSections = {
    sites: ignoreForbidden(fetchJson("sites", signal)).then((reply) => reply?.sites ?? null),
    tables: listTables(signal).then((tables) => tables.sort((a, b) => isUserTable(b) - isUserTable(a))),
    producers: pendingReport.then((report) => lister.listProducers(report, signal)),
    consumers: pendingReport.then((report) => lister.listConsumers(report, signal)),
    republishers: listRepublishers(signal),
    submissions: listSubmissions(signal),
  };
  // A failed request must not hide the other sections, which may show its cause.
  const outcomes = await Promise.allSettled(Object.values(pendingSections));
  signal.throwIfAborted();
  const standby = outcomes.find(({ reason }) => isStandbyError(reason));
  if (standby) throw standby.reason;
  // The report shows an unreachable site immediately. The registry marks it as silent only after a timeout.
  const { missing = [], problems } = await pendingReport.catch(() => ({}));
  const localProblems = status.problems.map((problem) => ({ ...problem, site: status.name }));
  const remoteProblems = (problems ?? []).filter(({ site }) => site !== status.name);
  const grid = {
    status, statusTime, missingSites: missing, problems: [...localProblems, ...remoteProblems], failures: [],
  };
  Object.keys(pendingSections).forEach((section, index) => {
    const { value = null, reason } = outcomes[index];
    if (reason) grid.failures.push(`Cannot list the ${section}: ${reason.message}`);
    grid[section] = value;
  });
  const classifySite = (site) => ({
    ...site,
    state: missing.includes(site.name) ? "unreachable" : site.state,
    lastHeartbeat: site.silence === null ? null : Date.now() - site.silence * 1000,
  });
  grid.sites &&= sortBySeverity(grid.sites.map(classifySite));
  grid.republishers = classifyRepublishers(grid.republishers, status);
  return grid;
}

function createMetrics(grid, rates) {
  const createMetric = (label, value, note) => createDiv(
    "card",
    createMutedText(label),
    createElement("strong", {}, value ?? "–"),
    note && createElement("p", { className: "metric-warning" }, note),
  );
  const formatLiveCount = (items) => {
    const expected = items.filter(({ state }) => state !== "retired" && state !== "idle");
    const liveCount = expected.filter(({ state }) => state === "live").length;
    return `${formatNumber(liveCount)} of ${formatNumber(expected.length)}`;
  };
  const incompleteNote = describeMissingSites(grid.missingSites);
  const baseTables = (grid.tables ?? []).filter(({ type }) => type === "table");
  const tableRates = baseTables.map(({ name }) => rates.get(name)).filter(Boolean);
  const consumers = grid.consumers?.filter(({ state }) => state !== "expired");
  const totalRate = tableRates.length
    ? formatNumber(tableRates.reduce((sum, bucketRates) => sum + getLastMinuteRate(bucketRates), 0))
    : null;
  return createDiv(
    "metrics",
    grid.sites && createMetric("Sites live", formatLiveCount(grid.sites)),
    createMetric("Tuples per second", totalRate, incompleteNote),
    createMetric("Producers live", grid.producers && formatLiveCount(grid.producers), incompleteNote),
    createMetric("Consumers", consumers && formatNumber(consumers.length), incompleteNote),
    createMetric("Tables", grid.tables && formatNumber(grid.tables.filter(isUserTable).length)),
  );
}

function createSiteCard(sites) {
  const columns = [
    { title: "Site", renderCell: (site) => site.name },
    stateColumn,
    { title: "Role", renderCell: (site) => (site.registry ? "registry" : "member") },
    {
      title: "Last heartbeat (UTC)",
      renderCell: ({ lastHeartbeat }) => (lastHeartbeat === null ? "–" : createAgeLabel(lastHeartbeat)),
    },
    { title: "Producers", isNumber: true, renderCell: (site) => site.producers ?? "–" },
  ];
  if (!sites) return createCard("Sites", createMutedText("Listing sites requires the monitor role."));
  return createCard("Sites", createTable(columns, sites, "No sites."));
}

function createTableCard(tables, rates) {
  const createRateRenderer = (render) => (table) => (rates.get(table.name) ? render(rates.get(table.name)) : "–");
  const columns = [
    { title: "Table", renderCell: (table) => createTableLink(table.name) },
    {
      title: "Tuples/s",
      isNumber: true,
      renderCell: createRateRenderer((buckets) => formatNumber(getLastMinuteRate(buckets))),
    },
    { title: "Last 5 minutes", renderCell: createRateRenderer(createSparkline) },
    { title: "History retention", renderCell: (table) => table.history_retention ?? "unlimited" },
  ];
  return createCard("Tables", createTable(columns, tables, "No table has been granted to you.", 1000));
}

function createConsumerCard(consumers, missingSites) {
  const columns = [
    { title: "Consumer", renderCell: (consumer) => createWrappedText(getDisplayName(consumer)) },
    stateColumn,
    lagColumn,
    { title: "Site", renderCell: (consumer) => consumer.servlet },
    { title: "Reads", renderCell: (consumer) => createElement("span", { title: consumer.query }, consumer.tableName) },
  ];
  const table = createTable(columns, consumers, "No consumers.");
  return createCard("Consumers", createIncompleteNotice(missingSites), table);
}

function createRepublisherCard(republishers) {
  const columns = [
    { title: "Name", renderCell: getDisplayName },
    stateColumn,
    lagColumn,
    {
      title: "Lag (vectors)",
      isNumber: true,
      renderCell: (republisher) => (republisher.lag_records === null ? "–" : formatNumber(republisher.lag_records)),
    },
    { title: "Type", renderCell: (republisher) => republisher.sort },
    { title: "Site", renderCell: (republisher) => republisher.site },
    { title: "Reads", renderCell: (republisher) => republisher.source },
  ];
  return createCard("Archivers, roll-ups and watches", createTable(columns, republishers, "None."));
}

function createSubmissionCard(submissions) {
  const sumRowCounts = (rowCounts) => Object.values(rowCounts).reduce((sum, rowCount) => sum + rowCount, 0);
  const describeOutcome = ({ reason, rows }) => reason ?? (rows ? formatCount(sumRowCounts(rows), "row") : "");
  const columns = [
    { title: "Report", renderCell: (submission) => createWrappedText(getDisplayName(submission)) },
    stateColumn,
    { title: "Submitted (UTC)", renderCell: (submission) => submission.submitted.slice(0, 19).replace("T", " ") },
    { title: "Outcome", renderCell: (submission) => createWrappedText(describeOutcome(submission)) },
  ];
  return createCard("Submissions", createTable(columns, submissions, "No submissions."));
}

function isEmpty({ tables, producers, consumers, republishers, submissions }) {
  const lists = [tables?.filter(isUserTable), producers, consumers, republishers, submissions];
  return lists.every((items) => items?.length === 0);
}

function createDetails(grid, rates) {
  const { missingSites, producers } = grid;
  const leftCards = [
    createSiteCard(grid.sites),
    grid.tables && createTableCard(grid.tables, rates),
    grid.submissions && createSubmissionCard(grid.submissions),
  ];
  const rightCards = [
    producers &&
      createCard("Producers", createIncompleteNotice(missingSites), createProducerTable(producers, "No producers.")),
    grid.consumers && createConsumerCard(grid.consumers, missingSites),
    createRepublisherCard(grid.republishers),
  ];
  return [
    createAlarmBanner(grid) ?? createNotice("success", "No problems in the resources that you can access."),
    createMetrics(grid, rates),
    createDiv("columns", createDiv("stack", leftCards), createDiv("stack", rightCards)),
  ];
}

export function createOverviewPage(_parameters, signal, principal) {
  const content = createDiv("stack", createMutedText("Loading…"));
  const [rates, lister] = [new Map(), new InstanceLister()];
  let grid;
  const render = () => {
    const { name, version, uptime } = grid.status;
    const uptimeText = `up ${formatDuration(uptime)}, since ${formatClockTime(grid.statusTime - uptime * 1000)} UTC`;
    const subtitle = createMutedText(`from ${name} · R-GMA ${version} · ${uptimeText}`);
    patchChildren(
      content,
      createDiv("row", createElement("h1", {}, "Overview"), subtitle),
      isEmpty(grid)
        ? [
            createAlarmBanner(grid),
            createGettingStartedCard(principal),
            grid.sites?.length > 1 && createSiteCard(grid.sites),
          ]
        : createDetails(grid, rates),
    );
  };
  // Rates need one query per table, so they are polled separately from the other sections.
  const refreshRates = async () => {
    for (const { name } of (grid.tables ?? []).filter(isUserTable).slice(0, MAX_RATE_QUERIES)) {
      rates.set(name, await fetchInsertRates(name, signal).catch(() => null));
    }
    render();
  };
  let isPollingRates = false;
  const errorContainer = startPolling(content, 3, signal, async () => {
    grid = await fetchGridState(lister, signal);
    render();
    if (!isPollingRates) startPolling(createDiv(""), 5, signal, refreshRates);
    isPollingRates = true;
  });
  return [errorContainer, content];
}
