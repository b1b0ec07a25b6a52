"""Running the parts of a Hugging Face encoder-decoder in the order that a study needs."""
