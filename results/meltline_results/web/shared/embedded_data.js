/** @file Read the JSON that `meltline_results.web.write_page` embeds in an offline page. */

import { getElement } from "./dom.js";

/**
 * Return the parsed `script_data` of the page.
 * @returns {any}
 */
export function readEmbeddedData() {
  return JSON.parse(getElement("data").textContent);
}
