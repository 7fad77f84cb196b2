"""How a trained network's output is read."""

from typing import Any

from torchpipes.errors import SaveError
from torchpipes.outputs.calibration import Calibration
from torchpipes.outputs.decoder import Decoder
from torchpipes.registry.lookups import output_kinds
from torchpipes.saving.forms import Fields, Form
from torchpipes.saving.records import record_fields


def _describe(decoder: Decoder) -> Fields:
    fields = record_fields(decoder)
    output, reads_probabilities = fields.pop("output"), fields.pop("reads_probabilities")
    if output is None:
        return {**fields, "reads": "probabilities" if reads_probabilities else None}
    if output.default_id not in output_kinds or output_kinds[output.default_id] is not type(output):
        raise SaveError(f"The output {type(output).__name__} needs a default_id of its own among the output_kinds.")
    return {**fields, "reads": output.default_id, **({"settings": vars(output)} if vars(output) else {})}


def _restore(reads: str | None = None, settings: Fields | None = None, **fields: Any) -> Decoder:
    output = None if reads is None or reads == "probabilities" else output_kinds.get(reads, **(settings or {}))
    return Decoder(**fields, output=output, reads_probabilities=reads == "probabilities")


FORMS = [Form("decoder", Decoder, _describe, _restore), Form("calibration", Calibration, record_fields, Calibration)]
