"""The lowest floor: the checked call, the interventions, the table of kinds, and errors. It runs no attention."""
