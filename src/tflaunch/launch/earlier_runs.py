"""Which job in a checkpoint folder a new run continues. It gets that job's seed, and any other run a new one."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator, Mapping, Sequence

from tflaunch.launch.fingerprint import command_hash
from tflaunch.protocol.fingerprint import Header, Log
from tflaunch.protocol.ledger import ENDED, EPOCHS

SUBMISSION_VARIABLE = "TFLAUNCH_SUBMISSION"


def with_lineage(
    header: Header, arguments: Sequence[str], runs: Sequence[Log], environ: Mapping[str, str], *, resume: bool
) -> Header:
    """`runs` are those whose jobs still have checkpoints, oldest first."""
    words = [word for word in arguments if word not in ("-m", "--")]
    scripts = [word for word in words if word.endswith(".py")]
    program = command_hash(header.salt, (scripts or words)[:1])
    same = [log for log in runs if log.header.given["command"] in _spellings(header.salt, arguments, log)]
    if resume:
        earlier = same or [log for log in runs if log.header.program == program]
    else:
        earlier = [log for log in same if not log.named(ENDED)]
    # Commands in one interactive allocation share its number too, so Slurm has to say that it restarted the job.
    submission = environ.get(SUBMISSION_VARIABLE) or environ.get("SLURM_JOB_ID", "")
    may_be_restart = bool(environ.get(SUBMISSION_VARIABLE)) or environ.get("SLURM_RESTART_COUNT", "0") != "0"
    own_name = zlib.crc32(command_hash("", arguments).encode()) & 0xFFFFFF
    return header._replace(
        job=(earlier or same)[-1].header.job if earlier or same else f"{own_name:06x}",
        program=program,
        order=runs[-1].header.order + 1 if runs else 1,
        seed=earlier[-1].header.seed if earlier else header.seed,
        submission=submission,
        is_restart=may_be_restart and any(log.header.submission == submission for log in earlier),
    )


def _spellings(salt: str, arguments: Sequence[str], earlier: Log) -> Iterator[str]:
    """The command's hash, also with any one number put back to the epochs that the earlier run asked for."""
    yield command_hash(salt, arguments)
    for epochs in set(earlier.named(EPOCHS)):
        for at, word in enumerate(arguments):
            for number in re.finditer(r"(?<![\w.])\d+(?![\w.])", word):
                respelled = word[: number.start()] + epochs + word[number.end() :]
                yield command_hash(salt, [*arguments[:at], respelled, *arguments[at + 1 :]])
