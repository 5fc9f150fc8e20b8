"""Merge spellings of one class name, such as `Dust` and `dust`, in data from different days or file systems."""

from collections.abc import Collection, Iterable

from meltline_core.errors import InputError
from meltline_core.schema.class_naming import ClassNaming
from meltline_core.text_normalisation import normalise_name, normalise_whitespace, replace_surrogates


class ClassNameIndex:
    """Maps each class name of a data set to its canonical spelling: the variant that sorts first."""

    def __init__(self, class_names: Iterable[str]) -> None:
        self._canonical_name_by_key: dict[str, str] = {}
        for class_name in sorted(set(class_names)):
            self._canonical_name_by_key.setdefault(normalise_name(class_name), class_name)

    def get_canonical_name(self, class_name: str) -> str:
        """Return the canonical spelling of `class_name`, which must be a class of the data set."""
        return self._canonical_name_by_key[normalise_name(class_name)]

    def resolve_names(
        self, class_names: Collection[str], input_description: str, naming: ClassNaming | None = None
    ) -> set[str]:
        """Return the canonical spellings of user-supplied `class_names`. Raise InputError for an unknown class.

        A name that is no class of the data set can be a display name or a group of `naming`, which is a model's. A
        group selects those of its classes that the data set has.
        """
        existing_keys = self._canonical_name_by_key.keys()
        selected_keys: set[str] = set()
        for class_name in class_names:
            keys = existing_keys & {normalise_name(class_name)}
            if naming and not keys:
                keys = existing_keys & set(map(normalise_name, naming.expand_names([class_name])))
            if not keys:
                existing_names = ", ".join(sorted(self._canonical_name_by_key.values()))
                raise InputError(
                    f"{input_description} has no class '{class_name}'; it has {existing_names}", code="unknown_class"
                )
            selected_keys |= keys
        return {self._canonical_name_by_key[key] for key in selected_keys}


def sanitise_class_name(class_name: str) -> str:
    """Return `class_name` with normalised whitespace and without characters that UTF-8 cannot encode."""
    return normalise_whitespace(replace_surrogates(class_name))
