"""Write a policy as ONNX, or as C that is generated from that."""
