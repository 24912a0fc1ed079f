// The sign-in form, and links that carry a token or a single-use code.

import { redeemCode, session } from "./api.js";
import { createElement, createLabel, createMutedText, createNotice } from "./dom.js";
import { formatRoute, parseRoute, saveParameters } from "./route.js";

const PENDING_ROUTE_KEY = "rgma.pendingRoute";
// The lifetime of a code.
const PENDING_ROUTE_TTL_MILLISECONDS = 600_000;

/** `rgma console` signs in through a new tab, which must open the page that required the sign-in. */
export function savePendingRoute() {
  if (parseRoute().path === "/") return;
  const pendingRoute = { hash: location.hash, expires: Date.now() + PENDING_ROUTE_TTL_MILLISECONDS };
  localStorage.setItem(PENDING_ROUTE_KEY, JSON.stringify(pendingRoute));
}

function popPendingRoute() {
  const pendingRoute = JSON.parse(localStorage.getItem(PENDING_ROUTE_KEY));
  localStorage.removeItem(PENDING_ROUTE_KEY);
  return pendingRoute?.expires > Date.now() ? pendingRoute.hash : "#/";
}

/** If the URL has a token or a code, remove it from the URL and start a session with it. */
export async function signInFromUrl() {
  const isBareLink = /^#(code|token)=/.test(location.hash);
  const { path, parameters } = parseRoute(isBareLink ? `#/?${location.hash.slice(1)}` : location.hash);
  const { token, code, ...pageParameters } = Object.fromEntries(parameters);
  if (token === undefined && code === undefined) return;
  history.replaceState(null, "", isBareLink ? popPendingRoute() : formatRoute(path, pageParameters));
  session.start(token ?? (await redeemCode(code)));
}

/** `onSubmit` is called once the session has a token, or the URL has a code. */
export function createSignInForm(errorMessage, onSubmit) {
  const input = createElement("input", { type: "password", required: true, autocomplete: "off" });
  const onsubmit = (event) => {
    event.preventDefault();
    popPendingRoute();
    const code = /#code=([\w-]+)$/.exec(input.value.trim())?.[1];
    if (code) saveParameters({ code });
    else session.start(input.value.trim());
    onSubmit();
  };
  return createElement(
    "form",
    { className: "card stack sign-in", onsubmit },
    createElement("h1", {}, "Sign in"),
    createMutedText("Paste a token, or run “rgma console” to sign in. The token is stored in this tab only."),
    errorMessage && createNotice("error", errorMessage),
    createLabel("Token", input),
    createElement("button", { className: "primary" }, "Sign in"),
  );
}
