"""Time the commands and requests whose work grows with the number of discrete samples."""

import pandas as pd

import meltline
from benchmarks.interfaces.timing import (
    WORKSPACE,
    Group,
    Timings,
    create_workspace,
    send_request,
    time_call,
    time_commands,
    time_get_requests,
)
from benchmarks.samples import create_sample_run
from meltline_core.schema.class_names import ALL_CLASSES
from tests.helpers.dashboard import start_dashboard

_PARTICLES_PER_SAMPLE = 300
_BLANK_COUNT = 3


def measure_timings(sample_count: int) -> Timings:
    """Yield the timings for a synthetic run of `sample_count` samples."""
    create_workspace()
    path = create_sample_run(WORKSPACE / "run.h5", sample_count, _PARTICLES_PER_SAMPLE)
    names = _write_tables(meltline.open_run(path).bins())
    yield from time_commands(
        "summary run.h5",
        "export run.h5 -o out.csv --table replicates --sample-sheet sheet.csv",
        "export run.h5 -o out.html",
        "compare run.h5 reference.csv --reference-min-um 2 --reference-max-um 60",
        "calibrate blanks run.h5 --sample-sheet sheet.csv -o out",
        "calibrate recovery run.h5 reference.csv -o out",
    )
    with start_dashboard(path) as client:
        yield from time_get_requests(
            client,
            "/api/samples?preview=true",
            "/api/samples",
            "/api/samples?corrected=true",
            "/api/samples/names",
            f"/api/samples/sizes?sample={names[0]}",
            f"/api/samples/details?sample={names[0]}",
        )
        changes = [{"sample": names[0], "column": "role", "text": "blank", "old_value": "sample"}]
        body = {"author": "AB", "changes": changes}
        yield time_call("`/api/samples/edits`", send_request, client, "/api/samples/edits", body)
        yield time_call("`/api/samples` after that", send_request, client, "/api/samples")


def _write_tables(bins: pd.DataFrame) -> list[str]:
    """Write a sheet of blanks and triplicates, and a reference that reads about 10 % higher. Return the names."""
    totals = bins[bins["class_name"] == ALL_CLASSES].reset_index()
    sheet = totals[["sample"]].assign(role="sample", replicate_group=[f"bag{index // 3}" for index in totals.index])
    sheet.loc[: _BLANK_COUNT - 1, ["role", "replicate_group"]] = ["blank", ""]
    sheet.to_csv(WORKSPACE / "sheet.csv", index=False)
    reference = totals[["sample"]].assign(mass_ppb=totals["mass_concentration_ng_ml"] * (1.08 + totals.index % 5 / 100))
    reference.to_csv(WORKSPACE / "reference.csv", index=False)
    return list(totals["sample"])


GROUP = Group(measure_timings, f"synthetic samples of {_PARTICLES_PER_SAMPLE} particles", (12, 300, 3000))
