// Routing by URL fragment, and periodic refresh of the page.

import { NO_RESPONSE_MESSAGE, fetchJson, isWorkerUnresponsive, storeToken } from "./api.js";
import { renderClustersPage } from "./clusters.js";
import { h, patchNode } from "./dom.js";
import { renderExperimentsPage } from "./experiments.js";
import { recordSnapshot, recordGap } from "./statistics.js";
import { renderOverviewPage } from "./overview.js";
import { renderPreviewPage } from "./preview.js";
import { renderSessionPage } from "./session.js";
import { handleButtonClick, renderStorefrontPage } from "./storefront.js";

const PAGES = new Map(
  Object.entries({
    overview: renderOverviewPage,
    session: renderSessionPage,
    preview: renderPreviewPage,
    clusters: renderClustersPage,
    experiments: renderExperimentsPage,
    storefront: renderStorefrontPage,
  }),
);
const POLL_INTERVAL_MS = 1000;
const ROUND_TRIP_MS = 60;
const selectElement = (selector) => document.querySelector(selector);

let group = null;
let latestRenderId = 0;
/** Why the latest request for the group's state failed, and the latest for the page's content. */
let groupError = null;
let pageError = null;

function parseRoute() {
  const [pageName, ...parameters] = location.hash.slice(1).split("/");
  const exists = PAGES.has(pageName) && (pageName !== "storefront" || group.storefront);
  return [exists ? pageName : "overview", ...parameters.map(decodeURIComponent)];
}

async function renderPage() {
  const renderId = ++latestRenderId;
  try {
    const [name, ...parameters] = parseRoute();
    for (const link of document.querySelectorAll("nav a")) {
      link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
    }
    selectElement("nav [href='#storefront']").hidden = !group.storefront;
    const content = await PAGES.get(name)(group, ...parameters);
    if (renderId !== latestRenderId) return;
    patchNode(selectElement("main"), h("main", content));
    pageError = null;
  } catch (error) {
    if (renderId === latestRenderId) pageError = error;
  }
  showStatus();
}

/** Return why the page may be out of date, or nothing if it is current. */
function getFault() {
  if (groupError) return groupError.message;
  if (isWorkerUnresponsive()) return NO_RESPONSE_MESSAGE;
  const workersByFault = Map.groupBy(group?.workers ?? [], (worker) => worker.fault);
  workersByFault.delete(null);
  const faults = [...workersByFault].map(
    ([fault, [{ address }, ...others]]) =>
      `${fault} (worker ${address}${others.length ? ` and ${others.length} more` : ""})`,
  );
  if (group?.silent.length) faults.push(`no answer from worker ${group.silent.join(", ")}`);
  return faults.join("; ") || pageError?.message;
}

function showAlert(selector, text) {
  const alert = selectElement(selector);
  alert.hidden = !text;
  // A screen reader announces each assignment.
  if (alert.textContent !== text) alert.textContent = text;
}

function showStatus() {
  const isLocked = groupError?.status === 401;
  selectElement("#unlock").hidden = !isLocked;
  selectElement("#token-error").hidden = !groupError?.sentToken;
  if (isLocked) selectElement("main").replaceChildren();
  const fault = isLocked ? null : getFault();
  showAlert("#fault", fault ? `${fault}. What is shown may be out of date.` : "");
  document.body.classList.toggle("stale", Boolean(fault));
  if (!fault) return;
  for (const button of document.querySelectorAll("main button[data-item]")) button.disabled = true;
}

/** Keep the last snapshots, but mark each worker's state as unknown. */
function markGroupUnknown() {
  recordGap();
  group = { ...group, workers: group.workers.map((worker) => ({ ...worker, fault: "unknown" })) };
}

async function refreshGroup() {
  try {
    group = await fetchJson("overview");
    groupError = null;
    recordSnapshot(group);
  } catch (error) {
    groupError = error;
    if (error.status === 401) group = null;
    if (group) markGroupUnknown();
  }
  showStatus();
  if (group) await renderPage();
}

async function pollGroup() {
  if (!document.hidden) await refreshGroup();
  setTimeout(pollGroup, POLL_INTERVAL_MS);
}

function checkResponsiveness() {
  if (document.hidden || !isWorkerUnresponsive()) return;
  showStatus();
  if (!group) return;
  markGroupUnknown();
  if (parseRoute()[0] === "overview") renderPage();
}

function onSubmit(selector, handleValue) {
  selectElement(selector).addEventListener("submit", (event) => {
    event.preventDefault();
    handleValue(event.target.querySelector("input").value);
    event.target.reset();
  });
}

onSubmit("#find", (id) => (location.hash = `session/${encodeURIComponent(id)}`));
onSubmit("#unlock", (token) => {
  storeToken(token.trim());
  refreshGroup();
});
addEventListener("hashchange", () => {
  // If the new page cannot load, the old one must not pass for it.
  selectElement("main").replaceChildren();
  showAlert("#click-error", "");
  if (group) renderPage();
});
addEventListener("input", ({ target }) => {
  if (target.closest("main")) renderPage();
});
addEventListener("click", async ({ target, detail: clickCount }) => {
  const button = target.closest("main button");
  if (!button || clickCount > 1) return;
  showAlert("#click-error", "");
  try {
    await handleButtonClick(button.dataset);
  } catch (error) {
    showAlert("#click-error", `${error.message}.`);
  }
  setTimeout(renderPage, ROUND_TRIP_MS);
});
setInterval(checkResponsiveness, POLL_INTERVAL_MS);
pollGroup();
