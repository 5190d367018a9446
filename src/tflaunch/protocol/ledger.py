"""A run's ledger: a hidden folder beside the checkpoints, in which the launcher and the job's fits leave notes.

A fit claims a checkpoint by making a file of the same name here, which holds its process id while it trains.
"""

CHECKPOINTS = "fit-*.ckpt"
# Added to a checkpoint's name: its fit has finished, or the script has gone past it. It goes when the job succeeds.
DONE_SUFFIX = ".done"
# The launcher got a signal that may ask the script to stop.
STOP_MARK = "stopping"
# With a checksum of the path: a fit of this run saves its model there.
MODEL_FILE_PREFIX = "model-"
