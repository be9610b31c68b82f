"""Using a finished run: routing a context to its policy, evaluation on test contexts, and ONNX export."""
