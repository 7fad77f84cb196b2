"""The rules for our own layers, by family. Each is declared beside its layer, in pipeops/layers."""
