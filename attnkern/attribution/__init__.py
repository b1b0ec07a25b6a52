"""Maps of how much each source token mattered to each target token of a teacher model, and their store."""

from attnkern._runs.methods import METHODS
from attnkern.attribution._attribute import attribute, import_inseq
from attnkern.attribution._reader import AttributionMap, Maps, open_maps
from attnkern.attribution._result import AttributionResult

__all__ = ["METHODS", "AttributionMap", "AttributionResult", "Maps", "attribute", "import_inseq", "open_maps"]
