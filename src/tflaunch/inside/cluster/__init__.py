"""This worker's part in a cluster: joining it, agreeing with the other workers, and sharing files with them."""
