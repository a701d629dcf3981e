// The demo's storefront. A click goes to Kafka, and shows here once its owner has read it.

import { fetchJson } from "./api.js";
import {
  renderCard,
  formatCount,
  renderEmptyState,
  h,
  renderHeading,
  renderSessionLink,
} from "./dom.js";
import {
  renderProduct,
  renderRecommendations,
  formatPrice,
  renderThumbnail,
  getTitle,
} from "./products.js";

const VISITOR_STORAGE_KEY = "yoda-storefront-visitor";
/** The widgets of each tab: a title, a placement and a list length. */
const WIDGETS = {
  home: [
    ["Recommended for you", "home", 6],
    ["Recently viewed", "recently_viewed", 4],
    ["Trending now", "trending", 4],
  ],
  product: [
    ["You may also like", "product", 6],
    ["Similar products", "similar", 4],
  ],
  cart: [["Frequently bought together", "cart", 6]],
};
const MAX_BASKET_ITEMS = 50;
let catalog = null;

/** The id outlives the tab. It is the session id too, so each ended visit joins its profile. */
function getVisitorId() {
  if (!localStorage.getItem(VISITOR_STORAGE_KEY)) {
    const id = `storefront-${Math.random().toString(36).slice(2, 10)}`;
    localStorage.setItem(VISITOR_STORAGE_KEY, id);
  }
  return localStorage.getItem(VISITOR_STORAGE_KEY);
}

/** Publish the click in a button's dataset; without an `item`, become a new visitor. */
export async function handleButtonClick({ item, type, eventId }) {
  if (item === undefined) {
    localStorage.removeItem(VISITOR_STORAGE_KEY);
    location.hash = "storefront";
    return;
  }
  const query = { id: getVisitorId(), item, type, ...(eventId && { event_id: eventId }) };
  await fetchJson("storefront", query, "POST");
  if (type === "view") location.hash = "storefront/product";
}

export async function renderStorefrontPage(_, requestedTab) {
  const tab = Object.hasOwn(WIDGETS, requestedTab) ? requestedTab : "home";
  catalog = await fetchJson("storefront");
  const id = getVisitorId();
  const { session, products, on_sale, worker } = await fetchJson("session", { id });
  const basket = listBasket(session?.clicks ?? []);
  const productGrid = catalog.item_ids.length
    ? h("div.product-grid", catalog.item_ids.map(renderProductTile))
    : renderEmptyState("Products appear when a model knows some that are on sale.");
  let cards;
  if (tab === "home") {
    cards = await renderWidgets(tab, id, []);
  } else if (tab === "product" && session) {
    const context = [["on_screen", session.clicks.at(-1).item_id]];
    const widgets = await renderWidgets(tab, id, context);
    cards = [renderCurrentProduct(id, session, products, on_sale), widgets];
  } else if (tab === "cart" && basket.length) {
    const context = basket.map((item) => ["basket", item]);
    cards = [renderBasket(basket, products), await renderWidgets(tab, id, context)];
  } else {
    const hint = tab === "cart" ? "Your cart is empty." : "Click a product to open its page.";
    cards = renderCard(tab === "cart" ? "Your cart" : "Product", "", renderEmptyState(hint));
  }
  return [
    renderHeading("Storefront", `Through Kafka to one worker: ${worker}`),
    renderTabs(tab, basket.length),
    h("div.columns.listing.shop", productGrid, h("div", cards)),
  ];
}

/** Return the items that `clicks` added to the cart and did not buy afterwards. */
function listBasket(clicks) {
  const basket = new Set();
  for (const { item_id: item, type } of clicks) {
    if (type === "cart") basket.add(item);
    if (type === "purchase") basket.delete(item);
  }
  return [...basket].slice(-MAX_BASKET_ITEMS);
}

function renderTabs(currentTab, basketSize) {
  const labels = { home: "Home", product: "Product", cart: `Cart (${basketSize})` };
  const links = Object.entries(labels).map(([tab, label]) =>
    h("a", { href: `#storefront/${tab}`, ...(tab === currentTab && { "aria-current": "page" }) }, label),
  );
  return h("div.tabs", links, h("button.plain", "New visitor"));
}

function renderBasket(basket, products) {
  const lines = basket.map((item) =>
    h("li", renderProduct(products, item), h("b", formatPrice(products, item))),
  );
  return renderCard("Your cart", formatCount(basket.length, "item"), h("ul.lines", lines));
}

const renderButton = (name, item, type, ...content) =>
  h(`button.${name}`, { "data-item": item, "data-type": type }, content);

const renderProductTile = (item) =>
  renderButton(
    "product-tile",
    item,
    "view",
    renderThumbnail(catalog.products, item),
    h("span", getTitle(catalog.products, item)),
    h("b", formatPrice(catalog.products, item)),
  );

function renderCurrentProduct(id, { clicks }, products, onSale) {
  const { item_id: item, type, ts } = clicks.at(-1);
  const renderAction = (name, action, label) => {
    const node = renderButton(name, item, action, label);
    // A repeat before the page has updated has the same id, and so counts once.
    node.dataset.eventId = `${action}-after-${ts}`;
    node.disabled = type === action;
    return node;
  };
  const actions = h(
    "div.actions",
    onSale.includes(item)
      ? [renderAction("primary", "cart", "Add to cart"), renderAction("plain", "purchase", "Buy")]
      : h("span.state.bad", "No longer on sale"),
  );
  return renderCard(
    { view: "Looking at", cart: "In your cart", purchase: "Bought" }[type],
    [`${formatCount(clicks.length, "click")} in `, renderSessionLink(id)],
    h(
      "div.viewing",
      renderThumbnail(products, item),
      h("strong", getTitle(products, item)),
      actions,
    ),
  );
}

/** Render the widgets of `tab` for visitor `id`. `context` has further query parameters. */
function renderWidgets(tab, id, context) {
  const renderWidget = async ([title, placement, top]) => {
    const query = [...Object.entries({ id, placement, top }), ...context];
    const { list, products, error } = await fetchJson("preview", query);
    if (error) throw new Error(error);
    const renderTitle = (item) => renderButton("link", item, "view", getTitle(products, item));
    const content = list.items.length
      ? renderRecommendations(list.items, products, renderTitle)
      : renderEmptyState("Click a product, and watch this list change.");
    return renderCard(title, `placement ${placement}`, content);
  };
  return Promise.all(WIDGETS[tab].map(renderWidget));
}
