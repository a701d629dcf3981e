// Requests to the worker that served this page.

const TOKEN_STORAGE_KEY = "yoda-console-token";
const UNRESPONSIVE_AFTER_MS = 4000;
const REQUEST_TIMEOUT_MS = 10_000;

export const NO_RESPONSE_MESSAGE = "the worker does not answer";
let lastResponseTime = performance.now();

export const storeToken = (token) => sessionStorage.setItem(TOKEN_STORAGE_KEY, token);

/** A paused worker fails no request until the timeout, so the last response is timed too. */
export const isWorkerUnresponsive = () =>
  performance.now() - lastResponseTime > UNRESPONSIVE_AFTER_MS;

/** Call endpoint `name` with `query` and `method`; return its JSON, or throw an error that has the response's `status`. */
export async function fetchJson(name, query = {}, method = "GET") {
  const token = sessionStorage.getItem(TOKEN_STORAGE_KEY);
  const response = await fetch(`console/api/${name}?${new URLSearchParams(query)}`, {
    method,
    headers: token ? { Authorization: `Bearer ${token}` } : {},
    signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
  }).catch(() => {
    throw new Error(NO_RESPONSE_MESSAGE);
  });
  lastResponseTime = performance.now();
  if (response.ok) return response.json();
  const body = await response.json().catch(() => null);
  const error = new Error(body?.error?.message ?? `the worker answered ${response.status}`);
  throw Object.assign(error, { status: response.status, sentToken: Boolean(token) });
}
