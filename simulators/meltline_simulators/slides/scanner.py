"""Render the objects on a slide as a scanner images them, one focal plane at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from meltline_core.types import Array, Image
from meltline_simulators.slides.specimen import SlideObject
from meltline_simulators.slides.sprite import SPRITE_UM_PER_PX, Rng, blur_image, sample_log_uniform

_SPECK_LAYER_COUNT = 2
_MAX_BLUR_UM = 6.0


@dataclass(frozen=True)
class SimulatedScanner:
    """The optics, illumination and focal planes of a slide scanner."""

    um_per_px: float = 0.225
    plane_count: int = 9
    z_step_um: float = 3.0
    in_focus_blur_um: float = 0.25
    defocus_blur_per_um: float = 0.2
    """The blur's standard deviation in µm, per µm of defocus."""
    halo_strength: float = 0.6
    """The gain of the bright refraction fringe at an object's edge."""
    illumination_rgb: tuple[float, ...] = (235, 232, 236)
    shading: float = 0.02
    """The standard deviation of the illumination across the image, as a fraction of its level."""
    noise_sigma: float = 1.5
    """The standard deviation of the sensor noise, in 8-bit levels."""

    @classmethod
    def generate_random(cls, rng: Rng, um_per_px: float) -> SimulatedScanner:
        """Return a scanner with random optics, for varied training data."""
        plane_count = int(rng.choice([1, 3, 5, 7, 9, 9]))
        tint = np.exp(rng.normal(0, sample_log_uniform(rng, 0.01, 0.2), 3))
        return cls(
            um_per_px,
            plane_count,
            rng.uniform(2, 4) * (9 / plane_count) ** 0.5,
            in_focus_blur_um=sample_log_uniform(rng, 0.15, 0.8),
            defocus_blur_per_um=sample_log_uniform(rng, 0.08, 0.28),
            halo_strength=sample_log_uniform(rng, 0.15, 2),
            illumination_rgb=tuple(tint / tint.max() * rng.uniform(150, 258)),
            shading=sample_log_uniform(rng, 0.005, 0.08),
            noise_sigma=sample_log_uniform(rng, 0.3, 2.5),
        )

    @property
    def depths_um(self) -> list[float]:
        """The depth of each focal plane, centred on 0."""
        return [(index - (self.plane_count - 1) / 2) * self.z_step_um for index in range(self.plane_count)]

    def compute_blur_px(self, out_of_focus_um: float) -> float:
        """Return the standard deviation of the Gaussian blur at `out_of_focus_um` from the focal plane."""
        blur_um = float(np.hypot(self.in_focus_blur_um, self.defocus_blur_per_um * out_of_focus_um))
        return min(blur_um, _MAX_BLUR_UM) / self.um_per_px

    def render_planes(
        self, rng: Rng, slide_objects: Sequence[SlideObject], size_px: tuple[int, int], specks_per_mm2: float
    ) -> Iterator[Image]:
        """Yield an RGB image of `size_px` (width, height) for each of `depths_um`."""
        width, height = size_px
        layers = [self._resample_layers(slide_object) for slide_object in slide_objects]
        speck_layers = [
            self._draw_speck_layer(rng, size_px, specks_per_mm2 / _SPECK_LAYER_COUNT) for _ in range(_SPECK_LAYER_COUNT)
        ]
        shading_gain = 1 + self.shading * rng.standard_normal((3, 3, 1)) * np.ones(3)
        illumination = cv2.resize(
            (shading_gain * self.illumination_rgb).astype(np.float32), size_px, interpolation=cv2.INTER_CUBIC
        )
        # Each plane uses the same noise, shifted by one row.
        noise = rng.standard_normal((height + self.plane_count, width, 3), np.float32) * np.float32(self.noise_sigma)
        for plane_index, z_um in enumerate(self.depths_um):
            speck_density = sum(
                blur_image(layer, self.compute_blur_px(z_um - depth_um)) for layer, depth_um in speck_layers
            )
            density = cv2.cvtColor(np.asarray(speck_density), cv2.COLOR_GRAY2RGB)
            for slide_object, (equator, surface) in zip(slide_objects, layers, strict=True):
                self._add_object_density(
                    density, slide_object, self._apply_defocus(slide_object, equator, surface, z_um)
                )
            yield (
                (illumination * cv2.exp(-density) + noise[plane_index : plane_index + height])
                .clip(0, 255)
                .astype(np.uint8)
            )

    def _resample_layers(self, slide_object: SlideObject) -> list[Array]:
        """Return the equator and surface densities at the scanner's pixel size, padded for the widest blur."""
        sprite = slide_object.sprite
        side_px = max(round(len(sprite.mask) * SPRITE_UM_PER_PX / self.um_per_px), 1)
        interpolation = cv2.INTER_AREA if self.um_per_px > SPRITE_UM_PER_PX else cv2.INTER_CUBIC
        max_defocus_um = self.z_step_um * self.plane_count / 2 + abs(slide_object.z_um)
        pad_px = round(2 * self.compute_blur_px(max_defocus_um)) + 2
        layers: list[Array] = []
        for density in (sprite.equator_density, sprite.surface_density):
            resized = cv2.resize(density, (side_px, side_px), interpolation=interpolation)
            layers.append(cv2.copyMakeBorder(resized, pad_px, pad_px, pad_px, pad_px, cv2.BORDER_CONSTANT))
        return layers

    def _apply_defocus(self, slide_object: SlideObject, equator: Array, surface: Array, z_um: float) -> Array:
        """Return the object's optical density as imaged in the focal plane at `z_um`, from its two sprite layers."""
        defocus_um = z_um - slide_object.z_um
        surface_height_um = min(len(slide_object.sprite.mask) * SPRITE_UM_PER_PX / 10, 5)
        blurred_equator = blur_image(equator, self.compute_blur_px(defocus_um))
        blurred_surface = blur_image(surface, self.compute_blur_px(defocus_um + surface_height_um))
        density = blurred_equator + blurred_surface
        # Refraction causes a bright fringe (the Becke line), which crosses the edge as the defocus changes sign.
        fringe = density - blur_image(density, 1 / self.um_per_px)
        fringe_gain = np.float32(self.halo_strength * slide_object.refraction * (1 + 2 * np.tanh(defocus_um / 3)))
        return np.asarray(density + fringe * fringe_gain)

    def _add_object_density(self, density: Array, slide_object: SlideObject, object_density: Array) -> None:
        side_px = len(object_density)
        left = round(slide_object.x_um / self.um_per_px - side_px / 2)
        top = round(slide_object.y_um / self.um_per_px - side_px / 2)
        region = density[max(top, 0) : max(top + side_px, 0), max(left, 0) : max(left + side_px, 0)]
        if region.size:
            visible_density = object_density[max(-top, 0) :, max(-left, 0) :][: region.shape[0], : region.shape[1]]
            region += cv2.merge([visible_density * absorption for absorption in slide_object.absorption_rgb])

    def _draw_speck_layer(self, rng: Rng, size_px: tuple[int, int], specks_per_mm2: float) -> tuple[Array, float]:
        """Return the optical density of a layer of dust specks, and its depth in µm."""
        layer = np.zeros(size_px[::-1], np.float32)
        for _ in range(rng.poisson(specks_per_mm2 * layer.size * self.um_per_px**2 / 1e6)):
            semi_axes_px = [round(sample_log_uniform(rng, 0.2, 1.8) / self.um_per_px) for _ in range(2)]
            centre_px = rng.integers(size_px).tolist()
            cv2.ellipse(
                layer, centre_px, semi_axes_px, rng.uniform(0, 180), 0, 360, sample_log_uniform(rng, 0.1, 1.5), -1
            )
        return layer, rng.uniform(-8, 8)
