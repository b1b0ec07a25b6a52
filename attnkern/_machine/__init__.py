"""The commands that examine this machine: `attnkern doctor` and `attnkern tune`."""
