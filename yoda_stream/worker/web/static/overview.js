// The overview: the whole group, as far as its workers answer.

import {
  renderBar,
  renderCard,
  formatTime,
  formatCount,
  formatDuration,
  renderEmptyState,
  formatDateTime,
  h,
  renderHeading,
} from "./dom.js";
import { formatNumber, formatPercent, renderSessionLink, sum, renderTable } from "./dom.js";
import {
  getLag,
  getWindow,
  estimateLatencyMs,
  computeRatio,
  intervals,
  sumMetric,
  getMetric,
} from "./statistics.js";

const WINDOW_INTERVALS = 10;
const SPARKLINE_WINDOW_INTERVALS = 3;
const MAX_ROWS = 6;
const MIN_LAG_SCALE = 100; // So that one waiting click does not draw a peak.

export function renderOverviewPage({ namespace, workers, silent, dead_letters }) {
  const workerCount = workers.length;
  const scope = silent.length
    ? `Only ${workerCount} of ${workerCount + silent.length} workers: the others do not answer`
    : `Whole group: ${formatCount(workerCount, "worker")} in namespace ${namespace}`;
  return [
    renderHeading("Overview", scope),
    h("div.tiles", renderTiles(workers, silent)),
    h(
      "div.columns",
      h(
        "div",
        renderModels(workers),
        renderWorkers(workers, silent),
        renderDeadLetters(dead_letters),
      ),
      h("div", renderListQuality(workers), renderSessions(workers), renderSkipped(workers)),
    ),
  ];
}

function renderTiles(workers, silent) {
  const recent = getWindow(WINDOW_INTERVALS);
  const period = recent.length
    ? `last ${formatDuration(sum(recent.map((interval) => interval.seconds)))}`
    : "no data";
  const computeSeries = (statistic) =>
    intervals.map((_, index) => statistic(getWindow(SPARKLINE_WINDOW_INTERVALS, index + 1)));
  const getEventRate = (windowIntervals) => computeRatio(windowIntervals, "accepted", "seconds");
  const getHitRate = (windowIntervals) => computeRatio(windowIntervals, "hits", "evaluated");
  const getMedianLatency = (windowIntervals) => estimateLatencyMs(windowIntervals, 0.5);
  const live = formatCount(sumMetric(workers, "yoda_active_sessions"), "live session");
  const p99 = `median; p99 ${formatNumber(estimateLatencyMs(recent, 0.99), 1)} ms`;
  const lags = intervals.map((interval) => interval?.lag);
  const lag = getLag(workers, silent);
  const ingestLag = sumMetric(workers, "yoda_ingest_lag");
  const backlog =
    lag && ingestLag ? `${formatNumber(ingestLag)} in the shop's own topics` : "waiting in Kafka";
  const mrr = `reciprocal rank ${formatNumber(computeRatio(recent, "ranks", "evaluated"), 3)}`;
  return [
    renderTile(
      "Events",
      period,
      formatNumber(getEventRate(recent)),
      "/s",
      live,
      computeSeries(getEventRate),
    ),
    renderTile(
      "Click to list",
      period,
      formatNumber(getMedianLatency(recent), 1),
      "ms",
      p99,
      computeSeries(getMedianLatency),
    ),
    renderTile(
      "Lag",
      Number.isNaN(lag) ? "unknown" : "now",
      formatNumber(lag),
      "records",
      backlog,
      lags,
      MIN_LAG_SCALE,
    ),
    renderTile(
      "Live hit rate",
      period,
      formatPercent(getHitRate(recent)),
      "",
      mrr,
      computeSeries(getHitRate),
    ),
  ];
}

const renderTile = (title, period, statistic, unit, detail, ...line) =>
  renderCard(
    title,
    period,
    h("p.figure", h("b", statistic), unit),
    h("p.note", detail),
    renderSparkline(...line),
  );

/** A value that is not finite leaves a gap in the curve. */
function renderSparkline(series, minScale = 0) {
  const scale = Math.max(...series.filter(Number.isFinite), minScale) || 1;
  const getPoint = (index) => [
    (100 * index) / (series.length - 1),
    38 - (32 * series[index]) / scale,
  ];
  const segments = [];
  series.forEach((y, index) => {
    if (!Number.isFinite(y)) return;
    if (!Number.isFinite(series[index - 1])) segments.push([]);
    segments.at(-1).push(getPoint(index));
  });
  const curves = segments.filter((points) => points.length > 1);
  const line = curves.map((points) => `M${points.join("L")}`).join("");
  const area = curves.map((points) => `M${points.join("L")}V40H${points[0][0]}Z`).join("");
  const attributes = { viewBox: "0 0 100 40", preserveAspectRatio: "none", "aria-hidden": true };
  return h("svg.sparkline", attributes, h("path.area", { d: area }), h("path.line", { d: line }));
}

function renderModels(workers) {
  const served = workers.flatMap((worker) => Object.keys(worker.metrics.yoda_hits_total ?? {}));
  const versions = [
    ...new Set([...served.reverse(), ...workers.map((worker) => worker.model.version)]),
  ];
  const rows = versions.slice(0, MAX_ROWS).map((version) => {
    const [evaluated, hits, ranks] = ["judged_lists", "hits", "reciprocal_ranks"].map((name) =>
      sumMetric(workers, `yoda_${name}_total`, version),
    );
    const serving = workers.filter((worker) => worker.model.version === version);
    const pinned = serving.some((worker) => getMetric(worker, "yoda_model_pinned"));
    const state = serving.length ? h("span.state.good", pinned ? "pinned" : "serving") : "earlier";
    const name = h("span.id", version === "none" ? "no model" : version);
    const hitRate = renderBar(hits / evaluated, formatPercent(hits / evaluated));
    return [name, state, hitRate, formatNumber(ranks / evaluated, 3), formatNumber(evaluated)];
  });
  const { model, at_ms } = workers[0];
  const note = model.n_events
    ? `${model.algorithm}, trained ${formatDuration((at_ms - model.trained_ms) / 1000)} ago` +
      ` on ${formatCount(model.n_events, "event")}`
    : "none has been trained yet";
  return renderCard(
    "Model versions",
    note,
    renderTable(["Version", "State", "Hit rate", "MRR", "Lists"], rows),
  );
}

function renderListQuality(workers) {
  const recent = getWindow(WINDOW_INTERVALS);
  const coverage = Math.max(
    ...workers.map((worker) => getMetric(worker, "yoda_catalog_coverage_ratio")),
  );
  const coverageScope = workers.length > 1 ? "by the one worker that listed most" : "by this model";
  const renderLine = (label, fraction) =>
    h("li", h("span", label), renderBar(fraction, formatPercent(fraction)));
  const lines = h(
    "ul.lines",
    renderLine("Listed items that are merely popular", computeRatio(recent, "fallback", "listed")),
    renderLine("Clicks on items the model does not know", computeRatio(recent, "unknown", "lists")),
    renderLine(`Catalogue listed ${coverageScope}`, coverage),
  );
  return renderCard("What the lists hold", "", lines);
}

function renderWorkers(workers, silent) {
  const rows = workers.map((worker) => [
    h("span.id", worker.address),
    h(worker.fault ? "span.state.bad" : "span.state.good", worker.fault ?? "ready"),
    formatNumber(worker.n_partitions),
    formatNumber(getMetric(worker, "yoda_active_sessions")),
    formatNumber(getLag([worker])),
  ]);
  for (const address of silent) {
    rows.push([h("span.id", address), h("span.state.bad", "no answer"), "–", "–", "–"]);
  }
  const headings = ["Address", "State", "Partitions", "Sessions", "Lag"];
  return renderCard("Workers", "each row is one worker's", renderTable(headings, rows));
}

export const listRecentSessions = (workers) =>
  workers
    .flatMap((worker) => worker.sessions)
    .sort(([, , leftMs], [, , rightMs]) => rightMs - leftMs);

// A list that moved every second could not be clicked.
let visibleSessions = [];

function renderSessions(workers) {
  if (!document.querySelector(".recent:hover, .recent:focus-within")) {
    visibleSessions = listRecentSessions(workers).slice(0, MAX_ROWS);
  }
  const rows = visibleSessions.map(([id, clickCount, at_ms]) => [
    renderSessionLink(id),
    formatNumber(clickCount),
    formatTime(at_ms),
  ]);
  const content = renderTable(["Session", "Clicks", "Latest"], rows, "No session is live.");
  return renderCard("Latest sessions", "", h("div.recent", content));
}

/** Not a table: on a phone, the reason needs the card's whole width. */
const renderReason = (reason, source, ts) =>
  h("li", h("p", reason), h("p.note", h("span.id", source), h("span", formatDateTime(ts))));

function renderDeadLetters(summary) {
  if (!summary)
    return renderCard(
      "Dead letters",
      "",
      renderEmptyState("They have not been read from Kafka yet."),
    );
  const entries = summary.latest.map(({ ts, topic, partition, offset, reason }) =>
    renderReason(reason, `${topic}[${partition}] offset ${offset}`, ts),
  );
  const content = summary.count
    ? h("ul.reasons", entries)
    : renderEmptyState("Kafka holds no dead letter.");
  return renderCard("Dead letters", `${formatNumber(summary.count)} kept in Kafka`, content);
}

function renderSkipped(workers) {
  const skipped = workers.flatMap((worker) => worker.skipped).sort((a, b) => b.ts - a.ts);
  const groups = Map.groupBy(skipped, ({ topic, reason }) => `${topic} ${reason}`);
  const entries = [...groups.values()].map((group) => {
    const [{ topic, reason, ts }] = group;
    const eventCount = sum(group.map((entry) => entry.count));
    return renderReason(`${reason}: ${formatCount(eventCount, "event")}`, topic, ts);
  });
  const content = entries.length
    ? h("div.scrolls", h("ul.reasons", entries))
    : renderEmptyState("None since the workers started.");
  return renderCard("Skipped events", entries.length ? "since the workers started" : "", content);
}
