/** @file Types for Plotly, which is loaded as a classic script; `@types/plotly.js` declares its global `Plotly`. */

/** A trace, layout, axis, shape or annotation. The published types are for Plotly 3, and the pages use Plotly 4. */
export type PlotAttributes = Record<string, any>;
