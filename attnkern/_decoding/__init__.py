"""Loading translation and language models, running their parts, and greedy decoding."""
