"""The most that each of the studies' counts may be, by keyword. Above it, a typing error is likelier than a need."""

LIMITS = {
    **dict.fromkeys(("search", "forbid", "beams"), 1_000),
    **dict.fromkeys(("permutations", "steps", "samples"), 10_000),
    **dict.fromkeys(("epochs", "patience", "max_new_tokens", "batch_size"), 100_000),
    **dict.fromkeys(("min_tokens", "max_tokens", "max_length", "max_source_tokens"), 10**9),
    **dict.fromkeys(("shard_size", "checkpoint_steps", "take", "skip"), 10**9),
}
SHAPE_LIMITS = {"layers": 100, "width": 16_384, "heads": 256, "feed_forward": 65_536}  # of a student
