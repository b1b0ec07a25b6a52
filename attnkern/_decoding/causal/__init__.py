"""Running a decoder-only Hugging Face model through its own forward pass, and turning sentences into its prompts."""
