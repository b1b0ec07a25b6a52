"""Where an intervention acts in a model, and for how long. `nn` and `hf` build on this."""
