"""Where compiled libraries are given a file, which they then open without Python's help."""

from __future__ import annotations

from typing import NamedTuple


class Reader(NamedTuple):
    """`name` is a function or a method of that module. `does` is a mode as `open` takes it, "list" or "mkdir".

    With `mode_at`, the mode is the argument in that place, or named so, and `does` is its default.
    """

    module: str
    name: str
    does: str = "r"
    path_at: int = 0
    mode_at: int | None = None
    # Added to the path.
    ending: str = ""
    # Added to the path, each gives a file that writing replaces.
    replaces: tuple[str, ...] = ("",)


_TF = "tensorflow.python"
_FILES = f"{_TF}.lib.io.file_io"
_CHECKPOINT = (".index", ".data-00000-of-00001")
READERS = (
    Reader(_FILES, "FileIO.__init__", path_at=1, mode_at=2),
    Reader(_FILES, "get_matching_files_v2", "list"),
    Reader(_FILES, "list_directory_v2", "list", ending="/*"),
    Reader(_FILES, "recursive_create_dir_v2", "mkdir"),
    Reader(_FILES, "copy_v2"),
    Reader(_FILES, "copy_v2", "w", path_at=1),
    Reader(_FILES, "rename_v2", "w", path_at=1),
    Reader(f"{_TF}.lib.io.tf_record", "TFRecordWriter.__init__", "w", path_at=1),
    Reader(f"{_TF}.lib.io.tf_record", "tf_record_iterator"),
    Reader(f"{_TF}.ops.gen_io_ops", "read_file"),
    Reader(f"{_TF}.ops.gen_io_ops", "write_file", "w"),
    Reader(f"{_TF}.ops.gen_io_ops", "matching_files", "list"),
    Reader(f"{_TF}.ops.gen_lookup_ops", "initialize_table_from_text_file_v2", path_at=1),
    Reader(f"{_TF}.data.ops.dataset_ops", "DatasetV2.save", "w", path_at=1, ending="/*"),
    # The index has a checksum of each tensor.
    Reader(f"{_TF}.training.py_checkpoint_reader", "NewCheckpointReader", ending=".index"),
    Reader(f"{_TF}.checkpoint.checkpoint", "Checkpoint._write", "w", path_at=1, ending="*", replaces=_CHECKPOINT),
    Reader(f"{_TF}.checkpoint.checkpoint", "TrackableSaver.save", "w", path_at=1, ending="*", replaces=_CHECKPOINT),
    Reader("h5py._hl.files", "make_fid", mode_at=1),
    Reader("tables.file", "open_file", mode_at=1),
    Reader("cv2", "imread"),
    Reader("cv2", "imwrite", "w"),
    Reader("soundfile", "SoundFile.__init__", path_at=1, mode_at=2),
    Reader("pyarrow.parquet.core", "ParquetFile.__init__", path_at=1),
    Reader("pyarrow.parquet.core", "ParquetWriter.__init__", "w", path_at=1),
    Reader("pyarrow.dataset", "dataset"),
    Reader("pyarrow.parquet.core", "ParquetDataset.__init__", path_at=1),
    Reader("pyarrow.csv", "read_csv"),
    Reader("pyarrow.feather", "read_table"),
    *(Reader("polars", f"{verb}_{kind}") for verb in ("read", "scan") for kind in ("csv", "parquet", "ipc", "ndjson")),
)
NEW_DATASET = Reader(f"{_TF}.data.ops.dataset_ops", "DatasetV2.__init__")
