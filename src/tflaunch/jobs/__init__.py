"""The jobs on this machine: registering, listing and stopping them."""
