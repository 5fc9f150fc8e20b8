"""Each modality, which is a kind of analysis (flow, slide or 3D slide), has input formats and export formats."""

from typing import get_args

import pytest

from meltline.pipeline.modalities import MODALITIES
from meltline_drivers.formats.registry import list_input_formats
from meltline_results.run_config import ModalityName

pytestmark = pytest.mark.unit


@pytest.mark.parametrize("name", get_args(ModalityName.__value__))
def test_modality_has_input_formats_and_results(name):
    modality = MODALITIES[name]
    assert list_input_formats(modality.input_content)
    assert modality.results_class.export_formats
