// The group's statistics, from the workers' counters. A rate needs two snapshots of one worker.

import { sum } from "./dom.js";

const MAX_INTERVALS = 90;
const COUNTERS = {
  accepted: ["yoda_events_total", "accepted"],
  lists: ["yoda_lists_total"],
  unknown: ["yoda_unknown_triggers_total"],
  listed: ["yoda_listed_items_total"],
  fallback: ["yoda_fallback_items_total"],
  evaluated: ["yoda_judged_lists_total"],
  hits: ["yoda_hits_total"],
  ranks: ["yoda_reciprocal_ranks_total"],
};

/** The counter increases between consecutive snapshots, oldest first; `null` is a gap. */
export const intervals = [];
let previousSnapshots = new Map();

/** A worker's value of a metric: for one label, or summed over all. */
export function getMetric(worker, name, label) {
  const samples = worker.metrics[name] ?? {};
  return label === undefined ? sum(Object.values(samples)) : (samples[label] ?? 0);
}

export const sumMetric = (workers, ...metric) =>
  sum(workers.map((worker) => getMetric(worker, ...metric)));

const LAG_METRICS = ["yoda_consumer_lag", "yoda_ingest_lag"];

/** The records that wait in `clicks` and in the shop's own topics; NaN if a worker cannot tell. */
export function getLag(workers, silent = []) {
  if (silent.length || workers.some((worker) => worker.fault)) return NaN;
  return sum(LAG_METRICS.map((name) => sumMetric(workers, name)));
}

function addInterval(interval) {
  intervals.push(interval);
  intervals.splice(0, intervals.length - MAX_INTERVALS);
}

/** Add an interval in which nothing was measured. */
export function recordGap() {
  previousSnapshots = new Map();
  addInterval(null);
}

export function recordSnapshot({ workers, silent }) {
  if (workers.every((worker) => worker.fault)) return recordGap();
  const pairs = workers
    .map((current) => [previousSnapshots.get(current.address), current])
    .filter(([previous, current]) => previous && previous.at_ms < current.at_ms);
  previousSnapshots = new Map(workers.map((worker) => [worker.address, worker]));
  if (!pairs.length) return;
  // Counters start again when a worker does, and those of old models go away.
  const getIncrease = ([previous, current], name, label) =>
    sum(
      Object.keys(current.metrics[name] ?? {})
        .filter((key) => label === undefined || key === label)
        .map((key) => Math.max(getMetric(current, name, key) - getMetric(previous, name, key), 0)),
    );
  const sumIncreases = (...metric) => sum(pairs.map((pair) => getIncrease(pair, ...metric)));
  const bounds = Object.keys(workers[0].metrics.yoda_latency_seconds_bucket);
  addInterval({
    ...Object.fromEntries(
      Object.entries(COUNTERS).map(([key, metric]) => [key, sumIncreases(...metric)]),
    ),
    seconds:
      sum(pairs.map(([previous, current]) => current.at_ms - previous.at_ms)) / pairs.length / 1000,
    lag: getLag(workers, silent),
    buckets: bounds.map((bound) => [
      1000 * bound,
      sumIncreases("yoda_latency_seconds_bucket", bound),
    ]),
  });
}

/** Return up to `count` intervals that end just before index `end`, and span no gap. */
export function getWindow(count, end = intervals.length) {
  const candidates = intervals.slice(Math.max(end - count, 0), end);
  return candidates.slice(candidates.lastIndexOf(null) + 1);
}

export const computeRatio = (windowIntervals, numerator, denominator) =>
  sum(windowIntervals.map((interval) => interval[numerator])) /
  sum(windowIntervals.map((interval) => interval[denominator]));

/** As Prometheus estimates a quantile: linearly within its bucket. */
export function estimateLatencyMs(windowIntervals, quantile) {
  if (!windowIntervals.length) return NaN;
  const counts = windowIntervals[0].buckets.map((_, index) =>
    sum(windowIntervals.map((interval) => interval.buckets[index][1])),
  );
  const rank = quantile * counts.at(-1);
  const index = counts.findIndex((count) => count >= rank);
  const low = windowIntervals[0].buckets[index - 1]?.[0] ?? 0;
  const high = windowIntervals[0].buckets[index][0];
  const countBelow = counts[index - 1] ?? 0;
  return Number.isNaN(high)
    ? low
    : low + ((high - low) * (rank - countBelow)) / (counts[index] - countBelow);
}
