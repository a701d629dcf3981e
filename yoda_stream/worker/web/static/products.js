// Products and lists, as several pages show them.

import { renderBar, renderChips, h, formatNumber } from "./dom.js";

const MIN_SECOND_CAUSE_SHARE = 0.3;
const SOURCES = {
  session: "seen before",
  browsed_together: "browsed together",
  cluster: "cluster",
  content: "similar properties",
  popular: "popular",
  past_visit: "from a past visit",
  bought_together: "bought together",
  trending: "trending",
  pinned: "pinned",
  boosted: "boosted",
};

export const getTitle = (products, id) => String(products[id]?.title ?? id);

export function formatPrice(products, id) {
  const price = products[id]?.price;
  return typeof price === "number" ? formatNumber(price, 2) : String(price ?? "");
}

/** A placeholder: a real image would be an external request. The category sets its color. */
export function renderThumbnail(products, id) {
  const category = String(products[id]?.category ?? getTitle(products, id));
  const hue = [...category].reduce((hash, letter) => (hash * 31 + letter.codePointAt(0)) % 359, 7);
  const words = category
    .split(">")
    .at(-1)
    .trim()
    .split(/\s+/)
    .map((word) => [...word]);
  const letters = words.length > 1 ? [words[0][0], words[1][0]] : words[0].slice(0, 2);
  return h("span.thumbnail", { "--hue": hue, "aria-hidden": true }, letters.join(""));
}

export const renderProduct = (products, id, detail) =>
  h("span.product", renderThumbnail(products, id), h("span", getTitle(products, id), detail));

/** The id of an item, unless that already stands in for its title. */
export const renderItemId = (products, id) =>
  getTitle(products, id) !== id && h("span.id.note", id);

function renderReason({ item_id, source, reason }, products) {
  const describeClick = (id) => (id === item_id ? "its own click" : getTitle(products, id));
  const describeVisit = (id) =>
    id === item_id ? "an earlier click on it" : `a past visit to ${getTitle(products, id)}`;
  const causes = [
    ...reason.clicks.map((click) => [click.share, describeClick(click.item_id)]),
    ...reason.past_items.map((visit) => [visit.share, describeVisit(visit.item_id)]),
    ...reason.clusters.map((cluster) => [cluster.share, `cluster ${cluster.id}`]),
  ].sort((a, b) => b[0] - a[0]);
  const mainCauses = causes
    .filter(
      ([fraction], index) => index === 0 || (index === 1 && fraction >= MIN_SECOND_CAUSE_SHARE),
    )
    .map(([fraction, cause]) => `${cause} (${formatNumber(100 * fraction)}%)`);
  const boost = reason.boost ? `; a rule multiplies its odds by ${reason.boost}` : "";
  return h(
    "span.reason",
    h("span.source", { "data-source": source }, SOURCES[source] ?? source),
    h("span", mainCauses.length ? `from ${mainCauses.join(" and ")}` : "", boost),
  );
}

/** Render `items` with their reasons. `renderTitle` renders an item's title. */
export function renderRecommendations(items, products, renderTitle) {
  const maxScore = Math.max(...items.map((item) => item.score));
  const renderEntry = (item) =>
    h(
      "li",
      renderThumbnail(products, item.item_id),
      h(
        "div",
        h(
          "div.item-title",
          renderTitle(item.item_id),
          renderChips(item.reason.properties.slice(0, 1)),
        ),
        renderReason(item, products),
      ),
      renderBar(item.score / maxScore, formatNumber(item.score, 3)),
    );
  return h("ol.list", items.map(renderEntry));
}
