"""`tflaunch sweep`, step by step."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Collection

from msgspec.structs import replace

from tflaunch.jobs import own
from tflaunch.launch.folders import check_writable
from tflaunch.launch.job import choose_python
from tflaunch.launch.python.choice import JobPython
from tflaunch.launch.target import Target
from tflaunch.protocol.errors import TflaunchError
from tflaunch.protocol.messages import counted, listed, say
from tflaunch.report.results import Result, tally
from tflaunch.reuse.shared_files import KEPT_FILES, Writers
from tflaunch.spec.load import LoadedSpec
from tflaunch.sweep.display import Display
from tflaunch.sweep.folder import SweepFolder
from tflaunch.sweep.packing import for_sharing
from tflaunch.sweep.result_files import where_results_are, write_result_files
from tflaunch.sweep.runner import Runner
from tflaunch.sweep.trial import for_trial


def run_sweep(loaded: LoadedSpec, target: Target, *, quiet: bool) -> tuple[list[Result], int]:
    """The results and the status. `loaded` has a report.dir, which is the sweep's folder."""
    spec, entry = loaded.spec, own.current.entry
    assert spec.report.dir and entry
    python = _check_commands(loaded, target)
    check_writable(loaded)
    shared = for_sharing(loaded, python)
    folder = SweepFolder(loaded, target, python.environ, python.interpreter.path if python.interpreter else ())
    write_results = functools.partial(_write_results, folder, loaded, target)
    try:
        folder.open()
        if not quiet:
            say(_opening(folder, entry.name))
        write_results()
        checkpoints = replace(spec.checkpoint, dir=folder.checkpoints and str(folder.checkpoints))
        shared = replace(shared, spec=replace(shared.spec, checkpoint=checkpoints), fresh=False)
        with contextlib.closing(Display(folder, quiet=quiet)) as display:
            runner = Runner(entry.name, shared, target, folder, display, write_results)
            runner.run()
        folder.tidy()
        if (shared_files := Writers(folder.path).conclude()) and not quiet:
            place = os.path.relpath(folder.path / "trial-N" / KEPT_FILES)
            say(f"several trials wrote {listed(shared_files)}; each one's version is in {place}")
        results = write_results(_warn_of_edits(folder))
    except OSError as error:
        raise TflaunchError(f"the sweep cannot continue: {error}", "run it again when that is fixed") from None
    if not quiet:
        say(_closing(folder))
    if not runner.refusal:
        own.current.listener("running")  # Even if no trial was left to run.
    if runner.stopped_by:
        entry.mark_stopped()
        return results, 128 + runner.stopped_by
    return results, runner.refusal or int(any(result.state != "succeeded" for result in results))


def _check_commands(loaded: LoadedSpec, target: Target) -> JobPython:
    """Refuse a script or program that is missing. Its name may be one of the values."""
    sweep = loaded.spec.sweep
    first_spec, first_target = for_trial(loaded, target, sweep.trial(0))
    python = choose_python(first_spec, first_target)
    program = target.arguments[: 2 if target.arguments[0] in ("--", "-m") else 1]
    for words in dict.fromkeys(tuple(map(sweep.trial(number).fill, program)) for number in range(sweep.size)):
        replace(python.target, arguments=words).executable(python.environ | first_spec.spec.env)
    return python


def _opening(folder: SweepFolder, name: str) -> str:
    left = [result for result in folder.results if result.state != "succeeded"]
    begun = [result for result in left if result.state != "not started"]
    resumed = sum(folder.has_checkpoint(result.trial) for result in begun)
    counts = {
        "skipped (already succeeded)": len(folder.results) - len(left),
        "to resume from a checkpoint": resumed,
        "to start again from the beginning": len(begun) - resumed,
    }
    again = "".join(f"\n  {count} {what}" for what, count in counts.items() if count)
    return f"sweep {name}: {counted(len(folder.results), 'trial')}, in {os.path.relpath(folder.path)}{again}"


def _closing(folder: SweepFolder) -> str:
    states = {result.state for result in folder.results}
    advice = "" if states == {"succeeded"} else "\n  to run the trials that haven't succeeded, repeat the command"
    if "stopped" in states and not folder.checkpoints:
        advice += "; with checkpoint.dir in the spec, a stopped trial would resume and not start over"
    return f"{tally(folder.results)}; {where_results_are(folder.path)}{advice}"


def _warn_of_edits(folder: SweepFolder) -> set[int]:
    """Python reads a script as each trial starts, so an edit during the sweep reaches only the later trials."""
    if changed := folder.changes():
        names = sorted({str(change) for each in changed.values() for change in each})
        say(f"warning: {listed(names)} changed during the sweep, after trial {listed(changed)} started")
    return set(changed)


def _write_results(
    folder: SweepFolder, loaded: LoadedSpec, target: Target, changed: Collection[int] = ()
) -> list[Result]:
    results = [replace(each, outdated=True) if each.trial in changed else each for each in folder.results]
    write_result_files(folder.path, target.arguments, results, {**os.environ, **loaded.spec.env})
    return results
