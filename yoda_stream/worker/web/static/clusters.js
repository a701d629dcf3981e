// The model's broad clusters.

import { fetchJson } from "./api.js";
import {
  renderCard,
  renderChips,
  formatCount,
  renderEmptyState,
  h,
  renderHeading,
  formatPercent,
  sum,
} from "./dom.js";
import { renderProduct, getTitle } from "./products.js";

const PREVIEW_ITEM_COUNT = 5;
let cachedClusters = null;

/** Each model numbers its clusters anew, so the link names the model too. */
export const renderClusterLink = (id, model) =>
  h("a", { href: `#clusters/${id}/${encodeURIComponent(model)}` }, `Cluster ${id}`);

/** Tell whether each word of `filter` is in the cluster's name, favorites or wish-list. */
function matchesFilter({ id, favorites, wish_list }, products, filter) {
  const items = wish_list.flatMap((item) => [item, getTitle(products, item)]);
  const text = [...favorites, ...items].join(" ").toLowerCase();
  const query = filter.trim().toLowerCase();
  const clusterId = query.match(/^cluster\s+(\d+)$/)?.[1];
  if (clusterId) return clusterId === String(id);
  return query === String(id) || query.split(/\s+/).every((word) => text.includes(word));
}

export async function renderClustersPage({ workers: [worker] }, selectedId, selectedModel) {
  if (cachedClusters?.model !== worker.model.version) cachedClusters = await fetchJson("clusters");
  const { model, clusters: allClusters, products } = cachedClusters;
  const header = renderHeading("Clusters", `Model ${model}, as worker ${worker.address} serves it`);
  if (selectedId && !selectedModel) location.replace(renderClusterLink(selectedId, model).hash);
  if (selectedModel && selectedModel !== model) {
    const message =
      `Cluster ${selectedId} belongs to model ${selectedModel}, which this worker no longer serves.` +
      " Each model numbers its clusters anew. ";
    return [
      header,
      renderEmptyState([message, h("a", { href: "#clusters" }, "See the current clusters")]),
    ];
  }
  const filter = document.querySelector("#filter")?.value ?? "";
  const sessionCount = sum(allClusters.map((cluster) => cluster.n_sessions));
  const visibleClusters = allClusters.filter((cluster) =>
    selectedId ? String(cluster.id) === selectedId : matchesFilter(cluster, products, filter),
  );
  const renderCluster = ({ id, n_sessions, favorites, wish_list }) =>
    renderCard(
      renderClusterLink(id, model),
      `${formatCount(n_sessions, "session")}, ${formatPercent(n_sessions / sessionCount)}`,
      renderChips(favorites),
      h(
        "ol.wish-list",
        wish_list
          .slice(0, selectedId ? undefined : PREVIEW_ITEM_COUNT)
          .map((item) => h("li", renderProduct(products, item))),
      ),
    );
  const placeholder = "Filter by product, property or number";
  const input = h("input", { id: "filter", type: "search", "aria-label": "Filter", placeholder });
  return [
    header,
    h("p.note", "Kinds of session: their size, favourite property values and wish-list."),
    !selectedId &&
      h("div.filter", input, h("span.note", `${visibleClusters.length} of ${allClusters.length}`)),
    visibleClusters.length
      ? h("div.cards", visibleClusters.map(renderCluster))
      : renderEmptyState(
          allClusters.length ? "No cluster of this model matches." : "This model has no clusters.",
        ),
  ];
}
