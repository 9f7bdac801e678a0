"""Blocks as ONNX graphs whose weights are inputs, and the onnxruntime and TensorRT engines that run them.

`engine_cache` is the entry point for `backend="onnx"` and `backend="tensorrt"`. `block_graph` and `embed_head` export
the graphs. `ort` and `trt` implement the interface in `engine`.
"""
