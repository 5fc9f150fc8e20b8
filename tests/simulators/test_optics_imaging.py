"""Test the wave-optics microscope and the camera against analytic results."""

import dataclasses
import math

import numpy as np
import pytest

from meltline_simulators.optics import (
    Microscope,
    PhaseObject,
    RenderedParticle,
    capture_crop,
    create_particle,
    render_particle,
    sample_microscope,
)

pytestmark = pytest.mark.unit

GRID_UM_PER_PX = 0.2
IDEAL = Microscope(um_per_px=GRID_UM_PER_PX, numerical_aperture=0.6, stray_light=0, glare=0, blur_um=0)
COORDINATES_UM = (np.arange(200) - 99.5) * GRID_UM_PER_PX
X_UM, Y_UM = np.meshgrid(COORDINATES_UM, COORDINATES_UM)
RADIUS_UM = np.hypot(X_UM, Y_UM)


def build_object(optical_path_um=0.0, optical_depth=0.0, height_um=0.0, coverage=1.0):
    maps = [optical_path_um, optical_depth, height_um, coverage]
    return PhaseObject(*(np.broadcast_to(values, X_UM.shape).astype(np.float32) for values in maps), GRID_UM_PER_PX)


def render_object(particle, **changes):
    return render_particle(particle, dataclasses.replace(IDEAL, **changes))


def crop_to_mask(rendered):
    rows, columns = np.nonzero(rendered.mask)
    return rendered.intensity[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]


def measure_modulation(rendered, period_um):
    """Return the amplitude of the cosine of `period_um` in the central 20 µm of a full-grid object's image."""
    profile = crop_to_mask(rendered)[100, 50:150]
    return 2 * np.mean((profile - profile.mean()) * np.cos(2 * np.pi * COORDINATES_UM[50:150] / period_um))


def test_empty_field_has_unit_intensity():
    rng = np.random.default_rng(0)
    for _ in range(10):
        rendered = render_particle(build_object(coverage=0), sample_microscope(rng))
        np.testing.assert_allclose(rendered.intensity, 1, atol=1e-4)
        assert not rendered.mask.any()


@pytest.mark.parametrize(("optical_depth", "stray_light"), [(0.5, 0), (1.5, 0), (1.5, 0.2), (20, 0.3)])
def test_absorbing_plate_follows_beer_lambert_law(optical_depth, stray_light):
    rendered = render_object(build_object(optical_depth=optical_depth), stray_light=stray_light)
    expected = stray_light + (1 - stray_light) * math.exp(-optical_depth)
    assert crop_to_mask(rendered)[80:120, 80:120].mean() == pytest.approx(expected, abs=0.003)


@pytest.mark.parametrize("defocus_um", [-15, 15])
def test_phase_object_conserves_energy_if_pupil_collects_all_light(defocus_um):
    rendered = render_object(build_object(0.5 * np.exp(-((RADIUS_UM / 5) ** 2))), defocus_um=defocus_um)
    deviation = rendered.intensity - 1
    assert np.abs(deviation).max() > 0.4
    assert abs(deviation.sum()) < 0.01 * np.abs(deviation).sum()


# Averaging onto the propagation grid attenuates the transmitted wave, which has 0.08 cycles a pixel there.
@pytest.mark.parametrize(("slope", "expected"), [(0.1, np.sinc(0.08) ** 2), (0.5, 0)])
def test_prism_is_dark_if_it_deflects_light_beyond_aperture(slope, expected):
    rendered = render_object(build_object(slope * X_UM), numerical_aperture=0.3, condenser_aperture=0.1)
    assert crop_to_mask(rendered)[80:120, 80:120].mean() == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("defocus_um", [-12, -4, 0, 4, 12])
def test_weak_phase_grating_follows_contrast_transfer_function(defocus_um):
    period_um = 4
    path_amplitude_um = 0.004
    grating = build_object(path_amplitude_um * np.cos(2 * np.pi * X_UM / period_um))
    rendered = render_object(grating, condenser_aperture=0, defocus_um=defocus_um)
    phase_amplitude = 2 * math.pi * path_amplitude_um / IDEAL.wavelength_um
    expected = 2 * phase_amplitude * math.sin(math.pi * IDEAL.wavelength_um * defocus_um / (1.333 * period_um**2))
    assert measure_modulation(rendered, period_um) == pytest.approx(expected, abs=0.003)


def test_condenser_extends_resolution_beyond_coherent_limit():
    # The coherent limit is 0.55 / 0.6 = 0.92 µm, and the incoherent one is half of that.
    period_um = 2 / 3
    grating = build_object(optical_depth=0.1 * (1 - np.cos(2 * np.pi * X_UM / period_um)))
    assert abs(measure_modulation(render_object(grating, condenser_aperture=0), period_um)) < 0.001
    assert measure_modulation(render_object(grating, condenser_aperture=0.5), period_um) > 0.01


@pytest.mark.parametrize("sign", [-1, 1])
def test_blur_grows_with_defocus(sign):
    disc = build_object(optical_depth=np.where(RADIUS_UM < 10, 5, 0))
    images = [render_object(disc, defocus_um=sign * distance_um).intensity for distance_um in (0, 5, 15, 40)]
    edge_slopes = [np.abs(np.diff(image)).max() for image in images]
    assert edge_slopes == sorted(edge_slopes, reverse=True)
    assert edge_slopes[0] > 4 * edge_slopes[-1]


@pytest.mark.parametrize("sign", [-1, 1])
def test_tilted_object_is_sharp_where_it_crosses_focal_plane(sign):
    discs = np.where(np.hypot(np.abs(X_UM) - 14, Y_UM) < 3, 5, 0)
    tilted = build_object(optical_depth=discs, height_um=0.5 * X_UM)
    slopes = np.abs(np.diff(crop_to_mask(render_object(tilted, defocus_um=sign * 7)), axis=0))
    sharp_half, blurred_half = np.hsplit(slopes, 2)[::sign]
    assert sharp_half.max() > 1.5 * blurred_half.max()


@pytest.mark.parametrize(("um_per_px", "aperture"), [(0.2752, 0.35), (1.8, 0.11)])
def test_bubble_has_dark_ring_and_bright_centre(um_per_px, aperture):
    bubble = create_particle("bubble", 80, np.random.default_rng(0))
    rendered = render_particle(bubble, Microscope(um_per_px, aperture, aperture / 2, stray_light=0))
    rows, columns = np.indices(rendered.mask.shape)
    radius_um = um_per_px * np.hypot(rows - rows[rendered.mask].mean(), columns - columns[rendered.mask].mean())
    assert rendered.intensity[radius_um < 2].mean() > 0.6
    assert rendered.intensity[(radius_um > 28) & (radius_um < 34)].max() < 0.05
    assert rendered.intensity[radius_um > 48].mean() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("um_per_px", [0.2752, 0.7])
@pytest.mark.parametrize("diameter_um", [5, 12, 30, 90])
def test_thresholded_image_has_true_size_and_position(diameter_um, um_per_px):
    particle = create_particle("dust", diameter_um, np.random.default_rng(1), style="opaque")
    rendered = render_particle(particle, Microscope(um_per_px, stray_light=0))
    is_dark = rendered.intensity < 0.4
    measured_um = 2 * math.sqrt(is_dark.sum() / math.pi) * um_per_px
    # An opaque grain's dark edge extends up to 1.5 pixels of its maps beyond the outline.
    assert 0 < (measured_um - diameter_um) / 2 < 1.5 * particle.um_per_px
    np.testing.assert_allclose(np.argwhere(is_dark).mean(0), np.argwhere(rendered.mask).mean(0), atol=0.5)


def test_crop_is_padded_bounding_box_with_noise():
    intensity = np.ones((60, 80), np.float32)
    intensity[20:30, 25:55] = 0.25
    rendered = RenderedParticle(intensity, np.zeros(intensity.shape, bool), 1.0)
    crop = capture_crop(rendered, np.random.default_rng(0), background_level=160, padding_px=4)
    assert crop.dtype == np.uint8
    assert crop.shape == (18, 38)
    assert crop[4:-4, 4:-4].mean() == pytest.approx(40, abs=0.5)
    assert crop[:4].mean() == pytest.approx(160, abs=0.5)
    assert 0.3 < crop[:4].std() < 2.5


def test_crop_contains_faint_particle_and_saturates_highlights():
    intensity = np.full((40, 40), 3, np.float32)
    mask = np.zeros(intensity.shape, bool)
    mask[1:11, 20:25] = True
    crop = capture_crop(RenderedParticle(intensity, mask, 1.0), np.random.default_rng(0), padding_px=3)
    assert crop.shape == (14, 11)
    assert crop.min() == 255


@pytest.mark.parametrize(
    ("name", "value"),
    [("um_per_px", 0), ("numerical_aperture", 1.4), ("condenser_aperture", 0.5), ("defocus_um", math.nan)],
)
def test_microscope_rejects_value_out_of_range(name, value):
    with pytest.raises(ValueError, match=f"{name} must be between"):
        Microscope(**{name: value})


def test_oversized_image_is_refused():
    with pytest.raises(ValueError, match="image side above 8192 px"):
        render_particle(create_particle("bead", 2000, np.random.default_rng(0)), Microscope(um_per_px=0.1))
