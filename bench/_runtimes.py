"""Plain attention in ONNX Runtime and in OpenVINO, on a CPU. Each gets its tensors in its own layout beforehand."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

Run = Callable[[], Tensor]  # gives [B, H, T, D]


def _session(node: Any, inputs: dict[str, Tensor]) -> Callable[[], Tensor]:
    import onnx
    import onnxruntime

    described = {name: list(x.shape) for name, x in {**inputs, "output": inputs["query"]}.items()}
    *given, output = (onnx.helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, described[x]) for x in described)
    opsets = [onnx.helper.make_opsetid("", 23), onnx.helper.make_opsetid("com.microsoft", 1)]
    graph = onnx.helper.make_graph([node], "attention", given, [output])
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=11)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its threads would slow the next contender
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    arrays = {name: x.contiguous().numpy() for name, x in inputs.items()}
    return lambda: torch.from_numpy(session.run(None, arrays)[0])


def onnx_attention(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Run:
    """The standard operator."""
    import onnx

    node = onnx.helper.make_node("Attention", ["query", "key", "value"], ["output"], is_causal=int(causal))
    return _session(node, {"query": query, "key": key, "value": value})


def onnx_multi_head(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Run:
    """ONNX Runtime's own operator, which has a flash kernel. It takes the queries as `[B, T, H * D]`."""
    import onnx

    heads = query.shape[1]
    options = {"domain": "com.microsoft", "num_heads": heads, "unidirectional": int(causal)}
    node = onnx.helper.make_node("MultiHeadAttention", ["query", "key", "value"], ["output"], **options)
    key, value = (x.repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
    run = _session(node, {"query": query.transpose(1, 2).flatten(2), "key": key, "value": value})
    return lambda: run().unflatten(2, (heads, -1)).transpose(1, 2)


def openvino(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Run:
    import openvino as ov
    import openvino.opset13 as ops

    name, kind = ("bf16", ov.Type.bf16) if query.dtype == torch.bfloat16 else ("f32", ov.Type.f32)
    tensors = [x.repeat_interleave(query.shape[1] // x.shape[1], 1).contiguous() for x in (query, key, value)]
    parameters = [ops.parameter(list(x.shape), kind) for x in tensors]
    model = ov.Model(ops.scaled_dot_product_attention(*parameters, causal=causal), parameters)
    settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": name}
    request = ov.Core().compile_model(model, "CPU", {**settings, "ENABLE_CPU_PINNING": False}).create_infer_request()
    for index, x in enumerate(tensors):
        np.copyto(request.get_input_tensor(index).data.view(np.uint8), x.view(torch.uint8).numpy())

    def run() -> Tensor:
        request.infer(share_outputs=True)
        return torch.from_numpy(request.get_output_tensor().data).view(query.dtype)

    return run
