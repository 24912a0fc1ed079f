// Lists producers and consumers from their sites' reports, and any others from the registry's tables.

import { fetchJson, ignoreForbidden, runQuery } from "./api.js";
import { createBadge, createNotice, createTable, createWrappedText } from "./dom.js";
import { createAgeLabel, describeMissingSites, formatDuration } from "./formatting.js";

const STALL_THRESHOLD_SECONDS = 60;
const SEVERITY_BY_STATE = {
  live: "success", running: "success", done: "success",
  unknown: "warning", paused: "warning", waiting: "warning",
  silent: "error", stalled: "error", failing: "error", failed: "error", gap: "error", unreachable: "error",
};
const SEVERITY_ORDER = { error: 0, warning: 1, success: 2, neutral: 3 };

export const getSeverity = (item) => SEVERITY_BY_STATE[item.state] ?? "neutral";
export const getDisplayName = (item) => item.name ?? item.id;
export const stateColumn = { title: "State", renderCell: (item) => createBadge(getSeverity(item), item.state) };
export const isStalled = (item) => item.lag > STALL_THRESHOLD_SECONDS;

/** Return a copy of `items`, sorted by descending severity and then by name. */
export function sortBySeverity(items) {
  const getRank = (item) => SEVERITY_ORDER[getSeverity(item)];
  return items.toSorted((a, b) => getRank(a) - getRank(b) || getDisplayName(a).localeCompare(getDisplayName(b)));
}

// A consumer's lag is the maximum over it and its proxies at other sites. A null lag means a gap, and is the worst.
function mergeProxyConsumers(consumers) {
  const ids = new Set(consumers.map((consumer) => consumer.id));
  const proxiesByParent = Map.groupBy(consumers, (consumer) => consumer.stands_in_for);
  const getWorseLag = (lag, consumer) =>
    lag === null || consumer.lag === null ? null : consumer.lag > (lag ?? -1) ? consumer.lag : lag;
  return consumers
    .filter((consumer) => !ids.has(consumer.stands_in_for))
    .map((consumer) => ({
      ...consumer,
      lag: (proxiesByParent.get(consumer.id) ?? []).reduce(getWorseLag, consumer.lag),
    }));
}

function classifyProducer(producer) {
  // The servlet closes a token's producer between occasional inserts.
  if (producer.state === "closed" && producer.name === `token:${producer.owner}`) return "idle";
  return producer.state === "expired" ? "silent" : producer.state;
}

function classifyConsumer(consumer) {
  // An unnamed consumer that has expired retains no log, and no one will resume it: its client has exited.
  if (consumer.state === "expired" && consumer.name === null) return "expired";
  if (consumer.state === "unreachable") return consumer.state;
  if (consumer.lag === null) return "gap";
  if (consumer.state === "expired") return "silent";
  return isStalled(consumer) ? "stalled" : consumer.state;
}

/** Return the time in milliseconds, or undefined: the registry records changes of state, and not each heartbeat. */
function getLastHeartbeat({ silence, state, age, terminationInterval }) {
  const seconds = silence ?? (state === "expired" ? age + terminationInterval : undefined);
  return seconds === undefined ? undefined : Date.now() - seconds * 1000;
}

/** Caches the previous listing, so that the instances of an unreachable site stay listed. */
export class InstanceLister {
  #cachedInstances = { producers: [], consumers: [] };

  fetchReport(signal) {
    return fetchJson("instances", signal);
  }

  async listProducers(report, signal) {
    const producers = await this.#mergeInstances("producers", report, signal);
    const classified = producers.map((producer) => ({ ...producer, state: classifyProducer(producer) }));
    return sortBySeverity(classified.filter(({ state }) => state !== "closed"));
  }

  async listConsumers(report, signal) {
    const consumers = mergeProxyConsumers(await this.#mergeInstances("consumers", report, signal));
    return sortBySeverity(consumers.map((consumer) => ({ ...consumer, state: classifyConsumer(consumer) })));
  }

  async #mergeInstances(type, report, signal) {
    const sql = `SELECT *, epoch(now()) - epoch(RgmaTimestamp) AS age FROM Rgma${type}
      WHERE state <> 'removed' AND (state <> 'closed' OR name = 'token:' || owner)`;
    const registry = await ignoreForbidden(runQuery({ type: "latest", sql }, signal));
    const isMissing = (instance) => report.missing.includes(instance.servlet);
    const addHeartbeat = (instance) => ({ ...instance, lastHeartbeat: getLastHeartbeat(instance) });
    const instances = [
      ...(registry?.rows ?? []).map(addHeartbeat),
      ...this.#cachedInstances[type].filter(isMissing),
      ...report[type].map(addHeartbeat),
    ];
    // A consumer's proxies have the same id at all sites.
    const entries = instances.map((instance) => [`${instance.id}/${instance.servlet}`, instance]);
    this.#cachedInstances[type] = [...new Map(entries).values()];
    return this.#cachedInstances[type].map((instance) =>
      isMissing(instance) && instance.state !== "closed"
        ? { ...instance, state: "unreachable", lag: undefined }
        : instance,
    );
  }
}

export const createIncompleteNotice = (siteNames) =>
  siteNames.length > 0 && createNotice("warning", describeMissingSites(siteNames));

function renderLastHeartbeat({ lastHeartbeat, state, terminationInterval }) {
  if (lastHeartbeat !== undefined) return createAgeLabel(lastHeartbeat);
  return state === "live" ? `within ${formatDuration(terminationInterval)}` : "–";
}

export function createProducerTable(producers, emptyMessage) {
  const columns = [
    { title: "Producer", renderCell: (producer) => createWrappedText(getDisplayName(producer)) },
    stateColumn,
    { title: "Site", renderCell: (producer) => producer.servlet },
    { title: "Last sign of life (UTC)", renderCell: renderLastHeartbeat },
    {
      title: "Publishes",
      renderCell: (producer) => Object.assign(createWrappedText(producer.tables), { title: producer.declarations }),
    },
  ];
  return createTable(columns, producers, emptyMessage);
}
