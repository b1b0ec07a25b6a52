"""Loading a Hugging Face translation model, and running its parts in the order that a study needs."""
