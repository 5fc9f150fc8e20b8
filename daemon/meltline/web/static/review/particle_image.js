/** @file Draw a set of particles at one scale, with a scale bar. */

/** @import { Particle } from "./types.js" */
import { computeQuantile } from "../../shared/arrays.js";
import { createElement } from "../../shared/dom.js";
import { formatNumber } from "../../shared/formatting.js";
import { floorToNiceNumber } from "../../shared/scale_bar.js";

const MAX_SCALE_BAR_PX = 100;
/** This fraction of the particles fit. Larger ones are reduced and labelled, so that the others stay legible. */
const FITTED_FRACTION = 0.85;
const MIN_LABELLED_REDUCTION = 1.05;

/**
 * The unit is a micrometre, or an image pixel if a particle has no pixel size.
 * @typedef {{isInMicrometres: boolean, pxPerUnit: number, maxSidePx: number}} GalleryScale
 */

/**
 * Return the scale at which most of `particles` fit a square of `maxSidePx`.
 * @param {Particle[]} particles
 * @param {number} maxSidePx
 * @returns {GalleryScale}
 */
export function computeGalleryScale(particles, maxSidePx) {
  const isInMicrometres = particles.every((particle) => particle.um_per_px);
  const longSides = particles.map(
    (particle) => Math.max(particle.width_px, particle.height_px) * getUnitsPerPx(particle, isInMicrometres),
  );
  return { isInMicrometres, pxPerUnit: maxSidePx / (computeQuantile(longSides, FITTED_FRACTION) || 1), maxSidePx };
}

/**
 * Create the image of `particle`, followed by the factor by which it was reduced, if it was.
 * @param {Particle} particle
 * @param {GalleryScale} scale
 * @returns {(Element | string | false)[]}
 */
export function createScaledImage(particle, { isInMicrometres, pxPerUnit, maxSidePx }) {
  const zoom = getUnitsPerPx(particle, isInMicrometres) * pxPerUnit;
  const width = particle.width_px * zoom;
  const height = particle.height_px * zoom;
  const reduction = Math.max(width / maxSidePx, height / maxSidePx, 1);
  const attributes = {
    src: particle.image,
    alt: "",
    width: width / reduction,
    height: height / reduction,
    draggable: "false",
  };
  return [
    particle.image ? createElement("img", attributes) : "No image",
    reduction > MIN_LABELLED_REDUCTION && createElement("small", {}, `÷${reduction.toFixed(1)}`),
  ];
}

/**
 * Create a bar of a round length, followed by that length.
 * @param {GalleryScale} scale
 * @returns {(Element | string)[]}
 */
export function createScaleBar({ isInMicrometres, pxPerUnit }) {
  const barLength = floorToNiceNumber(MAX_SCALE_BAR_PX / pxPerUnit);
  return [
    createElement("i", { class: "scale-bar", style: `width: ${barLength * pxPerUnit}px` }),
    `${formatNumber(barLength)} ${isInMicrometres ? "µm" : "px"}`,
  ];
}

/**
 * @param {Particle} particle
 * @param {boolean} isInMicrometres
 */
function getUnitsPerPx(particle, isInMicrometres) {
  return isInMicrometres ? (particle.um_per_px ?? 1) : 1;
}
