"""ONNX export, quantization, and the choice of a published model's score threshold."""
