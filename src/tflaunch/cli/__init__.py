"""The command line."""

COMMANDS = ("run", "sweep", "jobs", "logs", "stop", "plan", "devices", "doctor", "render", "init", "schema")
