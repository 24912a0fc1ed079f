// The entry point: header, theme and routing.

import { fetchJson, isStandbyError, session, sleep } from "./api.js";
import { createNotice, createStandbyNotice } from "./dom.js";
import { createOverviewPage } from "./overview-page.js";
import { createQueryPage } from "./query-page.js";
import { parseRoute } from "./route.js";
import { createSignInForm, savePendingRoute, signInFromUrl } from "./sign-in.js";
import { createTablePage } from "./table-page.js";

const PAGES = new Map([["/", createOverviewPage], ["/query", createQueryPage], ["/table", createTablePage]]);
const THEMES = ["auto", "light", "dark"];
const THEME_KEY = "rgma.theme";
const RETRY_DELAY_MILLISECONDS = 2000;
const main = document.querySelector("main");
const nav = document.querySelector("nav");
const principalLabel = document.querySelector("#principal");
const themeButton = document.querySelector("#theme");
const signOutButton = document.querySelector("#sign-out");
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const getSelectedTheme = () => localStorage.getItem(THEME_KEY) ?? "auto";
let pageController;

function applyTheme() {
  const selected = getSelectedTheme();
  document.documentElement.dataset.theme = selected !== "auto" ? selected : prefersDark.matches ? "dark" : "light";
  themeButton.textContent = `Theme: ${selected}`;
  dispatchEvent(new Event("theme"));
}

function showSignInForm(errorMessage) {
  pageController?.abort();
  session.end();
  nav.hidden = signOutButton.hidden = true;
  principalLabel.textContent = "";
  document.title = "Sign in · R-GMA";
  main.replaceChildren(createSignInForm(errorMessage, openCurrentRoute));
  main.querySelector("input").focus();
}

function requireSignIn(errorMessage) {
  savePendingRoute();
  showSignInForm(errorMessage);
}

async function renderPage(path, parameters, signal) {
  const principal = await fetchJson("caller", signal);
  principalLabel.textContent = principal.name;
  nav.hidden = false;
  const createPage = PAGES.get(path);
  const nodes = createPage
    ? await createPage(parameters, signal, principal)
    : [createNotice("error", "Page not found.")];
  signal.throwIfAborted();
  main.replaceChildren(...nodes);
  (main.querySelector("textarea") ?? main).focus({ preventScroll: true });
}

async function openCurrentRoute() {
  pageController?.abort();
  const { signal } = (pageController = new AbortController());
  try {
    await signInFromUrl();
  } catch (error) {
    return requireSignIn(error.message);
  }
  if (!session.getToken()) return requireSignIn();
  if (!/^[!-~]+$/.test(session.getToken())) {
    return requireSignIn("The token must contain only printable ASCII characters.");
  }
  const { path, parameters } = parseRoute();
  for (const link of nav.children) link.ariaCurrent = link.hash === `#${path}` ? "page" : null;
  document.title = `${parameters.get("name") ?? (path === "/query" ? "Query" : "Overview")} · R-GMA`;
  signOutButton.hidden = false;
  while (!signal.aborted) {
    try {
      return await renderPage(path, parameters, signal);
    } catch (error) {
      if (!signal.aborted) {
        main.replaceChildren(isStandbyError(error) ? createStandbyNotice(error) : createNotice("error", error.message));
      }
      if (!error.temporary) return;
      await sleep(RETRY_DELAY_MILLISECONDS, signal);
    }
  }
}

themeButton.onclick = () => {
  localStorage.setItem(THEME_KEY, THEMES[(THEMES.indexOf(getSelectedTheme()) + 1) % THEMES.length]);
  applyTheme();
};
signOutButton.onclick = () => showSignInForm();
prefersDark.onchange = applyTheme;
addEventListener("unauthorized", (event) => requireSignIn(event.detail));
addEventListener("hashchange", openCurrentRoute);
applyTheme();
openCurrentRoute();
