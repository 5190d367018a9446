"""Keeping the process to the job's GPUs and memory limits."""
