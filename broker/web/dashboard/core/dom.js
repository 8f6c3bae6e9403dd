// Views describe elements with `h`, and the page is then changed only where it differs from that. So focus,
// selection and scrolling outlast an update. A string only ever becomes a text node or an attribute's value.

const SVG = "http://www.w3.org/2000/svg";
const PROPERTIES = new Set(["value", "checked", "selected", "indeterminate"]);
const described = new WeakMap();
let root;
let scheduled = false;

/**
 * `selector` is a tag followed by any classes, as in `a.button`. A child that is null or false is left out.
 * Besides attributes and handlers there are `key`, which identifies an element among its siblings, `style`,
 * which is an object, and `after`, which is called with the element after each update.
 */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const given = rest[0]?.constructor === Object ? rest.shift() : {};
  const className = [...classes, given.class].filter(Boolean).join(" ");
  return new Description(tag || "div", { ...given, class: className || undefined }, flatten(rest));
}

class Description {
  constructor(tag, attributes, children) {
    Object.assign(this, { tag, attributes, children });
  }
}

function flatten(children) {
  return children
    .flat(Infinity)
    .filter((child) => child != null && child !== false && child !== "")
    .map((child) => (child instanceof Description ? child : String(child)));
}

export function mount(element, view) {
  root = () => render(element, view());
  redraw();
}

export function redraw() {
  if (scheduled) return;
  scheduled = true;
  queueMicrotask(() => {
    scheduled = false;
    root();
  });
}

export function render(parent, ...wanted) {
  const identity = (one) => (typeof one === "object" ? `${one.tag} ${kindOf(one.attributes)}` : "text");
  const unused = Map.groupBy([...parent.childNodes], (node) => identity(described.get(node)));
  const pairs = flatten(wanted).map((child) => [child, unused.get(identity(child))?.shift()]);
  // Removing comes first, because an element loses its focus if it has to be moved past one that is to go.
  for (const node of [...unused.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const [child, old] of pairs) {
    const node = old ?? create(parent, child);
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
    if (typeof child === "object") update(node, child);
    else setText(node, child);
  }
}

function kindOf({ key, class: className }) {
  return key ?? className?.split(" ", 1)[0];
}

function create(parent, child) {
  if (typeof child !== "object") return document.createTextNode("");
  const inSvg = child.tag === "svg" || parent.namespaceURI === SVG;
  return inSvg ? document.createElementNS(SVG, child.tag) : document.createElement(child.tag);
}

function setText(node, text) {
  // Appending keeps what the reader has selected in a growing log.
  if (!text.startsWith(node.data)) node.data = text;
  else if (text.length > node.length) node.appendData(text.slice(node.length));
}

function update(element, description) {
  const before = described.get(element)?.attributes ?? {};
  described.set(element, description);
  for (const name of Object.keys({ ...before, ...description.attributes })) {
    const value = description.attributes[name];
    if (name === "style") setStyle(element, before.style, value);
    else if (name.startsWith("on")) element[name] = value && ((event) => void (value(event), redraw()));
    else if (PROPERTIES.has(name)) setProperty(element, name, before[name], value);
    else if (value !== before[name] && name !== "key" && name !== "after") setAttribute(element, name, value);
  }
  render(element, description.children);
  description.attributes.after?.(element);
}

function setStyle(element, before = {}, style = {}) {
  for (const name of Object.keys({ ...before, ...style })) {
    if (style[name] !== before[name]) element.style.setProperty(name, style[name] ?? "");
  }
}

function setProperty(element, name, before, value) {
  if (name !== "value") element[name] = Boolean(value);
  // What somebody is typing must not be overwritten.
  else if (value !== before && element !== document.activeElement) element.value = value ?? "";
}

function setAttribute(element, name, value) {
  if (value == null || (value === false && !name.startsWith("aria-"))) element.removeAttribute(name);
  else element.setAttribute(name, value === true && !name.startsWith("aria-") ? "" : value);
}
