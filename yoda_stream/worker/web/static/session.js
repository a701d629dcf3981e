// One session, from its clicks to its list.

import { fetchJson } from "./api.js";
import {
  renderBar,
  renderCard,
  renderChips,
  formatCount,
  renderEmptyState,
  formatDateTime,
  h,
  renderHeading,
  formatNumber,
  renderTable,
} from "./dom.js";
import { renderClusterLink } from "./clusters.js";
import { listRecentSessions } from "./overview.js";
import { renderRecommendations, renderProduct, renderItemId, getTitle } from "./products.js";

export async function renderSessionPage(group, id) {
  if (!id) return redirectToLongestSession(group);
  const { worker, session, products } = await fetchJson("session", { id });
  // An id may itself have spaces around it, so the exact one is tried first.
  if (!session && id.trim() !== id) location.replace(`#session/${encodeURIComponent(id.trim())}`);
  const header = renderHeading(["Session ", h("span.id", id)], `Owned by worker ${worker}`);
  if (!session)
    return [header, renderEmptyState("No live session has this id. It may have ended.")];
  const { items, model } = session.list;
  const renderTitle = (item) => [
    h("strong", getTitle(products, item)),
    renderItemId(products, item),
  ];
  const list = items.length
    ? renderRecommendations(items, products, renderTitle)
    : renderEmptyState("No item is eligible.");
  return [
    header,
    h(
      "div.columns.listing.equal-height",
      h(
        "div",
        renderClicks(session, products),
        renderFeatureMatrix(session, products),
        renderClusters(session),
      ),
      h("div", renderCard("Its list, and why", `model ${model}`, list)),
    ),
  ];
}

function redirectToLongestSession({ workers }) {
  const [longest] = listRecentSessions(workers).sort((a, b) => b[1] - a[1]);
  if (longest) location.replace(`#session/${encodeURIComponent(longest[0])}`);
  return [
    renderHeading("Session", "Whole group"),
    !longest && renderEmptyState("No session is live."),
  ];
}

function renderClicks(session, products) {
  const rows = session.clicks.map((click) => [
    renderProduct(products, click.item_id, renderItemId(products, click.item_id)),
    h(click.type === "view" ? "span" : "span.state.good", click.type),
    h("time", formatDateTime(click.ts)),
  ]);
  const content = renderTable(["Product", "Type", "Time"], rows.reverse());
  return renderCard("Clicks", `${formatCount(rows.length, "click")}, newest first`, content);
}

function renderFeatureMatrix({ feature_matrix: cells }, products) {
  const createCellRenderer = (feature, formatValue) => {
    const maxValue = Math.max(...cells.map((cell) => cell[feature])) || 1;
    return (cell) =>
      h(
        "span.heatmap-cell",
        { "--fraction": cell[feature] / maxValue },
        formatValue(cell[feature]),
      );
  };
  const cellRenderers = [
    createCellRenderer("hits", formatNumber),
    createCellRenderer("sequence", (position) => formatNumber(position, 1)),
    createCellRenderer("view_ms", (ms) => `${formatNumber(ms / 1000)} s`),
  ];
  const rows = cells.map((cell) => [
    h("span.wraps", cell.segment.map((id) => getTitle(products, id)).join(" → ")),
    ...cellRenderers.map((renderCell) => renderCell(cell)),
  ]);
  const content = renderTable(["Segment", "Hits", "Sequence", "View time"], rows.reverse());
  return renderCard("Feature Matrix", "updated by each click", content);
}

function renderClusters(session) {
  const rows = session.clusters.map(({ id, similarity, favorites }) => [
    renderClusterLink(id, session.list.model),
    renderChips(favorites.slice(0, 1)),
    renderBar(similarity, formatNumber(similarity, 2)),
  ]);
  const content = renderTable(
    ["Cluster", "Favours", "Similarity"],
    rows,
    "It resembles no cluster.",
  );
  return renderCard("Similarity to each cluster", "those not listed are at 0", content);
}
