/** @file The point cloud of a 3D object, in an orthographic view that is rotated by dragging or with the keyboard. */

/** @import { ParticleDetail } from "./types.js" */
import { getColumn } from "../../shared/arrays.js";
import { getTypedElement, resetCanvas } from "../../shared/dom.js";

/** Five equally spaced RGB colours of the viridis colour map. */
const DEPTH_COLOURS = [
  [68, 1, 84],
  [59, 82, 139],
  [33, 145, 140],
  [94, 201, 98],
  [253, 231, 37],
];
const DRAG_PX_PER_RADIAN = 80;
const MIN_RADIUS_UM = 0.1;

/** @type {ParticleDetail["cloud"]} */
let currentCloud = null;
let yawRad = 0.6;
let pitchRad = 0.7;
let usesImageColours = false;

/** Make the point cloud's canvas visible, and attach its event handlers. */
export function initialisePointCloudView() {
  document.body.classList.add("has-clouds");
  const canvas = getTypedElement("cloud", HTMLCanvasElement);
  canvas.onpointerdown = ({ pointerId }) => canvas.setPointerCapture(pointerId);
  canvas.onpointermove = ({ buttons, movementX, movementY }) => {
    if (buttons) rotatePointCloud(-movementX / DRAG_PX_PER_RADIAN, -movementY / DRAG_PX_PER_RADIAN);
  };
  new ResizeObserver(renderPointCloud).observe(canvas);
}

/**
 * Show `cloud`, or clear the canvas if there is none.
 * @param {ParticleDetail["cloud"]} cloud
 */
export function showPointCloud(cloud) {
  currentCloud = cloud;
  renderPointCloud();
}

/**
 * Add the given angles to the view's rotation.
 * @param {number} yawChangeRad
 * @param {number} pitchChangeRad
 */
export function rotatePointCloud(yawChangeRad, pitchChangeRad) {
  yawRad += yawChangeRad;
  pitchRad += pitchChangeRad;
  renderPointCloud();
}

/** Switch between colouring the points by depth and by their colour in the image. */
export function togglePointColours() {
  usesImageColours = !usesImageColours;
  renderPointCloud();
}

function renderPointCloud() {
  const canvas = getTypedElement("cloud", HTMLCanvasElement);
  const context = resetCanvas(canvas);
  canvas.dataset.points = String(currentCloud?.points_um.length ?? 0);
  if (!currentCloud) return;
  const pointsUm = currentCloud.points_um;
  const colours = usesImageColours ? currentCloud.colours : computeDepthColours(pointsUm);
  const shortSidePx = Math.min(canvas.width, canvas.height);
  const radiusUm = Math.max(...pointsUm.map((point) => Math.hypot(...point)), MIN_RADIUS_UM);
  const pxPerUm = shortSidePx / 2 / radiusUm;
  const dotSizePx = Math.max((1.6 * shortSidePx) / Math.sqrt(12 * pointsUm.length), 2);
  const dots = pointsUm.map((point, index) => ({ ...rotatePoint(point), colour: colours[index] }));
  dots.sort((first, second) => first.z - second.z);
  for (const { x, y, colour } of dots) {
    context.fillStyle = `rgb(${colour.join(" ")})`;
    context.fillRect(
      canvas.width / 2 + x * pxPerUm - dotSizePx / 2,
      canvas.height / 2 + y * pxPerUm - dotSizePx / 2,
      dotSizePx,
      dotSizePx,
    );
  }
}

/** @param {number[]} point */
function rotatePoint([x, y, z]) {
  const yAfterYaw = x * Math.sin(yawRad) + y * Math.cos(yawRad);
  return {
    x: x * Math.cos(yawRad) - y * Math.sin(yawRad),
    y: yAfterYaw * Math.cos(pitchRad) - z * Math.sin(pitchRad),
    z: yAfterYaw * Math.sin(pitchRad) + z * Math.cos(pitchRad),
  };
}

/** @param {number[][]} points */
function computeDepthColours(points) {
  const depths = getColumn(points, 2);
  const minDepth = Math.min(...depths);
  const depthRange = Math.max(...depths) - minDepth || 1;
  return depths.map((depth) => interpolateColour((depth - minDepth) / depthRange));
}

/** @param {number} fraction */
function interpolateColour(fraction) {
  const segmentCount = DEPTH_COLOURS.length - 1;
  const segmentIndex = Math.min(Math.floor(fraction * segmentCount), segmentCount - 1);
  const weight = fraction * segmentCount - segmentIndex;
  const endColour = DEPTH_COLOURS[segmentIndex + 1];
  return DEPTH_COLOURS[segmentIndex].map((start, channel) => start + (endColour[channel] - start) * weight);
}
