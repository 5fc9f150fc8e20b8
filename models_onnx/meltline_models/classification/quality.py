"""Recognise a quality model, which filters out poorly segmented objects, and combine it with a morphotype model.

Both classify the objects of a phytolith slide. A morphotype is a phytolith's shape class.
"""

from meltline_core.errors import ModelError
from meltline_core.schema.class_names import WELL_SEGMENTED, is_poor_quality
from meltline_core.text_normalisation import find_name_ignoring_case
from meltline_core.user_message import Setting
from meltline_models.classification.manifest import ClassifierManifest


def is_quality_model(manifest: ClassifierManifest) -> bool:
    """Return whether the classes are `WELL_SEGMENTED` and otherwise only poor-quality classes."""
    return [name for name in manifest.classes if not is_poor_quality(name)] == [WELL_SEGMENTED]


def combine_manifests(
    quality_manifest: ClassifierManifest, morphotype_manifest: ClassifierManifest
) -> ClassifierManifest:
    """Return a manifest for both stages. It has no confusion counts, because none were measured for the pair."""
    for name in morphotype_manifest.classes:
        if find_name_ignoring_case(name, quality_manifest.classes):
            raise ModelError(
                t"{morphotype_manifest.name} and {quality_manifest.name} both have a class {name}; "
                t"train with {Setting('stage', 'morphotype')}"
            )
    is_simulated = quality_manifest.training_data.simulated or morphotype_manifest.training_data.simulated
    # The pair counts as linear only if both can estimate their missing measurements.
    has_required_features = bool(quality_manifest.features) and not quality_manifest.estimates_missing_features
    calibration = morphotype_manifest.trust
    classes = (*morphotype_manifest.classes, *filter(is_poor_quality, quality_manifest.classes))
    naming = quality_manifest.naming.merge_naming(morphotype_manifest.naming).apply_to_classes(classes)
    return morphotype_manifest.model_copy(
        update={
            "name": f"{quality_manifest.name}, then {morphotype_manifest.name}",
            "classes": classes,
            "validated": quality_manifest.validated and morphotype_manifest.validated,
            **naming.manifest_fields,
            "features": quality_manifest.features | morphotype_manifest.features,
            "linear": None if has_required_features else morphotype_manifest.linear,
            "cloud": quality_manifest.cloud or morphotype_manifest.cloud,
            "training_data": morphotype_manifest.training_data.model_copy(update={"simulated": is_simulated}),
            "trust": calibration.without_outcomes() if calibration else None,
        }
    )
