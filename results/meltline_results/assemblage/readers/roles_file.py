"""Read and write the roles file: a CSV with a row for each variable of a count table, which the user can edit.

A variable is a column of the count table, and its role is the kind of data in it, such as a taxon or a depth. `in_sum`
states whether a taxon is part of the total that percentages refer to.
"""

from collections.abc import Sequence
from pathlib import Path

from meltline_core.errors import OutputError, SettingsError
from meltline_core.io.atomic_output import open_atomic_output
from meltline_core.tabular.reader import ColumnSpec, read_table
from meltline_core.text_normalisation import normalise_name, normalise_whitespace
from meltline_core.user_message import Setting, UserMessage
from meltline_results.assemblage.names import to_lookup_key
from meltline_results.assemblage.readers.header_classification import VariableRole
from meltline_results.assemblage.readers.variables import TableVariable

_COLUMN_SPECS = {name: ColumnSpec((name.replace("_", ""),)) for name in ("name", "role", "group", "in_sum")}
_IN_SUM_VALUES = {"": None, "yes": True, "true": True, "no": False, "false": False}


def read_roles_file(path: Path) -> dict[str, TableVariable]:
    """Return the file's variables by the lookup key of their names."""
    variables: dict[str, TableVariable] = {}
    _, rows = read_table(path, _COLUMN_SPECS, ["name", "role"], keep_total_rows=True)
    for row in rows:
        # The CSV writer escapes formulas with a leading apostrophe.
        name, role_text, group, in_sum_text = (
            normalise_whitespace(row.texts.get(column, "")).removeprefix("'") for column in _COLUMN_SPECS
        )
        role = normalise_name(role_text)
        in_sum = normalise_name(in_sum_text)
        if role not in VariableRole:
            raise SettingsError(f"{row.location}: role must be one of {', '.join(VariableRole)} (got {role_text!r})")
        if in_sum not in _IN_SUM_VALUES:
            raise SettingsError(f"{row.location}: in_sum must be yes, no or empty (got {in_sum_text!r})")
        if to_lookup_key(name) in variables:
            raise SettingsError(f"{row.location}: '{name}' already has a role")
        variables[to_lookup_key(name)] = TableVariable(
            name, full_name=name, location="", role=VariableRole(role), group=group, in_sum=_IN_SUM_VALUES[in_sum]
        )
    return variables


def write_roles_file(path: Path, variables: Sequence[TableVariable]) -> None:
    """Write the roles of `variables` to the new file `path`."""
    import pyarrow as pa

    from meltline_results.exports.csv import write_csv

    rows = [
        {
            "name": variable.name,
            "role": variable.role.value,
            "group": variable.group,
            "in_sum": _format_in_sum(variable),
            "location": variable.location,
            "question": variable.ambiguity,
        }
        for variable in variables
    ]
    with open_atomic_output(path) as temporary_path:
        write_csv([pa.Table.from_pylist(rows)], temporary_path)


def write_proposed_roles(variables: Sequence[TableVariable], table_path: Path, roles_path: Path | None) -> UserMessage:
    """Write the proposed roles, by default to a new file in the current directory. Return the user's next step."""
    roles_path = roles_path or _find_unused_roles_path(table_path)
    try:
        write_roles_file(roles_path, variables)
    except OutputError as error:
        return UserMessage(t"{error}, so name a new file for the proposed roles with {Setting('write_roles')}")
    return UserMessage(t"Check the proposed roles in {roles_path}, and pass that file back with {Setting('roles')}")


def _format_in_sum(variable: TableVariable) -> str:
    if variable.role != VariableRole.TAXON or variable.in_sum is None:
        return ""
    return "yes" if variable.in_sum else "no"


def _find_unused_roles_path(table_path: Path) -> Path:
    path = Path(f"{table_path.stem}.roles.csv")
    number = 1
    while path.exists():
        number += 1
        path = Path(f"{table_path.stem}.roles-{number}.csv")
    return path
