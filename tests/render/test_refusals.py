"""What a target cannot honour, and what `deploy` does not take: each is refused with the way out."""

import pytest

UUID = "GPU-3c4d5e6f-2222-4222-8222-222222222222"
LONG = "a" * 62


@pytest.mark.parametrize(
    ("target", "spec", "words"),
    [
        ("compose", "gpus: [0, 0]", ["twice"]),
        ("compose", "{gpus: all, workers: 2}", ["every GPU", "gpus: 1"]),
        ("compose", f"{{gpus: 1, workers: 2, deploy: {{name: {LONG}}}}}", ["63", "at most 61"]),
        ("compose", "{gpus: 1, workers: 2, deploy: {kind: service}}", ["`job`"]),
        ("compose", "deploy: {volumes: [{claim: c, path: /data}]}", ["/data", "host:"]),
        ("compose", "{report: {dir: r}, deploy: {volumes: ['.:/app:ro']}}", ["report.dir", "read-only"]),
        ("compose", "{env: {A: b}, deploy: {secrets: [A]}}", ["also under `env`"]),
        ("compose", "deploy: {command: [--epochs, 5]}", ["start with the script"]),
        ("compose", "deploy: {replicas: 2}", ["kind: service"]),
        ("compose", "deploy: {kind: service, replicas: 2, ports: [80]}", ["only one container"]),
        ("compose", "{report: {dir: r}, deploy: {kind: service, replicas: 2}}", ["report.dir", "${HOSTNAME}"]),
        ("k8s", "{gpus: 1, deploy: {health: {port: 80}}}", ["kind: service"]),
        ("k8s", "{gpus: 1, deploy: {kind: service, health: {path: /a}}}", ["no port"]),
        ("k8s", "{gpus: 1, workers: 2, deploy: {ports: ['80:2222']}}", ["2222", "network_policy"]),
        ("k8s", "{gpus: 1, deploy: {k8s: {labels: {app.kubernetes.io/name: a}}}}", ["deploy.name"]),
        ("k8s --dra", f"{{gpus: {UUID}, deploy: {{kind: service, replicas: 2}}}}", ["among"]),
        ("github", "deploy: {volumes: [{host: '${A}', expand: true, path: /a}]}", ["only Compose"]),
        ("compose", "{sweep: {over: {a: [1]}}, deploy: {command: 'a.py {a}'}}", ["{a}", "render k8s"]),
        ("gitlab", "{sweep: {over: {a: [1]}}, env: {A: '{a}'}}", ["{a}", "render k8s"]),
        ("k8s", "{sweep: {over: {a: [1]}}, deploy: {command: a.py}}", ["never used"]),
        ("k8s", "{sweep: {over: {a: [1]}}, workers: 2}", ["one pod", "sweep=null"]),
        ("k8s", "{sweep: {over: {a: [1]}}, deploy: {kind: service}}", ["must end"]),
        ("k8s", f"{{sweep: {{over: {{a: [1]}}}}, deploy: {{name: {LONG}}}}}", ["63"]),
        ("k8s", "gpus: [0]", ["`name`", "`mig`", "--dra"]),
        ("k8s", f"gpus: {UUID}", ["--dra"]),
        ("k8s", "gpus: {among: [0, 1]}", ["gpus.among", "--dra"]),
        ("k8s", f"gpus: {{exclude: [{UUID}]}}", ["gpus.exclude", "--dra"]),
        ("k8s", "{gpus: {idle: true}, deploy: {k8s: {resource: nvidia.com/gpu.shared}}}", ["idle"]),
        ("k8s --dra", "gpus: {exclude: [0]}", ["gpus.exclude", "UUID"]),
        ("k8s --dra", f"gpus: {{mig: 1g.5gb, exclude: [{UUID}]}}", ["gpus.exclude", "one kind"]),
        ("k8s", "gpus: all", ["needs a number"]),
        ("k8s", "", ["gpus: 1"]),
        ("k8s", "gpus: {fallback: cpu}", ["--gpus none"]),
        ("k8s", "gpus: {name: [A100, Z1]}", ["Z1", "deploy.k8s.products"]),
        ("k8s", "gpus: {name: T4, mig: 1g.5gb}", ["with MIG"]),
        ("k8s", "gpus: {mig: 1g.5gb, count: 2}", ["workers"]),
        ("k8s", "gpus: {mig: 1g.5gb, min_memory: 10GB}", ["larger profile"]),
        ("k8s", "{gpus: {name: A10}, deploy: {k8s: {platform: gke}}}", ["GKE", "deploy.k8s.products"]),
        ("k8s", "{gpus: 2, deploy: {k8s: {resource: nvidia.com/gpu.shared}}}", ["may be one GPU"]),
        ("k8s", "{gpus: 1, deploy: {volumes: ['./data:/data']}}", ["claim:"]),
        ("k8s", "{gpus: 1, deploy: {user: '0:0'}}", ["root"]),
        ("k8s", "{gpus: 1, checkpoint: {dir: c}}", ["lost with the pod", "/app/outputs"]),
        ("k8s", f"{{gpus: 1, workers: 2, deploy: {{name: {LONG}}}}}", ["63"]),
        ("k8s --dra", "gpus: [1]", ["UUID"]),
        ("k8s --dra", "gpus: 33", ["32"]),
        ("k8s --dra", f"{{gpus: [{UUID}, MIG-1], workers: 2}}", ["one kind"]),
        ("k8s --dra", "{gpus: 1, deploy: {k8s: {resource: a.b/c}}}", ["no resource name"]),
        ("github", "gpus: {fallback: cpu}", ["fallback: error"]),
        ("github", "deploy: {kind: service}", ["must end"]),
        ("github", "deploy: {volumes: ['./data:/data']}", ["absolute"]),
        ("github", "report: {dir: '${{ x }}'}", ["plain paths"]),
        ("gitlab", "deploy: {ports: [80]}", ["ports: null"]),
        ("gitlab", "deploy: {name: stages}", ["keyword"]),
    ],
)
def test_a_target_refuses_what_it_cannot_honour(command, target, spec, words):
    message = command.refusal(spec, *target.split())
    assert "fix: " in message
    assert [word for word in words if word not in message] == []


@pytest.mark.parametrize(
    ("deploy", "words"),
    [
        ("name: My_Job", "lower-case"),
        (f"name: {'a' * 64}", "at most 63"),
        ("image: Team Train", "an image such as"),
        ("image: ${{ x }}", "an image such as"),
        ("command: a.py && b.py", "not run by a shell"),
        ("command: a.py 'open", "close the quote"),
        ("command: [a.py, null]", "quote this argument"),
        ("command: []", "name a script"),
        ("volumes: [{host: a, pth: /a}]", "did you mean `path`"),
        ("volumes: [{host: a}]", "add `path`"),
        ("volumes: [{path: /a}]", "add `host`"),
        ("volumes: [a:relative]", "such as /data"),
        ("volumes: ['a:/x', 'b:/x/']", "listed twice"),
        ("volumes: [{host: a, path: /a, read_only: maybe}]", "true or false"),
        ("volumes: [{host: a, volume: ab, path: /a}]", "keep one"),
        ("volumes: [{host: '${A:-b}', expand: true, path: /a}]", "no default"),
        ("health: {path: health}", "such as /health"),
        ("replicas: 0", "from 1"),
        ("k8s: {labels: {'a b': c}}", "example.com/team"),
        ("k8s: {node_selector: {a: 'b c'}}", "at most 63"),
        ("ports: [70000]", "TCP ports"),
        ("ports: [080]", "octal"),
        ("ports: ['300.0.0.1:1:1']", "TCP ports"),
        ("system_packages: ['libgl1; reboot']", "a Debian package"),
        ("system_packages: [--purge]", "a Debian package"),
        ("system_packages: [python3-]", "a Debian package"),
        ("cpus: 0", "number of CPUs"),
        ("memory: 8", "8GiB"),
        ("user: alice", "numeric"),
        ("grace: 30", "30s"),
        ("k8s: {platform: eks}", "gke"),
        ("k8s: {products: [{name: X}]}", "add `memory`"),
        ("compose: {patch: [a]}", "a mapping"),
        ("compose: {patch: {restart: no}}", 'write "no" for the text, or false'),
        ("compose: {patch: {mode: 010}}", 'write "010" for the text, or 8'),
        ("compose: {patch: {a: [8.10]}}", 'write "8.10" for the text, or 8.1'),
        ("compose: {patch: {a: 1e3}}", 'write "1e3" for the text, or 1000'),
    ],
)
def test_a_bad_value_is_refused_with_its_place(command, deploy, words):
    message = command.refusal(f"gpus: 1\ndeploy:\n  {deploy}\n", "compose")
    assert "devices.yaml:3: deploy." in message
    assert words in message


@pytest.mark.parametrize(
    "secrets",
    [
        *("[TOKEN=hunter2]", "[{TOKEN: hunter2}]", "[{env: TOKEN, value: hunter2}]", "[{env: TOKEN=hunter2}]"),
        *("[{env: TOKEN, hunter2}]", "[{env: TOKEN, secret: hunter2!}]", "{TOKEN:hunter2}"),
    ],
)
def test_a_secrets_value_is_refused_and_not_repeated(command, secrets):
    message = command.refusal(f"deploy: {{secrets: {secrets}}}", "compose")
    assert "devices.yaml:1: deploy.secrets" in message
    assert "only the variable's name" in message
    assert "hunter2" not in message
