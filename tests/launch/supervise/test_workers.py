"""Several workers: finding the cluster, meeting, training together, and failing together."""

import json
import re
import signal
import socket

import pytest

from tflaunch.plan.cluster import cluster_of

SHUFFLED_FIT = """
import json, multiprocessing, os, random, sys
import keras, numpy as np, tensorflow as tf, tflaunch

def child():
    sys.exit(int(tf.constant(3) + 4))

class Witness(keras.layers.Layer):
    def call(self, rows):
        tf.numpy_function(lambda ids: seen[-1].extend(ids.tolist()), [rows[:, 0]], [])
        return rows / 100

if __name__ == "__main__":
    seen = []
    x = np.random.default_rng().permutation(np.random.permutation(50)).astype("float32")[:, None]
    # No seed, and nothing that a seed could reach.
    start = keras.initializers.Constant(random.SystemRandom().random())
    model = keras.Sequential([keras.Input((1,)), Witness(), keras.layers.Dense(1, kernel_initializer=start)])
    model.compile("adam", "mse")
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: seen.append([]))]
    if tflaunch.is_chief():
        stop = lambda epoch, _: setattr(model, "stop_training", epoch == 1)
        callbacks.append(keras.callbacks.LambdaCallback(on_epoch_end=stop))
    model.fit(x, x, batch_size=10, epochs=5, verbose=0, callbacks=callbacks)
    model.fit(tf.data.Dataset.from_tensor_slices((x, x)).shuffle(50).batch(10), verbose=0, callbacks=callbacks[:1])
    for _ in range(10):
        model.save("model.keras")
        loaded = keras.models.load_model("model.keras", {"Witness": Witness})
    backup = keras.callbacks.BackupAndRestore("backup")
    log = keras.callbacks.CSVLogger("log", append=True)
    model.fit(x, x, batch_size=10, epochs=2, verbose=0, callbacks=[backup, log])
    del seen[-1][25:]
    noise = tf.data.Dataset.range(1).map(lambda _: tf.random.uniform([]))
    draws = {"words": list(set("abcdefgh")), "noise": [float(next(iter(noise))) for _ in range(2)]}
    helper = multiprocessing.get_context("spawn").Process(target=child)
    helper.start(), helper.join()
    weights = [weight.item() for weight in loaded.get_weights()]
    outcome = {"seen": seen, "weights": weights, "chief": tflaunch.is_chief(), "helper": helper.exitcode}
    print(json.dumps({**outcome, **draws}))
"""


def free_addresses(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    addresses = [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]
    for each in sockets:
        each.close()
    return addresses


def start_workers(machine, *arguments, count=2, listed=2, env=None):
    addresses = free_addresses(listed)
    configs = [{"TF_CONFIG": cluster_of(addresses, rank).tf_config} | (env or {}) for rank in range(count)]
    return [machine.start("run", *arguments, env=config) for config in configs], addresses


def ends(workers):
    outputs = [worker.communicate(timeout=200) for worker in workers]
    return [(worker.returncode, *output) for worker, output in zip(workers, outputs, strict=True)]


@pytest.mark.parametrize(
    ("environ", "peers", "rank"),
    [
        ({"TFLAUNCH_WORKERS": "a,b,c:7", "TFLAUNCH_WORKER_INDEX": "1"}, ["a:2222", "b:2222", "c:7"], 1),
        ({"JOB_COMPLETION_INDEX": "2", "HOSTNAME": "my-job-2"}, [f"my-job-{n}.my-job:2222" for n in range(3)], 2),
        (
            {"SLURM_STEP_NUM_TASKS": "3", "SLURM_PROCID": "1", "SLURM_JOB_ID": "751"}
            | {"SLURM_STEP_NODELIST": "gpu[09-10]", "SLURM_STEP_TASKS_PER_NODE": "2,1"},
            ["gpu09:20016", "gpu09:20017", "gpu10:20016"],
            1,
        ),
        (
            {"SLURM_STEP_NUM_TASKS": "3", "SLURM_PROCID": "0"}
            | {"SLURM_STEP_NODELIST": "a[1,3],login", "SLURM_STEP_TASKS_PER_NODE": "1(x3)"},
            ["a1:20000", "a3:20000", "login:20000"],
            0,
        ),
        (
            {"SLURM_STEP_NUM_TASKS": "3", "SLURM_PROCID": "2"}
            | {"SLURM_STEP_NODELIST": "gpu09", "SLURM_STEP_TASKS_PER_NODE": "3"},
            ["127.0.0.1:20000", "127.0.0.1:20001", "127.0.0.1:20002"],
            2,
        ),
    ],
)
def test_tf_config_is_built_from_the_scheduler(cpu, environ, peers, rank):
    plan = json.loads(cpu.tflaunch("plan", "--json", "--set", "workers=3", env=environ).stdout)
    assert json.loads(plan["env"]["TF_CONFIG"]) == {
        "cluster": {"worker": peers},
        "task": {"type": "worker", "index": rank},
    }
    assert plan["strategy"] == "multi_worker"
    assert plan["local_workers"] == 1


def tf_config(cluster, role="worker", index=0, **others):
    return json.dumps({"cluster": cluster, "task": {"type": role, "index": index}, **others})


@pytest.mark.parametrize(
    ("cluster", "strategy", "is_chief"),
    [
        ({"chief": ["a:1"], "worker": ["b:1"]}, "multi_worker", False),
        ({"ps": [], "chief": [], "worker": ["a:1", "b:1"]}, "multi_worker", True),
        ({"ps": ["a:1"], "worker": ["b:1"]}, "none", True),
        ({"master": ["a:1"], "worker": ["b:1"]}, "none", False),
    ],
)
def test_a_given_tf_config_is_honoured(cpu, cluster, strategy, is_chief):
    environ = {"TF_CONFIG": tf_config(cluster)}
    plan = json.loads(cpu.tflaunch("plan", "--json", env=environ).stdout)
    without_empty_roles = tf_config({role: tasks for role, tasks in cluster.items() if tasks})
    assert json.loads(plan["env"]["TF_CONFIG"]) == json.loads(without_empty_roles)
    assert plan["strategy"] == strategy
    assert ("left to the script" in cpu.tflaunch("plan", env=environ).stdout) == (strategy == "none")
    asked = cpu.run("python", "-c", "import tflaunch; print(tflaunch.is_chief())", env=environ)
    assert asked.stdout == f"{is_chief}\n"


@pytest.mark.parametrize(("role", "renamed", "rank"), [("master", "chief", 0), ("worker", "worker", 1)])
def test_a_master_is_the_chief_where_the_spec_asks_for_workers(cpu, role, renamed, rank):
    given = tf_config({"master": ["a:1"], "worker": ["b:1"], "ps": []}, role, environment="cloud")
    plan = json.loads(cpu.tflaunch("plan", "--json", "--set", "workers=2", env={"TF_CONFIG": given}).stdout)
    assert plan["strategy"] == "multi_worker"
    assert plan["cluster"]["peers"] == ["a:1", "b:1"]
    assert plan["cluster"]["rank"] == rank
    expected = tf_config({"chief": ["a:1"], "worker": ["b:1"]}, renamed, environment="cloud")
    assert json.loads(plan["env"]["TF_CONFIG"]) == json.loads(expected)


@pytest.mark.parametrize("config", ["{ }", '{"environment": "cloud"}', tf_config({"worker": []})])
def test_a_tf_config_without_tasks_does_not_stop_local_workers(cpu, config):
    plan = json.loads(cpu.tflaunch("plan", "--json", "--set", "workers=2", env={"TF_CONFIG": config}).stdout)
    assert plan["strategy"] == "multi_worker"
    assert plan["local_workers"] == 2


@pytest.mark.parametrize(
    ("setting", "role"), [("strategy=none", "worker"), ("strategy=auto", "evaluator")], ids=["own use", "evaluator"]
)
def test_a_task_that_is_not_to_join_keeps_its_tf_config(cpu, setting, role):
    given = tf_config({"worker": ["a:1", "b:1"], "ps" if role == "worker" else role: ["c:1"]}, role)
    planned = cpu.tflaunch("plan", "--json", "--set", "workers=2", "--set", setting, env={"TF_CONFIG": given})
    assert json.loads(planned.stdout)["cluster"] == {"peers": [], "rank": 0, "tf_config": given}


@pytest.mark.parametrize(
    ("host", "spec", "way"),
    [
        ("dgx8", "gpus: 1", "gRPC, through host memory; `strategy: {all_reduce: nccl}` is usually faster"),
        ("dgx8", "gpus: 1\nstrategy: {all_reduce: nccl}", "NCCL"),
        ("dgx8", "gpus: 1\nstrategy: {all_reduce: copy}", "gRPC, through host memory"),
        ("dgx8", "gpus: 1\nmemory: {split: 2}", "gRPC, through host memory"),
        ("mig3", "gpus: ['0:0', '0:1']", "gRPC, through host memory"),
        ("dgx8", "gpus: 1\nstrategy: none", None),
        ("dgx8", "gpus: none", None),
    ],
)
def test_the_banner_says_how_gradients_travel(machine, host, spec, way):
    box = machine(host)
    box.write("devices.yaml", f"workers: 2\n{spec}")
    finished = box.tflaunch("run", "--", "true")
    assert finished.returncode == 0, finished.stderr
    assert re.findall("gradients travel between workers by (.*)", finished.stderr) == ([way] if way else [])


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ("{cluster}", "TF_CONFIG: JSON is malformed"),
        (cluster_of(["a:1", "b"], 0).tf_config, "found the worker 'b'"),
        (cluster_of(["a:1", "b:1"], 2).tf_config, "no worker 2"),
        (cluster_of(["a:1", "b:1", "c:1"], 0).tf_config, "found 2, but the cluster has 3"),
        (tf_config({"ps": ["c:1"], "worker": ["a:1", "b:1"]}), "found the role 'ps'"),
        (tf_config({"Worker": ["a:1", "b:1"]}, "Worker"), "found the role 'Worker'"),
        (tf_config({"master": ["a:1"], "chief": ["b:1"]}, "chief"), "found the role 'master'"),
        (tf_config({"master": ["a:1", "b:1"]}, "master"), "found 2 chiefs"),
    ],
)
def test_a_bad_cluster_is_refused(cpu, config, said):
    finished = cpu.tflaunch("plan", "--set", "workers=2", env={"TF_CONFIG": config})
    assert finished.returncode == 78
    assert said in finished.stderr


def test_independent_slurm_tasks_stay_independent(cpu):
    plan = json.loads(cpu.tflaunch("plan", "--json", env={"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "1"}).stdout)
    assert plan["cluster"] is None


@pytest.mark.parametrize(("gpus", "indices"), [("[6, 1, 2, 3]", [[6, 1], [2, 3]]), ("1", [[1], [2]])])
def test_local_workers_have_their_own_gpus_and_a_prefix(machine, gpus, indices):
    dgx = machine("dgx8")
    dgx.write("devices.yaml", f"gpus: {gpus}\nworkers: 2")
    finished = dgx.tflaunch("run", "--", "sh", "-c", 'printf "$CUDA_VISIBLE_DEVICES"; echo said >&2')
    expected = [f"[worker {rank}] {','.join(map(dgx.uuid, own))}" for rank, own in enumerate(indices)]
    assert sorted(finished.stdout.splitlines()) == expected
    assert "[worker 1] said\n" in finished.stderr


@pytest.mark.parametrize(("statuses", "status"), [((None, 3), 75), ((3, 3), 3), ((None, 78), 78), ((0, 3), 75)])
def test_one_local_workers_failure_ends_the_rest(cpu, statuses, status):
    script = f"""
        import sys, time, tflaunch
        status = {statuses}[not tflaunch.is_chief()]
        time.sleep(1000) if status is None else sys.exit(status)
    """
    finished = cpu.tflaunch("run", "--set", "workers=2", cpu.write("job.py", script), timeout=60)
    assert finished.returncode == status
    assert ("worker 1 ended with status 3" in finished.stderr) == (status == 75)


@pytest.mark.parametrize("others_do", ["time.sleep(1000)", "pass"])
def test_in_a_cluster_the_others_end_with_75(cpu, others_do):
    script = f"""
        import json, os, sys, time
        if json.loads(os.environ["TF_CONFIG"])["task"]["index"] == 1:
            sys.exit(3)
        {others_do}
    """
    workers, _ = start_workers(cpu, cpu.write("job.py", script), count=3, listed=3)
    assert [status for status, *_ in ends(workers)] == [75, 3, 75]


def test_a_killed_worker_ends_the_others(cpu):
    workers, _ = start_workers(cpu, "--", "sh", "-c", "echo ready; exec sleep 1000")
    workers[0].stdout.readline()
    workers[0].send_signal(signal.SIGKILL)
    status, _, said = ends(workers)[1]
    assert status == 75
    assert "worker 0 has gone" in said


def test_every_waiting_worker_names_the_one_that_is_missing(cpu):
    workers, addresses = start_workers(cpu, "--set", "workers.timeout=5s", "--", "echo", "ran", count=2, listed=3)
    for status, output, said in ends(workers):
        assert status == 75
        assert output == ""
        assert f"error: worker 2 ({addresses[2]}) did not connect within 5s" in said


def test_a_worker_that_came_and_gave_up_is_not_named_with_the_missing_one(cpu):
    addresses = free_addresses(3)

    def start(rank, timeout):
        environ = {"TF_CONFIG": cluster_of(addresses, rank).tf_config}
        return cpu.start("run", "--set", f"workers.timeout={timeout}", "--", "true", env=environ)

    chief = start(0, "6s")
    assert any("waiting up to" in line for line in chief.stderr)
    assert start(1, "0.5s").wait() == 75
    assert f"error: worker 2 ({addresses[2]}) did not connect" in chief.stderr.read()


def test_a_missing_chief_is_named(cpu):
    addresses = free_addresses(2)
    environ = {"TF_CONFIG": cluster_of(addresses, 1).tf_config}
    finished = cpu.tflaunch("run", "--set", "workers.timeout=1s", "--", "true", env=environ)
    assert finished.returncode == 75
    assert f"worker 0 ({addresses[0]})" in finished.stderr


@pytest.mark.versions
@pytest.mark.slow
def test_unseeded_workers_see_each_row_once_and_end_alike_behind_a_proxy(cpu):
    dead_proxy = f"http://{free_addresses(1)[0]}"
    proxies = {"http_proxy": dead_proxy, "https_proxy": dead_proxy, "no_proxy": None}
    workers, _ = start_workers(cpu, cpu.write("job.py", SHUFFLED_FIT), env=proxies)
    results = ends(workers)
    assert [status for status, *_ in results] == [0, 0], results
    chief, other = (json.loads(output) for _, output, _ in results)
    assert len(chief["seen"]) == len(other["seen"]) == 3
    for ours, theirs in zip(chief["seen"], other["seen"], strict=True):
        assert len(ours) == 25
        assert sorted(ours + theirs) == list(range(50))
    assert chief["words"] == other["words"]
    assert len({*chief["noise"], *other["noise"]}) == 4
    assert len((cpu.dir / "log").read_text().splitlines()) == 1 + 2
    assert chief["weights"] == other["weights"]
    assert chief["chief"] is True
    assert other["chief"] is False
    assert chief["helper"] == 7
    assert [path.name for path in cpu.dir.iterdir() if path.name.startswith(".")] == []


@pytest.mark.slow
@pytest.mark.versions(keras3=True)
def test_a_scripts_own_multi_worker_strategy_gets_keras_mended(cpu, release):
    script = """
        import keras, numpy as np, tensorflow as tf
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        with strategy.scope():
            model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros")])
            model.compile(keras.optimizers.SGD(0.5), "mse", metrics=["mae"])
        rows = np.ones((8, 1), "float32")
        history = model.fit(rows, rows, batch_size=8, verbose=0, validation_data=(rows, rows)).history
        np.save(str(strategy.cluster_resolver.task_id), np.random.rand())
        print(strategy.num_replicas_in_sync, model.get_weights()[0].item(), history["loss"], history["val_mae"])
    """
    finished = cpu.tflaunch("run", "--set", "workers=2", cpu.write("job.py", script))
    assert finished.returncode == 0, finished.stderr
    sums_gradients = release.keras_release < (3, 8)
    assert ("each gradient 2 times too large" in finished.stderr) == sums_gradients
    result = "2 2.0 [1.0] [3.0]" if sums_gradients else "2 1.0 [1.0] [1.0]"
    assert sorted(finished.stdout.splitlines()) == [f"[worker {rank}] {result}" for rank in (0, 1)]
    assert (cpu.dir / "0.npy").read_bytes() != (cpu.dir / "1.npy").read_bytes()


@pytest.mark.slow
@pytest.mark.versions
def test_workers_with_two_devices_each_make_four_replicas(cpu):
    script = """
        import keras, numpy as np
        model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros", use_bias=False)])
        model.compile(keras.optimizers.SGD(0.01), "mse")
        model.fit(np.arange(7.0)[:, None], np.ones((7, 1)), verbose=0)
        print(f"{model.get_weights()[0].item():.6f}")
    """
    finished = cpu.tflaunch("run", "--set", "workers=2", "--set", "runtime.cpu_devices=2", cpu.write("job.py", script))
    assert re.findall(r"\] (.*)", finished.stdout) == ["0.060000"] * 2, finished.stderr
    assert "fit runs on 4 replicas" in finished.stderr


MIXES_ROWS_LATER = """
class Late(keras.layers.Layer):
    def build(self, shape):
        self.steps = self.add_weight(shape=(), initializer="zeros", trainable=False)
    def call(self, rows):
        is_on = tf.cast(self.steps >= 16, rows.dtype)
        self.steps.assign_add(1.0)
        return rows - is_on * tf.reduce_mean(rows, axis=0)
model.add(Late())
model.compile("sgd", "mse")
rows = tf.random.stateless_normal((160, 1), (0, 0))
model.fit(rows, rows, batch_size=8, verbose=0)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("training", "said"),
    [
        ("with tf.GradientTape() as t: loss = model(rows)\nt.gradient(loss, model.trainable_weights)", "no strategy"),
        ("model.compile('sgd', 'mse', run_eagerly=True); model.fit(rows, rows)", "runs eagerly"),
        ("model.compile('sgd', 'mse'); model.fit(rows, rows, batch_size=2 + tflaunch.is_chief())", "different input"),
        pytest.param(MIXES_ROWS_LATER, "after 16 steps", id="later"),
    ],
)
def test_training_that_cannot_be_shared_is_an_error_in_a_cluster(cpu, training, said):
    setup = "import keras, tensorflow as tf, tflaunch\nmodel = keras.Sequential([keras.layers.Dense(1)])\n"
    cpu.write("job.py", f"{setup}rows = tf.ones((6, 1))\n{training}\nprint('trained')")
    finished = cpu.tflaunch("run", "--set", "workers=2", "job.py")
    assert finished.returncode == 78, finished.stderr
    assert "trained" not in finished.stdout
    assert said in finished.stderr


@pytest.mark.parametrize(("strategy", "draws"), [("auto", 1), ("none", 2)])
def test_configure_and_run_share_a_seed_only_where_the_workers_train_together(cpu, strategy, draws):
    cpu.write("devices.yaml", f"strategy: {strategy}")
    draw = "import random; print(random.random())"
    for command in (
        ["tflaunch", "run", cpu.write("job.py", draw)],
        ["python", "-c", f"import tflaunch; tflaunch.configure(); {draw}"],
    ):
        addresses = free_addresses(2)
        workers = [cpu.spawn(*command, env={"TF_CONFIG": cluster_of(addresses, rank).tf_config}) for rank in (0, 1)]
        assert len({float(output) for _, output, _ in ends(workers)}) == draws


@pytest.mark.slow
@pytest.mark.versions(keras3=True)
def test_keras_is_mended_for_a_cluster_that_the_script_describes_after_its_imports(cpu, release):
    script = """
        import os, sys
        import keras, numpy as np, tensorflow as tf
        os.environ["TF_CONFIG"] = sys.argv[1]
        with tf.distribute.MultiWorkerMirroredStrategy().scope():
            model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros")])
            model.compile(keras.optimizers.SGD(0.5), "mse")
        model.fit(np.ones((8, 1)), np.ones((8, 1)), verbose=0)
        print(model.get_weights()[0].item())
    """
    cpu.write("job.py", script)
    addresses = free_addresses(2)
    workers = [cpu.start("run", "job.py", cluster_of(addresses, rank).tf_config) for rank in (0, 1)]
    sums_gradients = release.keras_release < (3, 8)
    for status, output, said in ends(workers):
        assert status == 0, said
        assert output == ("2.0\n" if sums_gradients else "1.0\n")
        assert ("each gradient 2 times too large" in said) == sums_gradients


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.parametrize(
    ("setting", "status", "said"),
    [
        ("runtime.cpu_devices=2", 0, "job.py:5: a v1 session runs on one device"),
        pytest.param("workers=2", 78, "job.py:4: this v1 optimizer has no strategy", marks=pytest.mark.full),
    ],
)
def test_a_script_with_v2_behaviour_off_is_told_that_it_is_not_distributed(cpu, setting, status, said):
    script = """
        import tensorflow.compat.v1 as tf
        tf.disable_v2_behavior()
        weight = tf.Variable(0.0)
        step = tf.train.GradientDescentOptimizer(0.1).minimize((weight - 1) ** 2)
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            session.run(step)
    """
    finished = cpu.tflaunch("run", "--set", setting, cpu.write("job.py", script))
    assert finished.returncode == status, finished.stderr
    assert said in finished.stderr
