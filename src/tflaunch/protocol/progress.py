"""The files in which a job's processes tell the launcher how training goes. They lie in the plan's `progress_dir`."""

# Its first line is a JSON object: `epoch`, `epochs`, `loss`, and the `metrics` of the last whole epoch.
LATEST = "latest.json"
# A JSON line for each event of each fit. It is written only if the launcher has made it, as it does for a report.
FITS = "fits.jsonl"
MAX_FITS_BYTES = 4 << 20
# Says where a loss first was not finite.
DIVERGED = "diverged.txt"
# A JSON line for each test that pytest ran on a GPU.
TESTS = "tests.jsonl"
