"""`tflaunch sweep`: running the trials on this machine, and keeping their results."""
