"""Operations on finished runs and logs: calibration, recomputation and derived files."""
