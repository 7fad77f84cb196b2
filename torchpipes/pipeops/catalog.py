"""Importing this module registers every built-in op."""

from importlib import import_module

# Each module, and the title of its ops in the reference.
FAMILIES = {
    import_module(f"torchpipes.pipeops.{name}"): title
    for name, title in {
        "ingress": "Ingress",
        "layers.dense": "Dense layers",
        "layers.ramps": "Ramps",
        "layers.activations": "Activations",
        "layers.normalization": "Normalization",
        "layers.windows": "Convolution and pooling",
        "layers.backbone": "Pretrained image models",
        "layers.recurrent": "Recurrent layers",
        "layers.attention": "Attention",
        "layers.ft_transformer": "FT-Transformer",
        "layers.padding": "Sequences of different lengths",
        "layers.tokens": "Embeddings and tokens",
        "layers.numeric": "Layers for numeric features",
        "layers.periodic": "Periodic embeddings",
        "layers.piecewise": "Piecewise-linear embeddings",
        "layers.ensemble": "Ensembles in one network",
        "layers.merge": "Merging and reducing",
        "layers.layout": "Tensor layout",
        "layers.indexing": "Indexing",
        "layers.einsum": "Products",
        "layers.wrappers": "Your own functions and modules",
        "block": "Blocks",
        "control": "Control flow",
        "model": "Training",
        "preprocessing.features": "Choosing and joining features",
        "preprocessing.scaling": "Scaling",
        "preprocessing.spacing": "Spacing",
        "preprocessing.encoding": "Encoding",
        "preprocessing.imputation": "Imputation",
        "preprocessing.dates": "Dates",
        "preprocessing.transformers": "Transformers",
        "preprocessing.rows": "Rows",
        "preprocessing.targets": "Targets",
        "transforms.trafos": "Transforming lazy tensors",
        "transforms.augmentation": "Augmentation",
        "transforms.custom": "Your own steps for lazy tensors",
    }.items()
}
