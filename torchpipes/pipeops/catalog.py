"""Importing this module registers every built-in op."""

from torchpipes.pipeops import block, control, ingress, model
from torchpipes.pipeops.layers import (
    activations,
    attention,
    dense,
    einsum,
    indexing,
    layout,
    merge,
    normalization,
    numeric,
    padding,
    recurrent,
    tokens,
    windows,
    wrappers,
)
from torchpipes.pipeops.preprocessing import dates, encoding, features, imputation, rows, scaling, targets, transformers
from torchpipes.pipeops.transforms import augmentation, custom, trafos

FAMILIES = {
    "Ingress": ingress,
    "Dense layers": dense,
    "Activations": activations,
    "Normalization": normalization,
    "Convolution and pooling": windows,
    "Recurrent layers": recurrent,
    "Attention": attention,
    "Sequences of different lengths": padding,
    "Embeddings and tokens": tokens,
    "Layers for numeric features": numeric,
    "Merging and reducing": merge,
    "Tensor layout": layout,
    "Indexing": indexing,
    "Products": einsum,
    "Your own functions and modules": wrappers,
    "Blocks": block,
    "Control flow": control,
    "Training": model,
    "Choosing and joining features": features,
    "Scaling": scaling,
    "Encoding": encoding,
    "Imputation": imputation,
    "Dates": dates,
    "Transformers": transformers,
    "Rows": rows,
    "Targets": targets,
    "Transforming lazy tensors": trafos,
    "Augmentation": augmentation,
    "Your own steps for lazy tensors": custom,
}
