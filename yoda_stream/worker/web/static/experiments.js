// The Experiments page: the latest report on each phase, with its lift over time.

import { fetchJson } from "./api.js";
import { formatCount, formatDateTime, formatNumber, formatPercent, h } from "./dom.js";
import { renderCard, renderEmptyState, renderHeading, renderTable } from "./dom.js";

const CHART_SIZE = 100;
const CHART_MARGIN = 1.15;
const MIN_CHART_LIFT = 0.01;
const MIN_TICK_GAP = 0.12;
const METRICS = {
  conversion_rate: ["Conversion rate", formatPercent],
  revenue_per_visitor: ["Revenue per visitor", (value) => formatNumber(value, 2)],
  click_through: ["Click-through", formatPercent],
};

const formatLift = (lift) => `${lift > 0 ? "+" : ""}${formatPercent(lift)}`;

export async function renderExperimentsPage() {
  const { phases } = await fetchJson("experiments");
  const emptyMessage = "No experiment has run. Add [experiments.NAME] to the settings.";
  return [
    renderHeading("Experiments", "Whole group"),
    phases.length ? phases.map(renderPhase) : h("section.card", renderEmptyState(emptyMessage)),
  ];
}

function renderPhase({ phase, report }) {
  const title = phase.number > 1 ? `${phase.name}, phase ${phase.number}` : phase.name;
  const start = formatDateTime(phase.start_ms);
  const period = phase.stop_ms
    ? `${start} to ${formatDateTime(phase.stop_ms)}`
    : `running since ${start}`;
  const note = `${phase.definition.placements?.join(", ") ?? "all placements"}; ${period}`;
  if (!report) {
    const message = "No report yet. The leader, or `yoda-stream compact`, computes them.";
    return renderCard(title, note, renderEmptyState(message));
  }
  const [baseline, ...others] = report.arms;
  const tint = report.sample_ratio_mismatch ? ".bad" : report.winner ? ".good" : "";
  return renderCard(
    title,
    note,
    h(`p.conclusion${tint}`, report.conclusion),
    report.more_visitors_needed > 0 && h("p.note", describeTrafficNeeded(report)),
    report.warnings.map((warning) => h("p.note", `Warning: ${warning}.`)),
    renderArms(report.arms),
    h(
      "div.lift-charts",
      others.map((arm) => renderLiftChart(report, arm, baseline)),
    ),
    h(
      "p.note",
      `As of ${formatDateTime(report.computed_ms)}. Ranges are ${100 * report.confidence}%`,
      " confidence sequences, valid however often you look.",
    ),
  );
}

const describeTrafficNeeded = (report) =>
  `If the lift so far holds, a decision needs about ${formatNumber(report.more_visitors_needed)}` +
  ` more visitors: up to ${formatCount(Math.ceil(report.more_days_needed), "more day")}.`;

function renderEstimate({ estimate, low, high }, formatValue) {
  const range = low === null ? "" : `${formatValue(low)} to ${formatValue(high)}`;
  return [formatValue(estimate), h("span.range", range)];
}

function renderArms(arms) {
  const metrics = Object.entries(METRICS);
  const renderRow = (label, renderCell) => [h("span.note", label), ...arms.map(renderCell)];
  const rows = [
    renderRow("Visitors", (arm) => formatNumber(arm.visitors)),
    renderRow("Buyers", (arm) => formatNumber(arm.buyers)),
    renderRow("Revenue", (arm) => formatNumber(arm.revenue, 2)),
    ...metrics.map(([key, [label, formatValue]]) =>
      renderRow(label, (arm) => [
        renderEstimate(arm[key], formatValue),
        arm.lift[key] && h("span.lift", "lift ", renderEstimate(arm.lift[key], formatLift)),
      ]),
    ),
  ];
  const names = arms.map((arm, index) => (index ? arm.name : `${arm.name} (baseline)`));
  return h("div.arms", renderTable(["", ...names], rows));
}

function renderLiftChart(report, arm, baseline) {
  const [metricLabel] = METRICS[report.metric];
  const caption = `${metricLabel}: lift of ${arm.name} over ${baseline.name}`;
  const points = arm.lift_over_time.filter((point) => point.low !== null && point.high !== null);
  if (points.length < 2) {
    return h("figure", h("figcaption", caption), renderEmptyState("Too few buyers for a chart."));
  }
  // The scale fits the later intervals; the first are far wider, and are clipped.
  const laterPoints = points.slice(Math.floor(points.length / 4));
  const top = CHART_MARGIN * Math.max(MIN_CHART_LIFT, ...laterPoints.map((point) => point.high));
  const lowest = Math.min(-top / 4, ...laterPoints.map((point) => point.low));
  const bottom = Math.max(CHART_MARGIN * lowest, -1);
  const endMs = points.at(-1).ts;
  const getY = (lift) => (CHART_SIZE * (top - lift)) / (top - bottom);
  const getX = (ts) => (CHART_SIZE * (ts - report.start_ms)) / (endMs - report.start_ms);
  const trace = (key) => points.map((point) => `${getX(point.ts)},${getY(point[key])}`);
  const chart = h(
    "svg",
    {
      viewBox: `0 0 ${CHART_SIZE} ${CHART_SIZE}`,
      preserveAspectRatio: "none",
      role: "img",
      "aria-label": caption,
    },
    h("path.area", { d: `M${[...trace("high"), ...trace("low").reverse()].join("L")}Z` }),
    h("path.zero", { d: `M0,${getY(0)}H${CHART_SIZE}` }),
    h("path.line", { d: `M${trace("estimate").join("L")}` }),
  );
  // A label too close to that of zero would overlap it.
  const isLabeled = (lift) => lift === 0 || Math.abs(lift) >= MIN_TICK_GAP * (top - bottom);
  const ticks = [top, 0, bottom].filter(isLabeled).map((lift) =>
    h("span", { "--fraction": getY(lift) / CHART_SIZE }, formatLift(lift)),
  );
  const times = [report.start_ms, endMs].map((ms) => h("span", formatDateTime(ms)));
  return h(
    "figure",
    h("figcaption", caption),
    h("div.lift-chart", h("div.ticks", ticks), chart, h("div.times", times)),
  );
}
