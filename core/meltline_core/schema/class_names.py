"""Reserved class names, and rules that infer from a name whether it is debris, a taxon or an ecological group.

Slide results and count tables share these rules, so that both use one definition of the pollen sum.

The pollen sum is the set of taxa whose total count is the denominator of pollen percentages. A morphotype is a shape
class of phytoliths, the silica bodies of plants.
"""

import re
import unicodedata
from collections.abc import Sequence

UNCLASSIFIED = "unclassified"
"""No model has classified the particle."""
UNKNOWN = "unknown"
"""The particle is outside the model's training distribution."""
ALL_CLASSES = "(all)"
"""The total over all classes."""
CANDIDATE = "candidate"
"""Replaces `UNCLASSIFIED` on slides, where a detection may not be a grain at all."""
RESERVED_CLASSES = (UNCLASSIFIED, UNKNOWN, ALL_CLASSES, CANDIDATE)

UNNAMED_GRAIN = "pollen"
"""A confirmed grain without a taxon."""
WELL_SEGMENTED = "well segmented"
"""After focus stacking: one complete object without a morphotype."""
POOR_QUALITY_CLASSES = ("debris", "clump", "poor segment")
_UNIDENTIFIED_GROUP_NAME = "unidentified"
_DEBRIS_PATTERN = re.compile(
    r"others?|(debris|detritus|junk|art[ei]facts?|bubbles?|(micro)?[\W_]?charcoal|minerals?|dust|fib(re|er)s?|background"
    r"|(non|not|no)[\W_]?pollen|blurr?y|blurred|trash|clumps?|poor(ly)?[\W_]?segment(s|ed)?)([\W_].*)?",
    re.IGNORECASE,
)

# All further patterns match the output of `_normalise_taxon_name`.
_POLLEN_PATTERN = re.compile(
    r"abies|acer\b|alnus|ambrosia|artemis|betula|calluna|carpinus|carya|castanea|cedrus|cereal|chenopod|corylus|cyperac"
    r"|ephedra|ericac|fagus|filipendula|fraxinus|gramin|juglans|juniper|larix|nothofagus|olea\b|picea|pinus|pistacia"
    r"|plantago|poaceae|podocarpus|populus|quercus|rumex|salix|tilia|tsuga|ulmus|urtica"
    r"|(aster|amaranth|myrt|mor|cupress|ros|brassic|api|casuarin)aceae"
    r"|(pine|oak|birch|alder|hazel|spruce|elm|beech|willow|fir|larch|hemlock|ragweed|pollen)$"
)
_MORPHOTYPE_PATTERN = re.compile(
    r"b[iy]lobate|rondel|saddle|elongate|bulliform|trapeziform|spheroid|trichome|polylobate|blocky|papillate|tracheary"
    r"|globular|silica skeleton|cross\b|tracheid|sclereid|platelet|dendritic|crenate|hair (base|cell)"
)
_TAXONOMIC_NAME_PATTERN = re.compile(
    r"(aceae|idae|oideae|ales|ini|inae)\b|\b(type|spp?|cf|undiff|agg)\b|^(tephra|dust|phoenix)"
)
_COMMON_NAME_PATTERN = re.compile(r"(grass|sedge|heather|lime|ivy|holly|yew|maple|poplar|hickory|walnut|chestnut)$")
_LATIN_WORD_PATTERN = re.compile(r"\W*[a-zë]{2,}([aeo]|[aeiouynp]s|um|[aeiy]x|on|[ae]r)(\b|_)")
_NAME_REGEX_BY_GROUP = {
    _UNIDENTIFIED_GROUP_NAME: r"(pollen )?(un|in)(det|ident|known|bestimmt|conn)\w*|n(on|ot?) identif\w*|varia"
    r"|corroded|crumpled|degraded|concealed|broken|damaged|deteriorated",
    "reworked": r".*\b(reworked|redeposited|rebedded|pre ?quaternary)",
    "stomata": r".*\b(stoma|stomata|stomates?)",
    "fungi": r"fung\w*|.*\b(fungal|ascospores?)|sporormiella|sordaria\w*|podospora|glomus|gelasinospora|cercophora"
    r"|coniochaeta|delitschia|chaetomium|kretzschmaria|ustulina|tilletia|neurospora|meliola|diporotheca|hyphae",
    "algae": r"alga\w*|pediastrum|botryococcus|spirogyra|zygnema\w*|mougeotia|coelastrum|tetraedron|scenedesmus"
    r"|cosmarium|staurastrum|(pseudoschizaea|concentricyst|dinoflagellate|dinocyst)\w*",
    "other microfossils": r"npp\w*|(hdv|uab|bm|ug|emz?a) ?\d+\w*|amphitrema|archerella|assulina|arcella"
    r"|(foram|acritarch)\w*",
    "aquatics": r"aquatic\w*|typha\w*|sparganium|potamogeton\w*|myriophyllum|nymphaea\w*|nuphar|lemna\w*|menyanthes"
    r"|alisma\w*|sagittaria|hippuris|utricularia|callitriche|brasenia|ruppia|trapa|stratiotes|hydrocharis|butomus"
    r"|nymphoides|nelumbo|ceratophyllum|littorella|isoetes|azolla|salvinia",
    "spores": r"sphagnum|ferns?|moss(es)?|(bryophyt|pteridophyt|polypodi|filic|monolet|trilet|lycopodi|equiset|osmund"
    r"|dryopter|thelypter|cyathea|anthocero)\w*|pteridium|pteris|selaginella|huperzia|diphasiastrum|botrychium"
    r"|ophioglossum|athyrium|gymnocarpium|blechnum|asplenium|cystopteris|cryptogramma|dicksonia|riccia|.*\bspores?",
}
_NAME_PATTERN_BY_GROUP = {group: re.compile(rf"(cf )?({pattern})\b") for group, pattern in _NAME_REGEX_BY_GROUP.items()}
_ALWAYS_EXCLUDED_PATTERN = re.compile(r"(fung|alga|npp)")
# The four-letter codes are the ecological groups of Tilia, Neotoma and the EMPD.
_INCLUDED_WORD_REGEX = (
    r"(upland|dwarf|terrestrial|trees?|shrubs?|herb(s|aceous)?|woody|(non ?)?arboreal|lianas?|grasses|heaths?)"
)
_EXCLUDED_WORD_REGEX = (
    r"(aquatics?|ferns?|spores|moss(es)?|pteridophytes|bryophytes|algae|fungi|fungal|npps?|non pollen)"
)
_FILLER_WORD_REGEX = r"(and|taxa|plants|pollen|palynomorphs)"
_INCLUDED_GROUP_PATTERN = re.compile(
    rf"trsh|uphe|dwar|lian|palm|succ|mang|n?ap|{_INCLUDED_WORD_REGEX}( ({_INCLUDED_WORD_REGEX}|{_FILLER_WORD_REGEX}))*"
)
_EXCLUDED_GROUP_PATTERN = re.compile(
    r"aqvp|aqua|aqbr|aqpt|helo|vacr|upbr|bryo|spor|alga|chlo|cyan|dino|acri|fung|eumy|unpp|nopo|team|rhiz|roti|inve"
    rf"|nema|plat|micr|macr|vemi|preq|anac|unid|inun"
    rf"|{_EXCLUDED_WORD_REGEX}( ({_EXCLUDED_WORD_REGEX}|{_FILLER_WORD_REGEX}))*"
)
_UNIDENTIFIED_GROUP_PATTERN = re.compile(r"unid|inun")
_TERRESTRIAL_POLLEN_GROUPS = ("trsh", "uphe", "herb")
_GROUPS_OVERRIDING_DECLARATION = (_UNIDENTIFIED_GROUP_NAME, "stomata", "reworked")
"""Tables list a conifer's stomata and reworked grains in the same group as its pollen."""
_ABBREVIATED_BINOMIAL_PATTERN = re.compile(r"[A-Z]\. ?[a-z]{4}")
"""Matches the original name, such as 'P. sylvestris'."""


def _normalise_taxon_name(name: str) -> str:
    """Return `name` in lower case, without accents, and with one space between its words."""
    unaccented = "".join(
        character for character in unicodedata.normalize("NFKD", name) if not unicodedata.combining(character)
    )
    return " ".join(re.findall(r"[^\W_]+", unaccented.casefold()))


def is_morphotype(name: str) -> bool:
    """Return whether `name` contains the name of a common phytolith shape."""
    return bool(_MORPHOTYPE_PATTERN.search(_normalise_taxon_name(name)))


def is_recognised_taxon(name: str) -> bool:
    """Return whether `name` matches a known taxon or taxonomic suffix. Most taxa are not recognised."""
    text = _normalise_taxon_name(name)
    is_listed = (
        _POLLEN_PATTERN.match(text)
        or _MORPHOTYPE_PATTERN.match(text)
        or _COMMON_NAME_PATTERN.match(text)
        or _TAXONOMIC_NAME_PATTERN.search(text)
    )
    return bool(is_listed or _ABBREVIATED_BINOMIAL_PATTERN.match(name))


def is_latin_name(name: str) -> bool:
    """Return whether `name` is a recognised taxon, or its first word has the ending of a Latin genus."""
    return is_recognised_taxon(name) or bool(_LATIN_WORD_PATTERN.match(name.lower()))


def find_group_by_name(name: str) -> str:
    """Return the group outside the pollen sum that `name` implies, or ''."""
    text = _normalise_taxon_name(name)
    return next((group for group, pattern in _NAME_PATTERN_BY_GROUP.items() if pattern.match(text)), "")


def is_unidentified(name: str) -> bool:
    """Return whether `name` denotes unidentified or indeterminable grains."""
    return find_group_by_name(name) == _UNIDENTIFIED_GROUP_NAME


def is_group_name(name: str) -> bool:
    """Return whether `name` denotes an ecological group, such as 'Trees and shrubs' or 'AQVP'."""
    text = _normalise_taxon_name(name)
    return bool(_INCLUDED_GROUP_PATTERN.fullmatch(text) or _EXCLUDED_GROUP_PATTERN.fullmatch(text))


def find_excluded_groups(taxon_names: Sequence[str], declared_groups: Sequence[str] | None = None) -> list[str]:
    """Return, for each taxon, the group that excludes it from the sum, or '' if it is included.

    For pollen, the sum is the terrestrial pollen. For other assemblages it is everything identified, which includes
    the stomata of a phytolith count and the algae of a plankton count. `declared_groups` are the groups that a table
    assigns to its taxa; they take precedence over the names.
    """
    names = [_normalise_taxon_name(name) for name in taxon_names]
    groups = [_normalise_taxon_name(group) for group in declared_groups or [""] * len(taxon_names)]
    pollen_count = sum(
        bool(_POLLEN_PATTERN.match(name)) or group in _TERRESTRIAL_POLLEN_GROUPS
        for name, group in zip(names, groups, strict=True)
    )
    is_pollen = pollen_count > 0 and pollen_count >= sum(map(is_morphotype, taxon_names))
    excluded_groups = [_find_excluded_group(name, group) for name, group in zip(names, groups, strict=True)]
    if is_pollen:
        return _extend_to_declared_groups(excluded_groups, names, groups)
    excluded_groups = [
        group if group == _UNIDENTIFIED_GROUP_NAME or _ALWAYS_EXCLUDED_PATTERN.match(name) else ""
        for name, group in zip(names, excluded_groups, strict=True)
    ]
    if "" in excluded_groups:
        return excluded_groups
    # The sum would be empty, so the fungi or algae are the subject of the count.
    return [group if group == _UNIDENTIFIED_GROUP_NAME else "" for group in excluded_groups]


def _find_excluded_group(name: str, declared_group: str) -> str:
    implied_group = find_group_by_name(name)
    if _UNIDENTIFIED_GROUP_PATTERN.fullmatch(declared_group):
        return _UNIDENTIFIED_GROUP_NAME
    if _EXCLUDED_GROUP_PATTERN.fullmatch(declared_group):
        return implied_group or declared_group
    if _INCLUDED_GROUP_PATTERN.fullmatch(declared_group) and implied_group not in _GROUPS_OVERRIDING_DECLARATION:
        return ""
    return implied_group


def _extend_to_declared_groups(excluded_groups: list[str], names: list[str], declared_groups: list[str]) -> list[str]:
    """Exclude all of a custom group, such as Tilia's 'Q', if at least half is excluded and none is known pollen."""
    extended_groups = excluded_groups.copy()
    for custom_group in {group for group in declared_groups if group and not is_group_name(group)}:
        member_indices = [index for index, group in enumerate(declared_groups) if group == custom_group]
        exclusions = [excluded_groups[index] for index in member_indices if excluded_groups[index]]
        has_pollen = any(_POLLEN_PATTERN.match(names[index]) and not excluded_groups[index] for index in member_indices)
        if 2 * len(exclusions) >= len(member_indices) and not has_pollen:
            for index in member_indices:
                extended_groups[index] = excluded_groups[index] or exclusions[0]
    return extended_groups


def is_debris(class_name: str) -> bool:
    """Return whether `class_name` denotes debris or an artefact."""
    return bool(_DEBRIS_PATTERN.fullmatch(class_name))


def is_poor_quality(class_name: str) -> bool:
    """Return whether a quality model withholds objects of `class_name` from the morphotype model."""
    return is_debris(class_name) or class_name.casefold().startswith("multicell")
