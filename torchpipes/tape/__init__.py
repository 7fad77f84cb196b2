"""Forward and backward passes as recorded kernel calls, which are replayed without autograd.

A layer's rule needs only the names here.
"""

from torchpipes.tape.recording import record_layer, rule_for
from torchpipes.tape.rule import Grads, Recorded, detached, grad_of, rule
from torchpipes.tape.tape import Tape, new_buffer

__all__ = ["Grads", "Recorded", "Tape", "detached", "grad_of", "new_buffer", "record_layer", "rule", "rule_for"]
