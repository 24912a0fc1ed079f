// The overview's banner: the problems that the servlets report, then the listed items in an error state.

import { createElement, createNotice } from "./dom.js";
import { formatCount, formatNumber } from "./formatting.js";
import { getDisplayName, getSeverity } from "./instances.js";

// Applies to each type of listed item. Problems that a servlet reports have no card, so all are shown.
const MAX_ALARMS_PER_TYPE = 5;

function describeProblems({ problems, status }) {
  // Every site reports the same silent sites.
  const getKey = ({ type, name }, index) => (type === "site_silent" ? name : index);
  const distinctProblems = [...Map.groupBy(problems, getKey).values()].map(([problem]) => problem);
  return distinctProblems.map(({ type, site = status.name, message }) =>
    site === status.name || type === "site_silent" ? message : `at ${site}, ${message}`,
  );
}

function describeStates(noun, items) {
  const messages = items.filter((item) => getSeverity(item) === "error").map((item) => {
    const verb = { failed: "has", gap: "has a" }[item.state] ?? "is";
    const reason = item.last_error ?? item.reason;
    return `${item.sort ?? noun} ${getDisplayName(item)} ${verb} ${item.state}${reason ? `: ${reason}` : ""}`;
  });
  const omittedCount = messages.length - MAX_ALARMS_PER_TYPE;
  const summary = omittedCount > 0 ? [`and ${formatNumber(omittedCount)} more, in the list of ${noun}s`] : [];
  return { total: messages.length, lines: [...messages.slice(0, MAX_ALARMS_PER_TYPE), ...summary] };
}

/** Return the red banner, or null if there is no alarm. */
export function createAlarmBanner(grid) {
  const isReported = (type, name, site) =>
    grid.problems.some((problem) => problem.type === type && problem.name === name && (!site || problem.site === site));
  const isUnreportedRepublisher = ({ state, name, site }) =>
    state !== "failing" || !isReported("republisher_failing", name, site);
  // A site that is down has one alarm, not one for each of its producers and consumers.
  const isReachable = (instance) => instance.state !== "unreachable";
  const sites = grid.sites ?? grid.missingSites.map((name) => ({ name, state: "unreachable" }));
  const messages = [...grid.failures, ...describeProblems(grid)];
  const groups = [
    { total: messages.length, lines: messages },
    describeStates("site", sites.filter((site) => !isReported("site_silent", site.name))),
    describeStates("republisher", (grid.republishers ?? []).filter(isUnreportedRepublisher)),
    describeStates("producer", (grid.producers ?? []).filter(isReachable)),
    describeStates("consumer", (grid.consumers ?? []).filter(isReachable)),
    describeStates("submission", grid.submissions ?? []),
  ];
  const total = groups.reduce((sum, group) => sum + group.total, 0);
  if (!total) return null;
  const createItem = (line) => createElement("li", {}, line.charAt(0).toUpperCase() + line.slice(1));
  const items = groups.flatMap(({ lines }) => lines).map(createItem);
  const list = createElement("ul", { className: "scrollable" }, items);
  return createNotice("error", formatCount(total, "problem"), list);
}
