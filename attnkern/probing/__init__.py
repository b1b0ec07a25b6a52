"""Does attention explain a translation? Swap it for a counterfactual at each step, and see which tokens survive."""

from attnkern.probing._faithful import counterfactual_logits, faithfulness_loss
from attnkern.probing._lstm.saved import load_lstm
from attnkern.probing._probe import probe
from attnkern.probing._result import ProbeResult, open_probe
from attnkern.probing._train import train_lstm
from attnkern.probing._translator import Translator

__all__ = [
    "ProbeResult",
    "Translator",
    "counterfactual_logits",
    "faithfulness_loss",
    "load_lstm",
    "open_probe",
    "probe",
    "train_lstm",
]
