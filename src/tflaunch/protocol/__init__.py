"""What the launcher and the job's processes share. It uses only the standard library of Python 3.8."""
