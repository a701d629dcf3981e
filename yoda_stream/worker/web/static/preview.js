// The list that a request would get, with its reasons and the effect of each rule.

import { fetchJson } from "./api.js";
import { h, renderCard, renderEmptyState, renderHeading, renderTable } from "./dom.js";
import { getTitle, renderItemId, renderProduct, renderRecommendations } from "./products.js";

const DEFAULT_PLACEMENT = "product";
const FILTER_EXAMPLE = '{"price": {"max": 30}, "brand": {"not": "Acme"}}';
const ID_LIST_FIELDS = {
  on_screen: "On screen",
  basket: "In the basket",
  exclude_items: "Excluded",
};

const getFieldValue = (name) => document.querySelector(`main [name=${name}]`)?.value.trim() ?? "";

function buildQuery() {
  const idParameters = Object.keys(ID_LIST_FIELDS).flatMap((name) =>
    getFieldValue(name)
      .split(",")
      .map((id) => [name, id.trim()]),
  );
  return [
    ["placement", getFieldValue("placement") || DEFAULT_PLACEMENT],
    ["id", getFieldValue("visitor")],
    ["filter", getFieldValue("filter")],
    ...idParameters,
  ].filter(([, value]) => value);
}

export async function renderPreviewPage() {
  const [options, preview] = await Promise.all([
    fetchJson("preview-options"),
    fetchJson("preview", buildQuery()),
  ]);
  // The form keeps its position among the nodes, so a refresh preserves what was typed.
  return [
    renderHeading("Preview", `Served by worker ${preview.worker}`),
    h(
      "div.columns.preview",
      renderForm(options),
      h("div", preview.error ? renderError(preview.error) : renderResult(preview)),
    ),
  ];
}

function renderForm({ placements, products }) {
  const renderField = (label, control) => h("label", h("span.note", label), control);
  const renderInput = (name, placeholder, attributes = {}) =>
    h("input", { name, placeholder, autocomplete: "off", spellcheck: false, ...attributes });
  const placementOptions = placements.map((name) =>
    h("option", name === DEFAULT_PLACEMENT ? { selected: "" } : {}, name),
  );
  const productOptions = Object.keys(products).map((id) =>
    h("option", { value: id }, getTitle(products, id)),
  );
  return renderCard(
    "Request",
    "nothing is stored",
    renderField("Placement", h("select", { name: "placement" }, placementOptions)),
    renderField("Visitor or session id", renderInput("visitor", "A new visitor")),
    ...Object.entries(ID_LIST_FIELDS).map(([name, label]) =>
      renderField(label, renderInput(name, "Item ids, with commas between", { list: "products" })),
    ),
    renderField("Filter, as JSON", renderInput("filter", FILTER_EXAMPLE)),
    h("datalist", { id: "products" }, productOptions),
  );
}

const renderError = (message) => renderCard("Invalid request", "", h("p.request-error", message));

function renderResult({ list, products }) {
  const renderTitle = (id) => [h("strong", getTitle(products, id)), renderItemId(products, id)];
  const content = list.items.length
    ? renderRecommendations(list.items, products, renderTitle)
    : renderEmptyState("No item is eligible.");
  const rows = list.rule_effects.map((effect) => [
    renderProduct(products, effect.item_id, renderItemId(products, effect.item_id)),
    h("span.effect", renderChange(effect), h("span", effect.rules.join("; "))),
  ]);
  const effects = renderTable(["Product", "Effect and rule"], rows, "No rule changed this list.");
  return [
    renderCard("What the rules did", "against the model's own ranking", effects),
    renderCard("The list, and why", `model ${list.model}`, content),
  ];
}

function renderChange({ model_position: from, position: to }) {
  if (to === null) return h("span.state.bad", `removed from ${from}`);
  if (from === null) return h("span.state.good", `added at ${to}`);
  return h("span.state.good", from === to ? `stays at ${to}` : `moved from ${from} to ${to}`);
}
