// Building pages from nodes. Text is only ever appended as text, so no title can become markup.

const SVG_TAGS = new Set(["svg", "path"]);

/** `h("a.card.wide", {href}, ...children)`. Keys that start with `--` are style variables. */
export function h(name, ...content) {
  const [tag, ...classes] = name.split(".");
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) node.classList.add(...classes);
  const attributes = content[0]?.constructor === Object ? content.shift() : {};
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("--")) node.style.setProperty(key, value);
    else node.setAttribute(key, value);
  }
  node.append(...content.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}

/** Make `current` equal `target`, keeping unchanged nodes and so the focus and the selection. */
export function patchNode(current, target) {
  if (current.isEqualNode(target)) return;
  // A browser extension may add attributes to an input, which must still keep what was typed.
  if (current.localName === "input" && current.name === target.name) return;
  const isSameElement = current.cloneNode().isEqualNode(target.cloneNode());
  if (!isSameElement || current.childNodes.length !== target.childNodes.length) {
    current.replaceWith(target);
    return;
  }
  const children = [...target.childNodes];
  [...current.childNodes].forEach((child, index) => patchNode(child, children[index]));
}

export const renderHeading = (title, scope) =>
  h("div.heading", h("h1", title), h("span.scope", scope));

export const renderCard = (title, note, ...content) =>
  h("section.card", h("div.title", h("h2", title), h("span.note", note)), content);

export const renderEmptyState = (text) => h("p.empty", text);

export function renderTable(headings, rows, emptyMessage) {
  if (!rows.length) return renderEmptyState(emptyMessage);
  const renderRow = (tag, cells) =>
    h(
      "tr",
      cells.map((cell) => h(tag, cell)),
    );
  const body = h(
    "tbody",
    rows.map((cells) => renderRow("td", cells)),
  );
  return h("div.scrolls", h("table", h("thead", renderRow("th", headings)), body));
}

export const renderBar = (fraction, text) =>
  h("span.bar", h("i", { "--fraction": (fraction || 0).toFixed(3) }), h("span", text));

export const renderChips = (texts) =>
  h(
    "span.chips",
    texts.map((text) => h("span.chip", text)),
  );

export const renderSessionLink = (id) =>
  h("a.id", { href: `#session/${encodeURIComponent(id)}` }, id);

export const sum = (numbers) => numbers.reduce((total, addend) => total + addend, 0);

export const formatNumber = (value, digits = 0) =>
  Number.isFinite(value)
    ? value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits })
    : "–";

export const formatPercent = (fraction) =>
  Number.isFinite(fraction) ? `${formatNumber(100 * fraction, 1)}%` : "–";

export const formatCount = (quantity, noun) =>
  `${formatNumber(quantity)} ${noun}${quantity === 1 ? "" : "s"}`;

export const formatTime = (ms) => new Date(ms).toLocaleTimeString("en-GB");

/** The local date, as in ISO 8601, and time. */
export const formatDateTime = (ms) => `${new Date(ms).toLocaleDateString("sv")} ${formatTime(ms)}`;

export function formatDuration(seconds) {
  if (seconds < 90) return `${formatNumber(Math.max(seconds, 0))} s`;
  return seconds < 5400 ? `${formatNumber(seconds / 60)} min` : `${formatNumber(seconds / 3600)} h`;
}
