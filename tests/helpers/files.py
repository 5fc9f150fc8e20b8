"""Write, edit and list small files."""


def write_pipeline_settings(directory, **values):
    """Write a settings file whose `[pipeline]` section holds `values`, and return its path."""
    path = directory / "settings.toml"
    path.write_text("[pipeline]\n" + "".join(f"{key} = {value!r}\n" for key, value in values.items()))
    return path


def replace_in_file(path, old_text, new_text):
    """Replace `old_text`, which must be present, in the file at `path`."""
    text = path.read_text()
    assert old_text in text
    path.write_text(text.replace(old_text, new_text))


def list_file_names(directory):
    """Return the sorted names of the entries of `directory`."""
    return sorted(path.name for path in directory.iterdir())
