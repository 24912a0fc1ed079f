// The query page. It uses only /v1/query, which is read-only, so a shared link is safe to run immediately.

import { isStandbyError, runQuery, sleep, streamQuery } from "./api.js";
import { downloadCsv } from "./csv.js";
import {
  createBadge, createButton, createDiv, createElement, createLabel, createMutedText, createNotice, createSelect,
  createStandbyNotice, patchChildren,
} from "./dom.js";
import { hasSqlPosition, locateError } from "./error-location.js";
import { createResultNotices, formatCount, formatNumber } from "./formatting.js";
import { createPlanCard, ResultView } from "./results.js";
import { formatRoute, parseRoute, saveParameters } from "./route.js";

const MAX_RESULT_ROWS = 100_000;
const MAX_STREAM_ROWS = 10_000;
const REDRAW_INTERVAL_MILLISECONDS = 500;
const RETRY_DELAY_MILLISECONDS = 2000;
// Browsers limit how often a page may change its URL.
const DRAFT_DELAY_MILLISECONDS = 300;
const QUERY_TYPES = ["latest", "history", "continuous"];

class QueryPage {
  #sqlInput = createElement("textarea", {
    rows: 5,
    ariaLabel: "SQL",
    spellcheck: false,
    required: true,
    placeholder: "SELECT site, avg(load1) FROM HostLoad GROUP BY site",
    onkeydown: (event) => {
      if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
      event.preventDefault();
      this.#form.requestSubmit();
    },
  });
  #typeSelect = createSelect(QUERY_TYPES.map((type) => [type, type]), null);
  #sinceInput = createElement("input", { size: 9, placeholder: "e.g. 1h" });
  #stopButton = Object.assign(createButton("Stop", () => this.#stopQuery()), { disabled: true });
  #downloadButton = Object.assign(createButton("Download CSV"), { disabled: true });
  #statusBar = createElement("div", { className: "row", id: "state" });
  #sharePanel = createElement("div", { className: "container", role: "status" });
  #notices = createDiv("stack");
  #output = createDiv("stack");
  #form;
  #pageSignal;
  #requestController;
  #resultController;
  #draftTimer;

  constructor(parameters, signal) {
    this.#pageSignal = signal;
    this.#sqlInput.value = parameters.get("sql") ?? "";
    this.#sinceInput.value = parameters.get("since") ?? "";
    this.#typeSelect.value = QUERY_TYPES.includes(parameters.get("type")) ? parameters.get("type") : QUERY_TYPES[0];
    const onsubmit = (event) => {
      event.preventDefault();
      this.#submitQuery();
    };
    const controls = createDiv(
      "row",
      createLabel("Type", this.#typeSelect),
      createLabel("Since", this.#sinceInput),
      createElement("button", { className: "primary", title: "Ctrl+Enter" }, "Run"),
      this.#stopButton,
      createButton("Plan", () => this.#form.reportValidity() && this.#startRequest(this.#showPlan)),
      createButton("Share", () => this.#shareLink()),
      this.#downloadButton,
    );
    const oninput = () => {
      this.#draftTimer ??= setTimeout(() => this.#saveRequest(true), DRAFT_DELAY_MILLISECONDS);
    };
    const onfocusout = () => this.#draftTimer && this.#saveRequest(true);
    const formProperties = { className: "card stack", onsubmit, oninput, onfocusout };
    this.#form = createElement("form", formProperties, this.#sqlInput, controls, this.#sharePanel);
    const heading = createDiv("row", createElement("h1", {}, "Query"), this.#statusBar);
    this.nodes = [heading, this.#form, this.#notices, this.#output];
    if (this.#sqlInput.value && !parameters.has("draft")) this.#executeQuery();
  }

  #getRequest() {
    const since = this.#sinceInput.value.trim();
    return { type: this.#typeSelect.value, sql: this.#sqlInput.value, ...(since && { since }) };
  }

  /** A query that was run keeps its history entry. A draft's entry is overwritten, and opening it runs nothing. */
  #saveRequest(isDraft) {
    clearTimeout(this.#draftTimer);
    this.#draftTimer = undefined;
    const { path, parameters } = parseRoute();
    if (this.#pageSignal.aborted || path !== "/query") return;
    const request = { since: "", ...this.#getRequest() };
    const isChanged = Object.entries(request).some(([name, value]) => value !== (parameters.get(name) ?? ""));
    const push = isChanged && parameters.has("sql") && !parameters.has("draft");
    if (isChanged || !isDraft) saveParameters({ ...request, draft: isDraft && "1" }, { push });
  }

  #buildLink() {
    const { value, by } = Object.fromEntries(parseRoute().parameters);
    return `${location.origin}${location.pathname}${formatRoute("/query", { ...this.#getRequest(), value, by })}`;
  }

  async #shareLink() {
    const link = createElement("input", { readOnly: true, size: 80, value: this.#buildLink() });
    this.#sharePanel.replaceChildren(createDiv("row", createLabel("Link", link)));
    link.select();
    // Over plain HTTP the Clipboard API is unavailable, so the user copies the selected link.
    const isCopied = await navigator.clipboard?.writeText(link.value).then(() => true, () => false);
    link.parentNode.after(createMutedText(`${isCopied ? "Copied. " : ""}The link contains no token.`));
  }

  #submitQuery() {
    this.#saveRequest(false);
    this.#executeQuery();
  }

  #executeQuery() {
    this.#startRequest(this.#typeSelect.value === "continuous" ? this.#showStream : this.#showResult);
  }

  #stopQuery() {
    this.#requestController.abort();
    this.#stopButton.disabled = true;
    patchChildren(this.#statusBar, createBadge("neutral", "stopped"));
  }

  // The Stop button aborts only `requestSignal`, so that the chart remains until the next query.
  async #startRequest(operation) {
    this.#resultController?.abort();
    [this.#requestController, this.#resultController] = [new AbortController(), new AbortController()];
    const resultSignal = AbortSignal.any([this.#pageSignal, this.#resultController.signal]);
    const requestSignal = AbortSignal.any([resultSignal, this.#requestController.signal]);
    const request = this.#getRequest();
    for (const container of [this.#notices, this.#output, this.#sharePanel]) container.replaceChildren();
    [this.#stopButton.disabled, this.#downloadButton.disabled] = [false, true];
    patchChildren(this.#statusBar, createBadge("neutral", "running"));
    try {
      await this.#retryWhileStandby(() => operation.call(this, request, requestSignal, resultSignal), requestSignal);
    } catch (error) {
      if (!requestSignal.aborted) await this.#showError(request.sql, error, requestSignal);
    }
    if (requestSignal.aborted) return;
    this.#requestController.abort();
    this.#stopButton.disabled = true;
  }

  async #retryWhileStandby(operation, requestSignal) {
    while (!requestSignal.aborted) {
      try {
        return await operation();
      } catch (error) {
        if (!isStandbyError(error)) throw error;
        patchChildren(this.#statusBar, createBadge("info", "waiting"));
        patchChildren(this.#notices, createStandbyNotice(error));
      }
      await sleep(RETRY_DELAY_MILLISECONDS, requestSignal);
    }
  }

  async #showError(sql, error, requestSignal) {
    const span = await locateError(sql, error, requestSignal);
    if (requestSignal.aborted) return;
    const highlight = span && createElement("mark", {}, sql.slice(...span));
    const excerpt = span && createElement("pre", {}, sql.slice(0, span[0]), highlight, sql.slice(span[1]));
    patchChildren(this.#statusBar, createBadge("error", "failed"));
    patchChildren(this.#notices, createNotice("error", error.message, excerpt));
    if (span && this.#sqlInput.value === sql) {
      this.#sqlInput.focus();
      this.#sqlInput.setSelectionRange(...span);
    }
  }

  #createResultView(columns, rows, isStream, resultSignal) {
    const resultView = new ResultView(columns, isStream, resultSignal);
    this.#output.replaceChildren(...resultView.nodes);
    Object.assign(this.#downloadButton, { disabled: false, onclick: () => downloadCsv(columns, rows) });
    return resultView;
  }

  async #showPlan(request, requestSignal) {
    const plan = runQuery({ ...request, sql: `EXPLAIN ${request.type} ${request.sql}` }, requestSignal);
    const { rows } = await plan.catch(async (error) => {
      // The EXPLAIN prefix shifts the error's position, so reproduce the error without the prefix.
      if (hasSqlPosition(error)) await runQuery(request, requestSignal, 0);
      throw error;
    });
    patchChildren(this.#statusBar);
    patchChildren(this.#notices);
    this.#output.replaceChildren(createPlanCard(rows));
  }

  async #showResult(request, requestSignal, resultSignal) {
    const startTime = performance.now();
    const result = await runQuery(request, requestSignal, MAX_RESULT_ROWS);
    const { columns, rows, total } = result;
    const truncationMessage =
      `The page and its CSV contain the first ${formatNumber(rows.length)} rows. Use “rgma query” to get all rows.`;
    const elapsedMilliseconds = Math.round(performance.now() - startTime);
    const summary = `${formatCount(total, "row")} in ${formatNumber(elapsedMilliseconds)} ms`;
    patchChildren(this.#statusBar, createMutedText(summary));
    const truncationNotice = total > rows.length && createNotice("warning", truncationMessage);
    patchChildren(this.#notices, createResultNotices(result), truncationNotice);
    const resultView = this.#createResultView(columns, rows, false, resultSignal);
    resultView.addChartRows(rows);
    await resultView.render(rows);
  }

  async #showStream(request, requestSignal, resultSignal) {
    const rows = [];
    let [resultView, receivedCount, isDrawing, isDirty] = [null, 0, false, false];
    const redraw = async () => {
      isDirty = true;
      if (isDrawing) return;
      isDrawing = true;
      while (isDirty && !resultSignal.aborted) {
        isDirty = false;
        await resultView.render(rows)
          .catch((error) => patchChildren(this.#notices, createNotice("warning", error.message)));
        await sleep(REDRAW_INTERVAL_MILLISECONDS, resultSignal);
      }
      isDrawing = false;
    };
    const onFrame = (frame) => {
      const isFirstFrame = !resultView;
      resultView ??= this.#createResultView(frame.columns, rows, true, resultSignal);
      resultView.addChartRows(frame.rows);
      for (const row of frame.rows) rows.push(row);
      rows.splice(0, rows.length - MAX_STREAM_ROWS);
      receivedCount += frame.rows.length;
      const bufferNote = receivedCount > rows.length
        ? `, of which the last ${formatNumber(rows.length)} are kept`
        : "";
      const summary = createMutedText(formatCount(receivedCount, "row") + bufferNote);
      patchChildren(this.#statusBar, !frame.end && createBadge("success", "live"), summary);
      if (isFirstFrame || frame.rows.length) redraw();
    };
    const onTemporaryError = (error) => {
      const badge = isStandbyError(error) ? createBadge("info", "waiting") : createBadge("warning", "reconnecting");
      patchChildren(this.#statusBar, badge, createMutedText(error.message));
    };
    await streamQuery(request, requestSignal, onFrame, onTemporaryError);
  }
}

export const createQueryPage = (parameters, signal) => new QueryPage(parameters, signal).nodes;
