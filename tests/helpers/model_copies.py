"""Make modified copies of the shipped models."""

import json
import shutil

from meltline_models.model_directory import SHIPPED_MODELS_DIRECTORY


def copy_model_with_class_names(output_directory, new_class_names):
    """Copy `icecore-sim` to `output_directory`, renaming classes by `new_class_names`, with no display names."""
    shutil.copytree(SHIPPED_MODELS_DIRECTORY / "icecore-sim", output_directory)
    manifest_path = output_directory / "manifest.json"
    manifest = json.loads(manifest_path.read_text())
    class_names = [new_class_names.get(name, name) for name in manifest["classes"]]
    changes = {
        "name": output_directory.name,
        "classes": class_names,
        "density_g_cm3": {},
        "display_names": {},
        "groups": {name: group for name, group in manifest["groups"].items() if name in class_names},
    }
    manifest_path.write_text(json.dumps(manifest | changes))
    return output_directory
