"""What counts as a change, seen through a sweep of one trial, which has nothing but its fingerprint to go by."""

import os
import shutil
import sqlite3
import struct

import h5py
import numpy as np
import pytest

from tests.support import ROOT


def run(machine, *command, **options):
    words = command or ("t.py",)
    return machine.tflaunch("sweep", "-q", "--name", "t", "--over", "x=1", *words, "{x}", **options)


def changes(machine, *command, **options):
    finished = run(machine, *command, **options)
    changed = finished.stderr.partition("a change to ")[2].partition("\n")[0]
    assert finished.returncode == (78 if changed else 0), finished.stderr
    return changed


def write_data(folder, label):
    """Each file keeps its size, and both of its ends."""
    rows = np.zeros(200_000)
    rows[100_000] = label
    rows.tofile(folder / "rows.bin")
    with h5py.File(folder / "rows.h5", "w") as file:
        file["rows"] = rows
    with sqlite3.connect(folder / "rows.db") as database:
        database.execute("create table if not exists labels (label)")
        database.execute("insert into labels values (?)", [label])
    (folder / "many/217.txt").write_text(str(label))
    (folder / "lib/small/__init__.py").write_text(f"RATE = {label}")
    (folder / "sourced.sh").write_text(f"RATE={label}")
    (folder / "inner.sh").write_text(f'. "$(dirname "$0")/sourced.sh"; python t.py {label}')


def test_each_way_of_reading_is_noticed_and_a_checkout_is_no_change(cpu):
    script = """
        import glob, os, pathlib, sqlite3, h5py, numpy as np, small
        np.memmap("rows.bin"), h5py.File("rows.h5")["rows"][:], sqlite3.connect("rows.db").execute("select 1")
        [open(name).read() for name in glob.glob("many/*.txt")]
        os.listdir("shards"), list(pathlib.Path("deep").rglob("*"))
        os.getenv("RATE"), os.environ.get("SLURM_JOB_ID"), os.path.exists("override.json"), glob.glob("*.csv")
    """
    cpu.write("t.py", script)
    cpu.write("run.sh", 'sh inner.sh "$SCALE"')
    for name in (*(f"many/{n}.txt" for n in range(300)), "shards/0", "deep/a/0", "lib/small/__init__.py"):
        cpu.write(name, "0")
    cpu.write("lib/small-1.0.dist-info/RECORD", "small/__init__.py,,\n")
    write_data(cpu.dir, 1)
    command, env = ("--", "sh", "run.sh"), {"PYTHONPATH": "lib", "RATE": "secret-1", "SLURM_JOB_ID": 1}
    assert changes(cpu, *command, env=env) == ""
    assert b"secret-1" not in (cpu.dir / "sweeps/t/trial-0/fingerprint").read_bytes()

    for path in cpu.dir.rglob("*"):
        os.utime(path, (0, 0))
    cpu.write("notes.txt", "unrelated")
    cpu.dir = cpu.dir.rename(cpu.root / "moved")
    assert changes(cpu, *command, env=env | {"SLURM_JOB_ID": 2, "UNREAD": 1}) == ""

    variables = changes(cpu, *command, env=env | {"RATE": 2, "SCALE": 2})
    assert variables == "the variable RATE, the variable SCALE"
    for name in ("shards/1", "deep/a/1", "override.json", "new.csv"):
        cpu.write(name, "1")
    assert changes(cpu, *command, env=env) == "*.csv, deep/**/*, override.json, shards/*"
    assert run(cpu, "--resume", *command, env=env).returncode == 0
    write_data(cpu.dir, 2)
    assert changes(cpu, *command, env=env) == "inner.sh, many/217.txt, rows.bin, rows.db, rows.h5 and 2 more"


def test_what_the_job_writes_or_updates_is_no_input(cpu):
    script = """
        import os, shutil, sqlite3, sys, h5py
        os.path.exists("out") or os.makedirs("out"), os.listdir("."), os.listdir("out")
        with sqlite3.connect("study.db") as database:
            database.execute("insert into trials values (1)")
        h5py.File(f"out/{sys.argv[1]}.h5", "w").close(), h5py.File(f"out/{sys.argv[1]}.h5").close()
        open("log", "a").write("line"), open("log").read()
    """
    cpu.write("t.py", script)
    sqlite3.connect(cpu.dir / "study.db").execute("create table trials (number)")
    command = "sweep", "--over", "x=1,2", "t.py", "{x}"
    assert "changed" not in cpu.tflaunch(*command, check=True).stderr
    assert "2 skipped" in cpu.tflaunch(*command, check=True).stderr


def test_data_in_the_folder_of_the_checkpoints_counts(cpu):
    cpu.write("t.py", "import os; open('rows').read(), os.listdir('.')")
    cpu.write("rows", "1")
    command = "--set", "checkpoint.dir=.", "t.py"
    assert [changes(cpu, *command) for _ in range(2)] == ["", ""]
    cpu.write("rows", "2")
    assert changes(cpu, *command) == "rows"


def test_a_large_file_goes_by_its_size_and_time(cpu):
    cpu.write("t.py", "open('large').close()")
    large = cpu.write("large", "0" * 5_000_000)
    assert changes(cpu) == ""
    os.utime(large, (0, 0))
    assert changes(cpu) == "large"


def write_records(path, label):
    """TensorFlow checks a record's CRC only as it is read."""
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(struct.pack("<q", label) * 40_000)


@pytest.mark.slow
@pytest.mark.versions(sample=True, keras=False)
def test_what_tensorflow_reads_is_noticed(cpu):
    script = """
        import tensorflow as tf
        tf.data.TFRecordDataset("a.tfrecord")
        tf.data.Dataset.list_files("shards/*").interleave(tf.data.TextLineDataset)
        tf.data.Dataset.from_tensor_slices(["b.png"]).map(lambda name: (tf.strings.split(name, "/")[0], name)[1]).map(
            tf.io.read_file
        )
        tf.io.read_file("c"), tf.io.gfile.GFile("d", "rb").read()
        with tf.io.TFRecordWriter("own.tfrecord") as writer:
            writer.write(b"1")
        list(tf.data.TFRecordDataset("own.tfrecord"))
    """
    cpu.write("t.py", script)
    names = ["a.tfrecord", "b.png", "c", "d"]
    for name in (*names, "shards/0"):
        write_records(cpu.dir / name, 1)
    python = ["--python", cpu.python] if cpu.python else []
    assert changes(cpu, *python, "t.py") == ""
    assert "runs again" not in run(cpu, *python, "t.py").stderr
    for name in (*names, "shards/1", "own.tfrecord"):
        write_records(cpu.dir / name, 2)
    assert changes(cpu, *python, "t.py") == "a.tfrecord, b.png, c, d, shards/*"


def test_the_hooks_change_nothing_that_a_script_can_see(cpu):
    script = """
        import os, pickle, shutil
        class Holder:
            stat = os.stat
        print(Holder().stat(".").st_mode, os.stat in os.supports_fd, pickle.loads(pickle.dumps(os.stat)) is os.stat)
        print(shutil.rmtree.avoids_symlink_attacks, os.environ.get("NONE"), "NONE" in os.environ)
        try:
            os.stat("none")
        except OSError:
            os.environ["NONE"]
    """
    cpu.write("t.py", script)
    plain, watched = cpu.run("python", "t.py"), cpu.tflaunch("run", "-q", "--set", "checkpoint.dir=ck", "t.py")
    assert watched.stdout == plain.stdout
    assert watched.stderr == plain.stderr
    assert str(ROOT / "src") not in watched.stderr


def test_data_beside_the_working_folder_goes_with_a_copy_of_the_project(cpu):
    cpu.write("a/src/t.py", "import glob; [open(name) for name in glob.glob('../data/*.csv')]")
    cpu.write("a/data/rows.csv", "1")
    assert changes(cpu, cwd=cpu.dir / "a/src") == ""
    copy = shutil.copytree(cpu.dir / "a", cpu.dir / "b")
    cpu.write("b/data/rows.csv", "2")
    assert changes(cpu, cwd=copy / "src") == str(copy / "data/rows.csv")
    assert changes(cpu, cwd=(cpu.dir / "a").rename(cpu.dir / "c") / "src") == ""


@pytest.mark.parametrize(
    "script",
    [
        "from socket import *\nserver = create_server(('127.0.0.1', 0))\ncreate_connection(server.getsockname())",
        "import driver",
    ],
    ids=["connection", "database driver"],
)
def test_a_trial_that_has_used_the_network_runs_again(cpu, script):
    cpu.write("driver.py", "paramstyle = 'format'")
    cpu.write("t.py", f"{script}\nopen('runs', 'a').write('x')")
    for options in ([], [], ["--resume"]):
        assert run(cpu, *options, "t.py").returncode == 0
    assert (cpu.dir / "runs").read_text() == "xx"
    for _ in range(2):
        assert run(cpu, env={"TFLAUNCH_SUBMISSION": "one"}).returncode == 0
    assert (cpu.dir / "runs").read_text() == "xxx"
