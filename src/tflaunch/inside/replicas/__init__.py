"""Running a training step on several devices, with the same result as on one."""
