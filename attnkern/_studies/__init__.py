"""What the studies share: run folders and ranks, stored files, metrics, and running translation models."""
