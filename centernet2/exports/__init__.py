"""Export to ONNX and OpenVINO. `docs/export.md` specifies the inputs, outputs and metadata.

The ONNX libraries are optional dependencies, so this module imports none of its submodules.
"""
