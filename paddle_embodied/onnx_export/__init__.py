"""Writes a policy's network as ONNX graphs.

The network runs on stand-ins for tensors, and each operation adds its nodes. A stand-in knows its shape in each of
several example batches. A length on which they agree is a number in the graph, and any other is computed there.
"""
