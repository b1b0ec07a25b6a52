"""Interventions that version 0.1.0 pickled look for their classes here."""

from attnkern._core.interventions import Compose, Counterfactual  # noqa: F401
