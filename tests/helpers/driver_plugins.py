"""Install device drivers as a plug-in package in a temporary directory."""

import os


def install_drivers(directory, source, **class_names):
    """Return an environment in which `class_names` maps driver names to classes in the Python code `source`."""
    metadata_directory = directory / "plugins-1.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: plugins\nVersion: 1")
    entry_points = [f"{name} = plugins:{class_name}" for name, class_name in class_names.items()]
    (metadata_directory / "entry_points.txt").write_text("\n".join(["[meltline.drivers]", *entry_points]))
    (directory / "plugins.py").write_text(source)
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(directory), os.environ.get("PYTHONPATH")]))}
