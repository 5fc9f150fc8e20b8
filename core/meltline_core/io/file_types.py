"""Recognition of image files by name."""

_IMAGE_SUFFIXES = (".tif", ".tiff", ".png", ".jpg", ".jpeg", ".bmp")


def is_image_file_name(file_name: str) -> bool:
    """Return whether `file_name` has an image suffix and is not hidden.

    macOS and copying tools create hidden files with the same suffix beside the real images.
    """
    return file_name.lower().endswith(_IMAGE_SUFFIXES) and not file_name.startswith(".")
