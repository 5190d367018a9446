"""What a project's image must install. `init` and each build read it with this same code, so an edit always counts."""
