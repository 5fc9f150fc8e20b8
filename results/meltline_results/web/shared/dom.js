/** @file Find and create DOM elements. Strings are always inserted as text nodes, never parsed as HTML. */

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const SVG_TAGS = new Set(["svg", "polygon", "image", "rect", "text"]);

/** @typedef {Node | string | false | null | undefined} Child A child node; `false`, `null` and `undefined` are skipped. */
/** @typedef {string | number | boolean | null | undefined | ((event: any) => unknown)} AttributeValue */

/**
 * Return the element with the given `id`, or throw if the page has none.
 * @param {string} id
 * @returns {HTMLElement}
 */
export function getElement(id) {
  return getTypedElement(id, HTMLElement);
}

/**
 * Return the element with the given `id`, or throw if it is not an instance of `elementType`.
 * @template {Element} T
 * @param {string} id
 * @param {new () => T} elementType
 * @returns {T}
 */
export function getTypedElement(id, elementType) {
  return queryElement(document, `#${id}`, elementType);
}

/**
 * Return the first match of `selector` in `parent`, or throw if it is not an instance of `elementType`.
 * @template {Element} T
 * @param {ParentNode} parent
 * @param {string} selector
 * @param {new () => T} elementType
 * @returns {T}
 */
export function queryElement(parent, selector, elementType) {
  const element = parent.querySelector(selector);
  if (!(element instanceof elementType)) throw new TypeError(`no ${elementType.name} matches selector '${selector}'`);
  return element;
}

/**
 * Return the `<input>` of `form` that has the given `name`.
 * @param {HTMLFormElement} form
 * @param {string} name
 * @returns {HTMLInputElement}
 */
export function getFormInput(form, name) {
  return queryElement(form, `[name=${name}]`, HTMLInputElement);
}

/**
 * Create an HTML or SVG element.
 * An attribute named `on<event>` adds an event listener. One whose value is `false`, `null` or `undefined` is omitted.
 * @param {string} tag
 * @param {Record<string, AttributeValue>} [attributes]
 * @param {...(Child | Child[])} children
 * @returns {HTMLElement | SVGElement}
 */
export function createElement(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.has(tag) ? document.createElementNS(SVG_NAMESPACE, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice("on".length), value);
    else if (isPresent(value)) element.setAttribute(name, String(value));
  }
  element.append(...children.flat().filter(isPresent));
  return element;
}

/**
 * Return whether `value` is anything but `false`, `null` or `undefined`.
 * @template T
 * @param {T | false | null | undefined} value
 * @returns {value is T}
 */
export function isPresent(value) {
  return value !== null && value !== undefined && value !== false;
}

/**
 * Clear `canvas`, match its resolution to its displayed size, and return its 2D context.
 * @param {HTMLCanvasElement} canvas
 * @returns {CanvasRenderingContext2D}
 */
export function resetCanvas(canvas) {
  const { clientWidth, clientHeight } = canvas;
  canvas.width = clientWidth * devicePixelRatio;
  canvas.height = clientHeight * devicePixelRatio;
  return /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
}
