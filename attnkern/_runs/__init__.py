"""Run folders, the ranks that share them, the files that they store, and the scores in those files."""
