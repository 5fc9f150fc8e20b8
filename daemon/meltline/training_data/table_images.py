"""Match the rows of label tables to image files, and read those images as classifier examples."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from meltline.training_data.example import LabelledExample, WarningCallback
from meltline.training_data.files import FileEntry
from meltline.training_data.label_tables import ImageReference, LabelTable, read_label_tables
from meltline_core.io.file_types import is_image_file_name
from meltline_core.text_normalisation import normalise_name
from meltline_imaging.decode import decode_specimen


def read_table_examples(
    tables: Sequence[LabelTable], entries: Sequence[FileEntry], warn: WarningCallback
) -> Iterator[LabelledExample]:
    """Yield one example for each image in `entries` that `tables` list with exactly one class."""
    rows = read_label_tables(tables, warn)
    image_entries = [entry for entry in entries if is_image_file_name(entry.file_name)]
    entry_index = _ImageEntryIndex(image_entries)
    matches_by_row = [entry_index.find_matches(reference) for reference in rows.image_paths]
    class_keys_by_entry = _group_classes_by_entry(matches_by_row, rows.class_names.tolist())

    if unlisted_count := len(image_entries) - len(class_keys_by_entry):
        table_description = str(tables[0].entry.path)
        if len(tables) > 1:
            table_description += " and others"
        warn(f"labels are from {table_description}; {unlisted_count:,} of {len(image_entries):,} images have no label")

    for row_index, matches in enumerate(matches_by_row):
        if len(matches) != 1:
            reason = "several images have that name" if matches else "there is no such image"
            warn(f"skipped {rows.image_paths[row_index].listed_path}: {reason}")
            continue
        (entry,) = matches
        class_keys = class_keys_by_entry.pop(entry, None)
        if class_keys is None:  # An earlier row lists the same image.
            continue
        if len(class_keys) > 1:
            warn(f"skipped {entry.path}: it is listed as {' and as '.join(class_keys)}")
            continue
        image = entry.read_array(decode_specimen, warn)
        if image is not None:
            yield LabelledExample(
                image,
                entry.path.parent,
                class_name=rows.class_names[row_index],
                run_name=rows.run_names[row_index],
                features=rows.features[row_index],
                um_per_px=rows.um_per_px[row_index],
            )


def _group_classes_by_entry(
    matches_by_row: Sequence[list[FileEntry]], class_names: Sequence[str]
) -> dict[FileEntry, list[str]]:
    """Return the distinct normalised class names of each image that is the only match of some row."""
    class_keys_by_entry: dict[FileEntry, list[str]] = {}
    for matches, class_name in zip(matches_by_row, class_names, strict=True):
        if len(matches) != 1:
            continue
        class_keys = class_keys_by_entry.setdefault(matches[0], [])
        class_key = normalise_name(class_name)
        if class_key not in class_keys:
            class_keys.append(class_key)
    return class_keys_by_entry


class _ImageEntryIndex:
    """Looks up images by a path that may be from another computer."""

    def __init__(self, image_entries: Sequence[FileEntry]) -> None:
        self._entries_by_name: dict[str, list[FileEntry]] = defaultdict(list)
        self._parent_names: set[str] = set()
        for entry in image_entries:
            self._entries_by_name[normalise_name(entry.file_name)].append(entry)
            if len(entry.relative_parts) > 1:
                self._parent_names.add(normalise_name(entry.relative_parts[-2]))

    def find_matches(self, reference: ImageReference) -> list[FileEntry]:
        """Return the image at exactly the listed path, or else those that share the most trailing components."""
        listed_path = reference.listed_path.replace("\\", "/")
        listed_parts = [normalise_name(part) for part in PurePosixPath(listed_path).parts]
        if not listed_parts:
            return []
        candidates = self._entries_by_name.get(listed_parts[-1], [])
        exact_path = reference.table_directory / listed_path
        for entry in candidates:
            if entry.path == exact_path:
                return [entry]

        # If the listed parent directory exists here, an image with the same name in another directory does not match.
        has_listed_parent = len(listed_parts) > 1 and listed_parts[-2] in self._parent_names
        min_suffix_length = 2 if has_listed_parent else 1
        suffix_lengths = [_count_common_suffix_parts(listed_parts, entry) for entry in candidates]
        best_length = max([min_suffix_length, *suffix_lengths])
        return [entry for entry, length in zip(candidates, suffix_lengths, strict=True) if length == best_length]


def _count_common_suffix_parts(normalised_parts: Sequence[str], entry: FileEntry) -> int:
    part_count = 0
    for normalised_part, entry_part in zip(reversed(normalised_parts), reversed(entry.relative_parts), strict=False):
        if normalised_part != normalise_name(entry_part):
            break
        part_count += 1
    return part_count
