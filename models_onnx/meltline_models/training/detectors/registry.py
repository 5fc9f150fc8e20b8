"""The registry of detector networks for training.

To add an architecture, write a module with a `DetectorNetwork` and add it to `NETWORK_CLASSES`. Register its decoder
and capabilities in `detection.architectures`, and its name in `architecture_names`.
"""

from meltline_models.architecture_names import DetectorArchitecture
from meltline_models.detection.manifest import DetectorManifest
from meltline_models.training.detectors.centre_heatmap import CentreHeatmapNetwork
from meltline_models.training.detectors.feng import FengNetwork
from meltline_models.training.detectors.network import DetectorNetwork
from meltline_models.training.detectors.retinanet import RetinaNetNetwork
from meltline_models.training.detectors.unet import UNet

DEFAULT_ARCHITECTURE: DetectorArchitecture = "fast"
NETWORK_CLASSES: dict[DetectorArchitecture, type[DetectorNetwork]] = {
    "fast": CentreHeatmapNetwork,
    "feng": FengNetwork,
    "multifocal": RetinaNetNetwork,
    "segmenter": UNet,
}


def build_detector_network(manifest: DetectorManifest, pretrained: bool) -> DetectorNetwork:
    """Return an untrained network for `manifest`, with ImageNet weights in its backbone if `pretrained`."""
    return NETWORK_CLASSES[manifest.method].from_manifest(manifest, pretrained)
