"""The command line."""

COMMANDS = (
    "run",
    "sweep",
    "jobs",
    "logs",
    "stop",
    "pull",
    "compare",
    "plan",
    "devices",
    "doctor",
    "render",
    "init",
    "schema",
)
