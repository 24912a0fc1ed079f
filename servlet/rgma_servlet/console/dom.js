// DOM builders and in-place updates. A string always becomes a text node, never markup.

import { isStandbyError, sleep } from "./api.js";
import { formatRoute } from "./route.js";

/** A property such as `onkeydown` is added as a listener, whose return value cannot cancel the event. */
export function createElement(tag, properties = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(properties)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node[name] = value;
  }
  node.append(...children.flat().filter((child) => child !== null && child !== undefined && child !== false));
  return node;
}

export const createDiv = (className, ...children) => createElement("div", { className }, ...children);
export const createMutedText = (text) => createElement("p", { className: "muted" }, text);
export const createWrappedText = (text) => createElement("span", { className: "wrapped-text" }, text);
export const createBadge = (severity, text) => createElement("span", { className: `badge ${severity}` }, text);
export const createButton = (text, onclick) => createElement("button", { type: "button", onclick }, text);
export const createLabel = (text, control) =>
  createElement("label", {}, text, Object.assign(control, { ariaLabel: text }));
export const createTableLink = (name) => createElement("a", { href: formatRoute("/table", { name }) }, name);

/** `severity` is the CSS class: success, info, warning or error. */
export function createNotice(severity, ...children) {
  const role = severity === "error" ? "alert" : "status";
  return createElement("div", { className: `notice ${severity}`, role }, ...children);
}

const stripFinalPunctuation = (message) => message.replace(/[.?]$/, "");

export function createStandbyNotice(error, suffix = "") {
  return createNotice("info", `Waiting: ${stripFinalPunctuation(error.message)}. Retrying.${suffix}`);
}

export function createCard(title, ...children) {
  return createElement("section", { className: "card", ariaLabel: title }, createElement("h2", {}, title), ...children);
}

/** `options` are pairs of a value and its label. The first is selected unless one has `initialValue`. */
export function createSelect(options, onchange, initialValue) {
  const createOption = ([value, text]) =>
    createElement("option", { value, defaultSelected: value === initialValue }, text);
  return createElement("select", { onchange }, options.map(createOption));
}

/** Each column has a `title`, a `renderCell(row)` function, and optionally `isNumber`. */
export function createTable(columns, rows, emptyMessage, maxRows = 200) {
  if (!rows.length) return createMutedText(emptyMessage);
  const getAlignment = (column) => ({ className: column.isNumber ? "number" : "" });
  const createHeaderCell = (column) => createElement("th", { scope: "col", ...getAlignment(column) }, column.title);
  const createCell = (column, row) => createElement("td", getAlignment(column), column.renderCell(row));
  const headerRow = createElement("tr", {}, columns.map(createHeaderCell));
  const createRow = (row) => createElement("tr", {}, columns.map((column) => createCell(column, row)));
  const body = createElement("tbody", {}, rows.slice(0, maxRows).map(createRow));
  return createElement(
    "div",
    { className: "scrollable", tabIndex: 0 },
    createElement("table", {}, createElement("thead", {}, headerRow), body),
    rows.length > maxRows && createMutedText(`Showing ${maxRows} of ${rows.length.toLocaleString("en")} rows.`),
  );
}

/** Set the children of `parent` to `nodes`. Unchanged nodes are reused, preserving focus, selection and scrolling. */
export function patchChildren(parent, ...nodes) {
  const newNodes = nodes.flat().filter(Boolean);
  newNodes.forEach((node, index) => {
    const oldNode = parent.childNodes[index];
    if (!oldNode) parent.append(node);
    else if (oldNode.isEqualNode(node)) return;
    else if (oldNode.hasChildNodes() && oldNode.cloneNode().isEqualNode(node.cloneNode())) {
      patchChildren(oldNode, ...node.childNodes);
    } else oldNode.replaceWith(node);
  });
  while (parent.childNodes.length > newNodes.length) parent.lastChild.remove();
}

/**
 * Call `refresh` every `intervalSeconds`, or less often if it is slow, until `signal` aborts.
 * While it fails, `content` is marked as stale. Return the element that displays the error.
 */
export function startPolling(content, intervalSeconds, signal, refresh) {
  const errorContainer = createDiv("container");
  (async () => {
    let lastRefreshTime;
    while (!signal.aborted) {
      const startTime = performance.now();
      try {
        await refresh();
        lastRefreshTime = new Date().toISOString().slice(11, 19);
        patchChildren(errorContainer);
      } catch (error) {
        if (signal.aborted) return;
        const staleNote = lastRefreshTime ? ` Last updated at ${lastRefreshTime} UTC.` : "";
        const message = `Cannot update: ${stripFinalPunctuation(error.message)}.${staleNote}`;
        const notice = isStandbyError(error) ? createStandbyNotice(error, staleNote) : createNotice("error", message);
        patchChildren(errorContainer, notice);
      }
      content.classList.toggle("stale", errorContainer.hasChildNodes());
      await sleep(Math.max(intervalSeconds * 1000, Math.min(5 * (performance.now() - startTime), 60_000)), signal);
    }
  })();
  return errorContainer;
}
