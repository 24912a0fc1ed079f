// Client of the servlet's HTTP API. Requests carry the session's bearer token.

const TOKEN_KEY = "rgma.token";
// The servlet sends a keep-alive at least every 50 seconds, during streams and slow queries.
const READ_TIMEOUT_MILLISECONDS = 60_000;
const MIN_RETRY_DELAY_MILLISECONDS = 250;
const MAX_RETRY_DELAY_MILLISECONDS = 3000;

export const session = {
  getToken: () => sessionStorage.getItem(TOKEN_KEY),
  start: (token) => sessionStorage.setItem(TOKEN_KEY, token),
  end: () => sessionStorage.removeItem(TOKEN_KEY),
};

export class ApiError extends Error {
  constructor({ code, message, temporary }) {
    super(message);
    Object.assign(this, { code, temporary });
  }
}

const createUnreachableError = () =>
  new ApiError({ code: "unreachable", message: "the servlet is unreachable", temporary: true });

/** Return whether `error` comes from a standby servlet, which is expected during a failover. */
export const isStandbyError = (error) => error?.code === "standby";

/** Exchange the single-use `code` of a sign-in link for a token. */
export async function redeemCode(code) {
  const headers = { Authorization: `Bearer ${encodeURIComponent(code)}` };
  const reply = await fetch("console/sign-in", { method: "POST", headers })
    .then((response) => response.json())
    .catch(() => null);
  if (!reply?.token) throw reply?.error ? new ApiError(reply.error) : createUnreachableError();
  return reply.token;
}

export const quoteIdentifier = (name) => `"${name.replaceAll('"', '""')}"`;

/** Resolve after `milliseconds`, or earlier if `signal` aborts. */
export function sleep(milliseconds, signal) {
  return new Promise((resolve) => {
    const stopSleeping = () => {
      clearTimeout(timer);
      signal.removeEventListener("abort", stopSleeping);
      resolve();
    };
    const timer = setTimeout(stopSleeping, milliseconds);
    signal.addEventListener("abort", stopSleeping);
  });
}

// A JavaScript number would round a 64-bit integer.
function reviveBigInt(_key, value, context) {
  const isRounded = typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(context?.source);
  return isRounded ? BigInt(context.source) : value;
}

function parseFrame(line) {
  const frame = JSON.parse(line, /\d{16}/.test(line) ? reviveBigInt : undefined);
  if (frame.error?.code === "unauthorized") {
    dispatchEvent(new CustomEvent("unauthorized", { detail: frame.error.message }));
  }
  if (frame.error) throw new ApiError(frame.error);
  return frame;
}

/** Yield each JSON line of the response from /v1/`path`. The method is POST if there is a `request` body. */
async function* fetchFrames(path, request, signal) {
  const connection = new AbortController();
  const startTimeout = () => setTimeout(() => connection.abort(), READ_TIMEOUT_MILLISECONDS);
  let timer = startTimeout();
  try {
    const response = await fetch(`v1/${path}`, {
      method: request ? "POST" : "GET",
      headers: { Authorization: `Bearer ${session.getToken()}`, "Content-Type": "application/json" },
      body: request && JSON.stringify(request),
      cache: "no-store",
      signal: AbortSignal.any([signal, connection.signal]),
    });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let partialLine = "";
    for (let chunk; !(chunk = await reader.read()).done; ) {
      clearTimeout(timer);
      timer = startTimeout();
      const lines = chunk.value.split("\n");
      lines[0] = partialLine + lines[0];
      partialLine = lines.pop();
      for (const line of lines) if (line.trim()) yield parseFrame(line);
    }
    if (partialLine.trim()) yield parseFrame(partialLine);
  } catch (error) {
    signal.throwIfAborted();
    throw error instanceof ApiError ? error : createUnreachableError();
  } finally {
    clearTimeout(timer);
    connection.abort();
  }
}

/** Return the response to GET /v1/`path`. Throws ApiError. */
export async function fetchJson(path, signal) {
  for await (const reply of fetchFrames(path, undefined, signal)) return reply;
  throw createUnreachableError();
}

async function collectResult(frames, maxRows) {
  let result;
  for await (const frame of frames) {
    result ??= { warnings: [], missing: [], ...frame, rows: [] };
    for (const row of frame.rows.slice(0, maxRows - result.rows.length)) result.rows.push(row);
    if (frame.end || result.rows.length >= maxRows) return result;
  }
  throw createUnreachableError();
}

/** Return up to `maxRows` rows of a latest, history or EXPLAIN query. `missing` lists the unreachable sites. */
export function runQuery(request, signal, maxRows = Infinity) {
  const body = { allow_partial: request.type !== "continuous", ...request };
  return collectResult(fetchFrames("query", body, signal), maxRows);
}

export const describeTable = (table, signal) => fetchJson(`tables/${encodeURIComponent(table)}`, signal);

export async function listTables(signal) {
  return (await collectResult(fetchFrames("sql", { sql: "SHOW TABLES" }, signal), Infinity)).rows;
}

/** Return the value of `promise`, or null if it rejects with the error code `forbidden`. */
export function ignoreForbidden(promise) {
  return promise.catch((error) => (error.code === "forbidden" ? null : Promise.reject(error)));
}

/** Run a continuous query until `signal` aborts. After a temporary error, resume from the last frame's cursor. */
export async function streamQuery({ sql, since }, signal, onFrame, onTemporaryError) {
  let startPosition = { since };
  let delay = MIN_RETRY_DELAY_MILLISECONDS;
  while (!signal.aborted) {
    try {
      for await (const frame of fetchFrames("query", { type: "continuous", sql, ...startPosition }, signal)) {
        onFrame(frame);
        if (frame.end) return; // Only an EXPLAIN has an end frame.
        startPosition = { cursor: frame.cursor };
        delay = MIN_RETRY_DELAY_MILLISECONDS;
      }
      throw createUnreachableError();
    } catch (error) {
      if (!error.temporary) throw error;
      onTemporaryError(error);
    }
    await sleep(delay, signal);
    delay = Math.min(delay * 2, MAX_RETRY_DELAY_MILLISECONDS);
  }
}
